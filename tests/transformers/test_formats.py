"""Each tool's way of writing a checkpoint gives the model's logits, and `tenon check` reads it alike."""

import copy
import json

import pytest
import torch

from tenon._check.learn.model import read_model
from tenon._testing.simulate import SimulatedLinear
from tenon.transformers import accelerate, load
from tests.transformers.checkpoints import FORMATS, Writer, compressed_tensors, mxfp4_tensors, restack, save
from tests.transformers.models import (
    LAYERS,
    SameExperts,
    assert_as_close,
    assert_runs_as,
    build,
    logits_of,
    quantized_layers,
    stepwise,
    tokens,
)

FP8 = torch.float8_e4m3fn
ATTENTION = "model.layers.1.self_attn"


def each(part, change, renamed=None):
    """Return a function that changes or renames one part of every layer."""

    def apply(tensors):
        for key in [key for key in tensors if key.endswith(f".{part}")]:
            tensors[key.removesuffix(part) + (renamed or part)] = change(tensors.pop(key))

    return apply


def with_scales(*parts):
    names = [f"model.layers.{index}.self_attn.{part}" for index in range(LAYERS) for part in parts]
    return lambda tensors: tensors.update(dict.fromkeys(names, torch.tensor(0.02)))


def quark(dtype, weights, inputs, dynamic):
    sides = {
        "weight": {"dtype": dtype, "qscheme": weights, "block_size": [128, 128]},
        "input_tensors": {"dtype": dtype, "qscheme": inputs, "is_dynamic": dynamic},
    }
    return {"quant_method": "quark", "global_quant_config": sides, "exclude": ["lm_head"]}


STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
FP8_CACHE = {"kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "tensor"}}
# By name: the scheme, the config's settings, those in ModelOpt's own file, and changes to the tensors.
SPELLINGS = {
    "plain fp8": (
        "fp8-tensor",
        STATIC,
        None,
        [each("weight_scale", lambda x: x[0]), with_scales("kv_scale")],
    ),
    "Mistral's fp8": (
        "fp8-tensor",
        STATIC | {"weight_block_size": None, "modules_to_not_convert": ["lm_head"]},
        None,
        [
            each("weight_scale", lambda x: x[0], "weight_scale_inv"),
            each("input_scale", abs, "activation_scale"),
        ],
    ),
    "KV scales": ("fp8-tensor", FORMATS["fp8-tensor"] | FP8_CACHE, None, [with_scales("k_scale", "v_scale")]),
    "older ModelOpt": ("fp8-tensor", None, MODELOPT, [with_scales("k_proj.k_scale", "v_proj.v_scale")]),
    "ModelOpt": ("fp8-tensor", {"quant_method": "modelopt", "quant_algo": "FP8", **FP8_CACHE}, None, []),
    "ModelOpt's list of layers": (
        "fp8-tensor",
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers.*": {"quant_algo": "FP8"}}},
        [],
    ),
    "ModelOpt by channel": (
        "fp8",
        None,
        {"quant_algo": "fp8_per_channel_per_token"},
        [each("weight_scale", torch.flatten)],
    ),
    "ModelOpt in blocks": (
        "fp8-block",
        None,
        {"quant_algo": "FP8_PB_WO"},
        [each("weight_scale_inv", lambda x: x[:, None, :, None], "weight_scale")],
    ),
    "Quark": ("fp8-tensor", quark("fp8_e4m3", "per_tensor", "per_tensor", False), None, []),
    "Quark's int8": ("int8", quark("int8", "per_channel", "per_channel", True), None, []),
    "blocks by token": ("fp8-block", quark("fp8_e4m3", "per_block", "per_channel", True), None, []),
    "a preset": (
        "int8",
        {"quant_method": "compressed-tensors", "config_groups": {"W8A8": ["Linear"]}},
        None,
        [],
    ),
}


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_models_logits(device, tmp_path, spelling, kind):
    scheme, settings, modelopt, changes = SPELLINGS[spelling]
    if spelling == "a preset":
        pytest.importorskip("compressed_tensors")
    stock = build(kind)
    writer = Writer(stock, scheme, device)
    usual = load(save(tmp_path / "usual", stock, writer.tensors, FORMATS[scheme]), device=device)
    for change in changes:
        change(writer.tensors)
    ours = load(save(tmp_path, stock, writer.tensors, settings, modelopt), device=device)
    assert torch.equal(logits_of(ours), logits_of(usual))
    if kind == "llama":
        assert_runs_as(ours, writer.simulated, stock, [19, 1])
    kinds = [{x.kind for x in read_model(str(folder), 1).layers} for folder in (tmp_path, tmp_path / "usual")]
    assert kinds[0] == kinds[1] and any(scheme[:3] in each for each in kinds[0])


class Capped(SimulatedLinear):
    def forward(self, x):
        return super().forward(x.clamp(-1.5, 1.5))


@pytest.mark.parametrize(
    ("scheme", "settings", "layer", "input_tile"),
    [
        ("fp8-tensor", {"quant_method": "fp8"}, SimulatedLinear, (None, None)),
        ("fp8", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1.5}, Capped, (1, None)),
    ],
)
def test_dynamic_input_scales(device, tmp_path, scheme, settings, layer, input_tile):
    stock = build("llama")
    writer, simulated = Writer(stock, scheme, device), copy.deepcopy(stock).to(device)
    tensors = {key: x for key, x in writer.tensors.items() if "input_scale" not in key}
    ours = load(save(tmp_path, stock, tensors, settings), device=device)
    for name in quantized_layers(ours):
        weight = tensors[f"{name}.weight"].float() * tensors[f"{name}.weight_scale"]
        simulated.set_submodule(name, layer(weight.to(device), None, FP8, input_tile, None))
    assert_runs_as(ours, simulated, stock, [19, 1])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_block_scales_may_be_exponents(tmp_path, dtype):
    stock = build("deepseek_v3")
    tensors = Writer(stock, "fp8-block", "cpu").tensors
    each("weight_scale_inv", lambda x: x.log2().ceil().exp2())(tensors)
    want = logits_of(load(save(tmp_path / "floats", stock, tensors, FORMATS["fp8-block"])))
    each("weight_scale_inv", lambda x: (x.log2().round() + 127).byte().view(dtype))(tensors)
    assert torch.equal(logits_of(load(save(tmp_path, stock, tensors, FORMATS["fp8-block"]))), want)


