"""Checkpoints with 4- or 8-bit weights and 16-bit inputs, through `load` and `tenon check`."""

import copy
import json
import pickle
import re

import pytest
import torch

import tenon
from tenon._check.learn.model import read_model
from tenon._checkpoint.formats import integers
from tenon._checkpoint.packing import Stored, pack
from tenon._control import count_calls
from tenon.transformers import _quantized, accelerate, load
from tests.transformers.checkpoints import restack, save
from tests.transformers.models import (
    LAYERS,
    SameExperts,
    assert_as_close,
    build,
    dequantized,
    logits_of,
    quantized_layers,
    stepwise,
    tokens,
)
from tests.transformers.weight_only import TOOLS, quantised_tensors, words

SIZES = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
MLA = SIZES | {"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 32}
del MLA["head_dim"]
DOWN = "model.layers.0.mlp.down_proj"


def write(folder, kind, name, more=(), **sizes):
    """Return a model with the weights that its checkpoint stands for, and that checkpoint's tensors."""
    if "gptq" not in name and name != "awq":
        pytest.importorskip("compressed_tensors", reason="compressed-tensors writes this checkpoint")
    stock = build(kind, **sizes)
    tensors = quantised_tensors(stock, TOOLS[name], more)
    save(folder, stock, tensors, TOOLS[name].settings)
    return stock, tensors


def assert_gives_the_logits_of(stock, ours):
    ids, chunks = tokens(2, 12, ours.device), [11, 1]
    is_sparse = any(name.endswith(".experts") for name, _ in stock.named_modules())
    run = SameExperts(ours, ids, chunks) if is_sparse else lambda model: stepwise(model, ids, chunks)
    assert_as_close(run(ours), run(stock.to(ours.device)), run(copy.deepcopy(stock).float()))


def kinds_in(folder, tp=1):
    return {layer.name: layer.kind for layer in read_model(str(folder), tp).layers if layer.weights}


@pytest.mark.parametrize("name", TOOLS)
def test_each_format_runs_on_its_own_codes(device, tmp_path, name):
    sizes = SIZES | {"mlp_only_layers": [0], "attention_bias": True}
    stock, _ = write(tmp_path, "qwen3_moe", name, **sizes)
    ours, weights = load(tmp_path, device=device), stock.state_dict()
    layers = quantized_layers(ours)
    assert len(layers) == (2 if TOOLS[name].experts_only else 4 * LAYERS + 3 + 2)
    for path, layer in layers.items():
        want = weights[f"{path}_proj" if ".experts." in path else f"{path}.weight"]
        torch.testing.assert_close(dequantized(layer).cpu(), want.float(), rtol=2**-7, atol=0, msg=path)
    held = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in ours.parameters()}
    saved = sum(layer.codes.nbytes for layer in layers.values()) * (1 if "8" in name else 3)
    assert sum(held.values()) < sum(x.nbytes for x in weights.values()) - 0.9 * saved
    assert_gives_the_logits_of(stock, ours)
    kinds, label = kinds_in(tmp_path), TOOLS[name].label
    assert kinds["model.layers.1.mlp.experts"] == f"experts, {label}"
    assert kinds[DOWN] == f"linear, {'16-bit' if TOOLS[name].experts_only else label}"


@pytest.mark.parametrize("name", ["gptq-zeros", "gptq-int8", "awq"])
def test_sizes_that_end_inside_a_group_or_a_strip(device, tmp_path, name):
    """Gate's 200 rows end inside a strip, so up is a product of its own."""
    stock, _ = write(tmp_path, "qwen2", name, dtype=torch.float16, hidden_size=192, intermediate_size=200)
    ours = load(tmp_path, device=device)
    assert_gives_the_logits_of(stock, ours)
    with count_calls() as calls:
        ours(tokens(1, 3, device))
    assert sum(count for kernel, (count, _) in calls.items() if "packed" in kernel) == 5 * LAYERS


