"""Mixture-of-experts checkpoints that are already quantised, with their experts apart or stacked."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tenon.transformers import load
from tests.transformers.checkpoints import FORMATS, Writer, restack, save
from tests.transformers.models import (
    SameExperts,
    assert_as_close_to_simulation,
    build,
    logits_of,
    quantized_layers,
    tokens,
)


@pytest.mark.parametrize(
    ("kind", "scheme", "settings", "skipped"),
    [
        ("deepseek_v3", "fp8-block", {"hidden_size": 192, "moe_intermediate_size": 160}, []),
        ("deepseek_v2", "int8", {"q_lora_rank": None}, []),
        ("qwen3_moe", "fp8-block", {"moe_intermediate_size": 128}, ["model.layers.0.mlp.experts"]),
        ("mixtral", "fp8-tensor", {}, []),
        ("llama4_text", "fp8", {}, ["model.layers.1.feed_forward.experts"]),
    ],
)
def test_a_checkpoint_runs_on_its_own_codes(device, tmp_path, kind, scheme, settings, skipped):
    stock = build(kind, **settings)
    writer = Writer(stock, scheme, device, skipped)
    writer.save(tmp_path)
    ours = load(tmp_path, device=device)
    sparse = sum(name.endswith(".experts") for name, _ in stock.named_modules())
    assert sum(".experts." in name for name in quantized_layers(ours)) == 2 * (sparse - len(skipped))
    for name, buffer in stock.model.layers.named_buffers():
        assert torch.equal(ours.model.layers.get_buffer(name).cpu(), buffer)
    run = SameExperts(ours, tokens(3, 30, device), [28, 1, 1])
    assert_as_close_to_simulation(run, ours, writer.simulated, stock.to(device))


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v2", "deepseek_v3"])
def test_these_checkpoints_have_the_names_that_transformers_writes(tmp_path, kind):
    stock = build(kind)
    stock.save_pretrained(tmp_path)
    names = set(load_file(tmp_path / "model.safetensors"))
    Writer(stock, "int8", "cpu").save(tmp_path)
    assert names == {
        key for key in load_file(tmp_path / "model.safetensors") if not re.search("_scale|eh_", key)
    }


def transposed(x):
    return x.mT


WIDE = {"hidden_size": 384, "moe_intermediate_size": 256, "intermediate_size": 256}
BLOCKS = {"weight": [""], "weight_scale_inv": ["_scale_inv"]}
CHANNELS = {"weight": [""], "weight_scale": ["_scale"]}
STATIC = {
    "weight": [""],
    "weight_scale": ["_scale_inv", lambda x: x[..., None]],
    "input_scale": ["_activation_scale", lambda x: x[:, 0]],
}
FBGEMM = {"weight": ["", transposed], "weight_scale": ["_scale", lambda x: x if x.shape[1] == 384 else x.mT]}


@pytest.mark.parametrize(
    ("kind", "scheme", "names", "stacked"),
    [
        ("deepseek_v3", "fp8-block", BLOCKS, True),
        ("qwen3_moe", "fp8-tensor", STATIC, True),
        ("mixtral", "int8", CHANNELS, True),
        ("qwen3_moe", "fp8", {part: [f".{part}"] for part in CHANNELS}, True),
        ("qwen3_moe", "fp8-tensor", {part: [f".{part}"] for part in STATIC}, False),
        ("llama4_text", "fp8", FBGEMM, True),
        ("llama4_text", "fp8-block", {part: [end, transposed] for part, [end] in BLOCKS.items()}, True),
    ],
)
def test_experts_that_are_stored_together(device, tmp_path, kind, scheme, names, stacked):
    stock = build(kind, **WIDE)
    writer = Writer(stock, scheme, device)
    apart = load(save(tmp_path / "apart", stock, writer.tensors, FORMATS[scheme]), device=device)
    restack(writer.tensors, names, stacked)
    writer.save(tmp_path)
    ours = load(tmp_path, device=device)
    assert torch.equal(logits_of(ours), logits_of(apart))
    run = SameExperts(ours, tokens(3, 20, device), [19, 1])
    assert_as_close_to_simulation(run, ours, writer.simulated, stock.to(device))


def test_modelopts_llama_4_has_one_scale_for_a_stack(tmp_path):
    stock, settings = build("llama4_text"), {"quant_method": "modelopt", "quant_algo": "FP8"}
    tensors = Writer(stock, "fp8-tensor", "cpu").tensors
    tensors |= {key: torch.tensor([0.001]) for key in tensors if re.search("experts.*weight_scale", key)}
    apart = load(save(tmp_path / "apart", stock, tensors, settings))
    scales = {part: [f"_{part}", torch.max] for part in ("weight_scale", "input_scale")}
    restack(tensors, {"weight": ["", transposed], **scales})
    assert torch.equal(logits_of(load(save(tmp_path, stock, tensors, settings))), logits_of(apart))


STACK = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.mark.parametrize(
    ("inner", "key", "change", "message"),
    [
        (128, f"{STACK}_scale_inv", None, "(or gate_up_proj_scale) is missing"),
        (128, f"{STACK}_scale_inv", transposed, "has shape [8, 1, 2]"),
        (128, STACK, None, "is missing"),
        (128, STACK, lambda x: x[1:], "has shape [7, 256, 64]"),
        (96, STACK, torch.clone, "has 96 gate rows"),  # A block would hold rows of both gate and up.
    ],
)
def test_a_faulty_stack_is_named(tmp_path, inner, key, change, message):
    stock = build("deepseek_v3", moe_intermediate_size=inner)
    restack(tensors := Writer(stock, "fp8-block", "cpu").tensors, BLOCKS)
    stored = tensors.pop(key)
    tensors |= {key: change(stored)} if change else {}
    with pytest.raises(ValueError, match=re.escape(f"{key} {message}")):
        load(save(tmp_path, stock, tensors, FORMATS["fp8-block"]))