def test_layers_with_one_input_take_the_largest_static_scale(tmp_path):
    stock = build("llama")
    tensors = Writer(stock, "fp8-tensor", "cpu").tensors
    want = logits_of(load(save(tmp_path / "equal", stock, tensors, STATIC)))
    for name in (f"{ATTENTION}.q_proj", "model.layers.0.mlp.up_proj"):
        tensors[f"{name}.input_scale"] *= 0.99
    assert torch.equal(logits_of(load(save(tmp_path, stock, tensors, STATIC))), want)


def test_layers_with_one_input_may_differ_in_format(device, tmp_path):
    """k is in 16 bits, gate in int8 and the rest in fp8, `lm_head` too."""
    pytest.importorskip("compressed_tensors")
    stock, gate, k = build("llama"), "model.layers.0.mlp.gate_proj", f"{ATTENTION}.k_proj"
    writer, int8 = Writer(stock, "fp8", device), Writer(stock, "int8", device)
    writer.simulated.lm_head.weight.copy_(writer.add("lm_head", stock.lm_head.weight, 0))
    writer.tensors |= {key: x for key, x in int8.tensors.items() if key.startswith(gate)}
    writer.simulated.set_submodule(gate, int8.simulated.get_submodule(gate))
    writer.tensors[f"{k}.weight"] = stock.get_submodule(k).weight
    del writer.tensors[f"{k}.weight_scale"]
    writer.simulated.set_submodule(k, stock.to(device).get_submodule(k))
    settings = compressed_tensors("float", format="mixed-precision", ignore=[k])
    settings["config_groups"]["1"] = FORMATS["int8"]["config_groups"]["0"] | {"targets": ["re:.*0.mlp.gate"]}
    ours = load(save(tmp_path, stock, writer.tensors, settings), device=device)
    assert_runs_as(ours, writer.simulated, stock, [19, 1])
    checked = {layer.name: layer.kind for layer in read_model(str(tmp_path), 1).layers}
    assert (checked[gate], checked[k]) == ("linear, int8 token/channel", "linear, 16-bit")


MXFP4_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float", "group_size": 32}}


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ({"quant_method": "compressed-tensors", "config_groups": {"0": MXFP4_GROUP}}, "weight_packed"),
        ({"quant_method": "fp8", "store_dtype": "mxfp4"}, "weight"),
    ],
)
def test_mxfp4_experts(device, tmp_path, settings, part):
    stock = build("qwen3_moe")
    tensors = mxfp4_tensors(stock, part)
    ours = load(save(tmp_path, stock, tensors, settings), device=device)
    run = SameExperts(ours, tokens(2, 12, device), [11, 1])
    assert_as_close(run(ours), run(stock.to(device)), run(copy.deepcopy(stock).float()))
    restack(tensors, {part: [part.removeprefix("weight")], "weight_scale": ["_scale"]})
    stacked = load(save(tmp_path / "stacked", stock, tensors, settings), device=device)
    assert torch.equal(logits_of(stacked), logits_of(ours))