@pytest.mark.parametrize("name", ["awq", "w8a16-zeros", "mxfp4-a16", "modelopt", "fp8-a16-tensor"])
def test_a_head_and_mlas_up_projection_are_widened(tmp_path, name):
    stock, _ = write(tmp_path, "deepseek_v3", name, ["lm_head"], **MLA, vocab_size=104)
    ours = load(tmp_path)
    for path in ("lm_head", "model.layers.0.self_attn.kv_b_proj"):
        torch.testing.assert_close(*(x.get_submodule(path).weight for x in (ours, stock)), rtol=2**-7, atol=0)
    assert_gives_the_logits_of(stock, ours)


def test_kimi_k2_5s_text_model(device, tmp_path):
    stock, tensors = write(tmp_path, "deepseek_v3", "w4a16-experts", **MLA)
    tensors = {f"language_model.{key}": x for key, x in tensors.items()}
    save(tmp_path, stock, tensors | dict.fromkeys(("vision_tower.pos", "mm_projector.bias"), torch.ones(2)))
    text = stock.config.to_dict() | {
        "model_type": "kimi_k2",
        "quantization_config": TOOLS["w4a16-experts"].settings,
    }
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    ours = load(tmp_path, device=device)
    assert len(quantized_layers(ours)) == 2
    assert_gives_the_logits_of(stock, ours)
    assert "experts, int4 16-bit/32" in kinds_in(tmp_path).values()


def test_modelopts_llama_4_has_transposed_stacks(tmp_path):
    stock, tensors = write(tmp_path / "apart", "llama4_text", "modelopt", intermediate_size_mlp=96)
    tensors |= {key: torch.tensor([2e-4]) for key in tensors if re.search(r"experts.*(scale_2|input)", key)}
    apart = load(save(tmp_path / "apart", stock, tensors, TOOLS["modelopt"].settings))
    whole = {part: [f"_{part}", torch.max] for part in ("weight_scale_2", "input_scale")}
    stacks = {
        part: [ending, lambda x: x.mT] for part, ending in (("weight", ""), ("weight_scale", "_weight_scale"))
    }
    restack(tensors, whole | stacks)
    assert torch.equal(
        logits_of(load(save(tmp_path, stock, tensors, TOOLS["modelopt"].settings))), logits_of(apart)
    )


@pytest.mark.parametrize(("version", "stored"), [("gptq", 7), ("gptq_v2", 8)])
def test_gptqs_two_versions_store_zero_points_one_apart(version, stored):
    codes, zeros = words(torch.full((8, 256), 9), 4).T, words(torch.full((2, 8), stored), 4)
    scales = torch.tensor([[0.5], [1]]).expand(2, 8)
    weight = pack([Stored(integers(4, 128, True, version), 8, 256, codes, scales, zeros)], torch.bfloat16)
    assert tenon.packed_linear(torch.ones(1, 256).bfloat16(), weight).tolist() == [[192] * 8]


def test_gptqs_rules_for_single_layers(tmp_path):
    stock, up = build("llama", **SIZES), "model.layers.1.mlp.up_proj"
    plain, as_int8 = copy.deepcopy(stock.state_dict()), copy.deepcopy(stock)
    tensors = {
        key: x for key, x in quantised_tensors(stock, TOOLS["gptq"]).items() if not key.startswith(DOWN)
    }
    tensors |= {key: x for key, x in quantised_tensors(as_int8, TOOLS["gptq-int8"]).items() if up in key}
    stock.get_submodule(up).weight = as_int8.get_submodule(up).weight
    tensors[f"{DOWN}.weight"] = stock.get_submodule(DOWN).weight.data = plain[f"{DOWN}.weight"]
    rules = {r"-:.*\.0\.mlp\.down": {}, r"+:.*\.1\.mlp\.up_proj": {"bits": 8, "group_size": -1}}
    with torch.no_grad():
        assert_gives_the_logits_of(
            stock, load(save(tmp_path, stock, tensors, TOOLS["gptq"].settings | {"dynamic": rules}))
        )
    kinds = kinds_in(tmp_path)
    assert (kinds[DOWN], kinds[up]) == ("linear, 16-bit", "linear, int8 16-bit/channel")
    listed = {"modules_in_block_to_quantize": [["mlp.down_proj"], ["self_attn.o_proj"]], "lm_head": True}
    kinds = kinds_in(save(tmp_path, stock, {}, TOOLS["gptq"].settings | listed))
    assert (kinds[DOWN], kinds["lm_head"], kinds[up]) == (*["linear, int4 16-bit/128"] * 2, "linear, 16-bit")


