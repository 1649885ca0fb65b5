"""Moe-of-experts checkpoints that are already quantised, with each expert's matrices stored apart."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tenon.transformers import load
from tests.transformers.checkpoints import Writer
from tests.transformers.models import (
    SameExperts,
    assert_as_close_to_simulation,
    build,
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


UP = "model.layers.1.mlp.experts.5.up_proj"
FAULTS = {
    f"{UP}.weight is missing": lambda t: t.pop(f"{UP}.weight"),
    f"{UP}.weight_scale has shape [3]": lambda t: t.update({f"{UP}.weight_scale": torch.ones(3)}),
    f"{UP}.weight has type torch.int8": lambda t: t.update(
        {f"{UP}.weight": t[f"{UP}.weight"].view(torch.int8)}
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_expert_is_named(tmp_path, message):
    writer = Writer(build("qwen3_moe"), "fp8", "cpu")
    FAULTS[message](writer.tensors)
    writer.save(tmp_path)
    with pytest.raises(ValueError, match=re.escape(message)):
        load(tmp_path)