def test_an_fp8_latent_cache_has_the_stored_scale(device, tmp_path):
    """Latents 1,024 times as large would saturate a cache with a scale of 1."""
    stock = build("deepseek_v3", first_k_dense_replace=LAYERS)
    tensors = {key: x.clone() for key, x in stock.state_dict().items()}
    for name in (f"model.layers.{index}.self_attn" for index in range(LAYERS)):
        tensors[f"{name}.kv_a_layernorm.weight"] *= 1024
        tensors[f"{name}.kv_b_proj.weight"] /= 1024
        tensors[f"{name}.k_scale"] = torch.tensor(16.0)
    ours, ids = load(save(tmp_path, stock, tensors), device=device, kv_cache="fp8"), tokens(2, 30, device)
    got, want = (stepwise(model, ids, [12, 16, 1, 1]).float() for model in (ours, stock.to(device)))
    assert (got - want).norm() < 0.1 * want.norm()


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.update({f"{ATTENTION}.rotary_emb.inv_freq": torch.ones(8)}),
        lambda t: t.pop("lm_head.weight"),
        lambda t: t.pop("model.embed_tokens.weight"),
        lambda t: t.update({key.removeprefix("model."): t.pop(key) for key in list(t)}),
        lambda t: t.update({key: x.float() for key, x in t.items()}),
    ],
)
def test_a_16_bit_checkpoint_saved_another_way(tmp_path, change):
    stock = build("llama", tie_word_embeddings=True)
    change(tensors := stock.state_dict())
    ours = load(save(tmp_path, stock, tensors))
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert torch.equal(logits_of(ours), logits_of(accelerate(stock)))


def test_pytorchs_own_file_and_an_older_config(tmp_path):
    stock = build("mixtral")
    torch.save(stock.state_dict(), tmp_path / "pytorch_model.bin")
    config = stock.config.to_dict() | {"top_k": 3, "do_sample": True}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    ours = load(tmp_path)
    assert ours.generation_config.top_k == 3 and ours.name_or_path == str(tmp_path)
    assert torch.equal(logits_of(ours), logits_of(accelerate(stock)))


@pytest.mark.parametrize("name", ["kimi_k2", "DeepSeek_V3"])
def test_a_model_type_by_another_name(tmp_path, name):
    stock = build("deepseek_v3")
    file = save(tmp_path, stock, stock.state_dict()) / "config.json"
    file.write_text(file.read_text().replace('"deepseek_v3"', f'"{name}"'))
    assert torch.equal(logits_of(load(tmp_path)), logits_of(accelerate(stock)))


GPTQ = {"quant_method": "gptq", "bits": 4}


def weights(**settings):
    group = {"weights": {"strategy": "group", **settings}}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}}


@pytest.mark.parametrize(
    ("settings", "modelopt", "name"),
    [
        (None, {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (None, {"quant_algo": "NVFP4", "group_size": 32}, "fp4 in groups of 32"),
        (None, {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (None, {"quant_algo": None, "kv_cache_quant_algo": "INT8"}, "a KV cache in INT8"),
        (GPTQ | {"desc_act": True}, None, "weights in act-order"),
        (GPTQ | {"bits": 3}, None, "3-bit integer weights"),
        (GPTQ | {"group_size": 16}, None, "int4 weights in groups of 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, None, "GPTQ stored for marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, None, "AWQ stored for gemv"),
        ({"bits": 4, "group_size": 64}, None, "4-bit integer weights"),
        ({"load_in_8bit": True}, None, "bitsandbytes"),
        (STATIC | {"fmt": "e5m2"}, None, "fp8 in e5m2"),
        (weights(num_bits=4, group_size=128, actorder="group"), None, "weights in act-order"),
        (
            weights(num_bits=4, group_size=128) | {"format": "marlin-24"},
            None,
            "int4 weights stored as marlin-24",
        ),
        (weights(num_bits=4, type="float", group_size=64), None, "fp4 in groups of 64"),
        (FORMATS["int8"] | {"format": "pack-quantized"}, None, "int8 stored as pack-quantized"),
        (FORMATS["fp8"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "sparse-24-bitmask"),
    ],
)
def test_both_name_a_format_that_tenon_lacks(tmp_path, settings, modelopt, name):
    save(tmp_path, build("llama"), {}, settings, modelopt)
    with pytest.raises(ValueError, match=f"Tenon has no kernel for {name}$"):
        load(tmp_path)
    assert {str(layer.lacking) for layer in read_model(str(tmp_path), 1).layers if layer.lacking} == {name}