def test_check_splits_an_experts_groups_among_ranks(tmp_path):
    model = build("qwen3_moe", **SIZES | {"num_attention_heads": 8})
    save(tmp_path, model, {}, TOOLS["gptq"].settings)
    assert kinds_in(tmp_path, tp=4)["model.layers.0.mlp.experts"] == "experts, int4 16-bit/32"


@pytest.mark.parametrize("name", ["gptq-zeros", "nvfp4", "fp8-a16-block"])
def test_copying_and_converting(device, tmp_path, name):
    write(tmp_path, "qwen3_moe", name, **SIZES)
    model = load(tmp_path, device=device)
    want, weights = logits_of(model), [dequantized(layer) for layer in quantized_layers(model).values()]
    assert torch.equal(logits_of(pickle.loads(pickle.dumps(model))), want)
    assert torch.equal(logits_of(model.to("cpu").to(device)), want)
    with pytest.raises(ValueError, match="already quantised in another way"):
        accelerate(model, quantize="int4")
    assert logits_of(model.half()).dtype == torch.float16
    assert all(map(torch.equal, map(dequantized, quantized_layers(model).values()), weights))


@pytest.mark.parametrize("name", ["fp8-a16", "fp8-a16-block"])
def test_a_back_end_with_the_other_flavour(tmp_path, monkeypatch, name):
    write(tmp_path, "qwen3_moe", name, **SIZES)
    want = logits_of(load(tmp_path))
    amd = tenon.Backend("hip", "cuda", torch.float8_e4m3fnuz, ("gfx942",), "")
    monkeypatch.setattr(_quantized, "backend_of", lambda _: amd)
    model = load(tmp_path)
    assert {layer.code_type for layer in quantized_layers(model).values()} == {torch.float8_e4m3fnuz}
    assert torch.equal(logits_of(model), want)


@pytest.mark.parametrize("name", ["awq", "gptq", "w4a16-zeros", "mxfp4-a16", "nvfp4", "modelopt"])
def test_any_part_that_is_missing_or_misshapen(tmp_path, name):
    stock, tensors = write(
        tmp_path, "llama", name, num_hidden_layers=1, hidden_size=128, intermediate_size=128
    )
    spare = "g_idx", "bias", "weight_shape", "input_scale"
    for key in [key for key in tensors if key.startswith(DOWN) and not key.endswith(spare)]:
        others = {other: x for other, x in tensors.items() if other != key}
        with pytest.raises(ValueError, match=f"{DOWN}.* is missing"):
            load(save(tmp_path, stock, others, TOOLS[name].settings))
        with pytest.raises(ValueError, match=f"{key} has shape"):
            load(save(tmp_path, stock, others | {key: torch.stack([tensors[key]] * 2)}, TOOLS[name].settings))


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq", "g_idx", lambda x: x.flip(0), "is in act-order"),
        ("gptq", "qzeros", lambda x: x + 2, "holds other zero points"),
        ("gptq", "bias", lambda x: x + 1, "is in the checkpoint"),
        ("awq", "scales", lambda x: x / 0, "holds NaN or infinity"),
        ("awq", "qweight", lambda x: x.short(), "has type torch.int16"),
        ("nvfp4", "weight_global_scale", lambda x: x * 0, "holds NaN, infinity"),
        ("mxfp4-a16", "weight_scale", lambda x: x | 255, "holds NaN"),
    ],
)
def test_a_tensor_that_its_format_cannot_have(tmp_path, name, part, change, message):
    stock, tensors = write(tmp_path, "llama", name, num_hidden_layers=1, intermediate_size=256)
    tensors[f"{DOWN}.{part}"] = change(tensors[f"{DOWN}.{part}"])
    with pytest.raises(ValueError, match=f"{DOWN}.{part} {message}"):
        load(save(tmp_path, stock, tensors, TOOLS[name].settings))
