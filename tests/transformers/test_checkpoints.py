"""Checkpoints that are already quantised, written by their formats' own libraries."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tenon._testing.simulate import SimulatedLinear
from tenon.cli import main
from tenon.transformers import accelerate, load
from tests.transformers.models import (
    LAYERS,
    answer_of,
    assert_runs_as,
    build,
    dequantized,
    quantized_layers,
    save_tokenizer,
)

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
UP = "model.layers.1.mlp.up_proj"


def write_compressed_tensors(model, folder, preset, ignore=()):
    pytest.importorskip("compressed_tensors", reason="compressed-tensors writes this checkpoint")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head", *ignore])
    apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            down, across = torch.atleast_2d(layer.weight_scale).shape
            tiles = layer.weight.detach().unflatten(1, (across, -1)).unflatten(0, (down, -1))
            scales, _ = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
            layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
            if hasattr(layer, "input_scale"):  # Small enough to saturate, so that a dynamic scale would show.
                layer.input_scale.data.fill_((1 if "down" in name else 2) / 448)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def write_block_fp8(model, folder):
    """transformers quantises while loading only on a GPU, so its conversion is called directly."""
    model.config.quantization_config = config = transformers.FineGrainedFP8Config()
    convert, state = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert, model.state_dict()
    state |= convert({key: value for key, value in state.items() if key.endswith("_proj.weight")})
    model.save_pretrained(folder, state_dict=state, max_shard_size="500KB")


def read(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


@pytest.mark.parametrize(
    ("preset", "input_tile", "ignore"),
    [
        ("W8A8", (1, None), ["model.layers.0.mlp.down_proj"]),
        ("FP8_DYNAMIC", (1, None), []),
        ("FP8", (None, None), []),
        ("FP8_BLOCK", (1, 128), []),
        ("deepseek", (1, 128), []),
    ],
)
def test_a_checkpoint_runs_on_its_own_codes(device, tmp_path, preset, input_tile, ignore):
    stock = build("qwen2", tie_word_embeddings=preset.startswith("FP8"), **SIZES)
    stock.generation_config.max_new_tokens = 7
    if preset == "deepseek":
        write_block_fp8(copy.deepcopy(stock), tmp_path)
    else:
        write_compressed_tensors(copy.deepcopy(stock), tmp_path, preset, ignore)
    ours, stored = load(tmp_path, device=device), {key: x.to(device) for key, x in read(tmp_path).items()}
    assert ours.generation_config.max_new_tokens == 7
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == stock.config.tie_word_embeddings
    assert len(quantized_layers(ours)) == 7 * LAYERS - len(ignore)

    simulated = copy.deepcopy(stock.to(device))
    for name, layer in quantized_layers(ours).items():
        codes, scale = stored[f"{name}.weight"], stored.get(f"{name}.input_scale")
        scales = torch.atleast_2d(stored[f"{name}.weight_scale{'_inv' * (preset == 'deepseek')}"]).float()
        tiles = codes.float().unflatten(1, (scales.shape[1], -1)).unflatten(0, (len(scales), -1))
        weight = (tiles * scales[:, None, :, None]).view(codes.shape)
        assert torch.equal(dequantized(layer), weight), name
        scale = None if scale is None else scale.float()
        bias = stock.get_submodule(name).bias
        simulated.set_submodule(name, SimulatedLinear(weight, bias, codes.dtype, input_tile, scale))
    assert_runs_as(ours, simulated, stock, [18, 1, 1])


def test_the_command_runs_one_and_will_not_requantise_it(tmp_path, capsys):
    write_block_fp8(build("llama", **SIZES), tmp_path)
    save_tokenizer(tmp_path)
    arguments = ["generate", "--model", str(tmp_path), "--max-new-tokens", "5", "w7 w8"]
    assert main(arguments) == 0
    answer, report = capsys.readouterr()
    model = load(tmp_path, device="cpu" if "back end: cpu" in report else "cuda")
    assert answer.split() == answer_of(model, [7, 8], 5)
    assert main([*arguments, "--quantize", "int8"]) != 0
    assert "is already quantised" in capsys.readouterr().err


def test_accelerate_points_to_load(tmp_path):
    write_compressed_tensors(build("llama"), tmp_path, "W8A8")
    with pytest.raises(ValueError, match=r"expected tenon\.transformers\.load"):
        accelerate(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def inputs_of(config):
    return next(iter(config["config_groups"].values()))["input_activations"]


FAULTS = {
    "no kernel for hqq": lambda c, _: c.update(quant_method="hqq"),
    r"no kernel for .* \[64, 64\]": lambda c, _: c.update(quant_method="fp8", weight_block_size=[64, 64]),
    "no kernel for an int8 KV cache": lambda c, _: c.update(kv_cache_scheme={"num_bits": 8}),
    r"input_scale.* are in the checkpoint": lambda c, _: inputs_of(c).clear(),
    "no kernel for fp8 with zero points": lambda c, _: inputs_of(c).update(symmetric=False),
    "up_proj.weight_scale is missing": lambda _, t: t.pop(f"{UP}.weight_scale"),
    "up_proj.input_scale is missing": lambda _, t: t.pop(f"{UP}.input_scale"),
    "model.norm.weight is missing": lambda _, t: t.pop("model.norm.weight"),
    r"weight_scale has shape \[3\]": lambda _, t: t.update({f"{UP}.weight_scale": torch.ones(3)}),
    "weight_zero_point is not zero": lambda _, t: t.update({f"{UP}.weight_zero_point": torch.ones(1)}),
    "weight_g_idx is in the checkpoint": lambda _, t: t.update({f"{UP}.weight_g_idx": torch.ones(1)}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_cannot_run_as_stored_is_refused(tmp_path, message):
    write_compressed_tensors(build("llama"), tmp_path, "FP8")
    config, tensors = json.loads((tmp_path / "config.json").read_text()), copy.deepcopy(read(tmp_path))
    FAULTS[message](config["quantization_config"], tensors)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
