"""Mixture-of-experts checkpoints that are already quantised, with each expert's matrices stored apart."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tenon._testing.simulate import SCHEMES, SimulatedExperts, SimulatedLinear, set_experts
from tenon.transformers import load
from tests.transformers.models import (
    EXPERTS,
    LAYERS,
    SameExperts,
    assert_as_close_to_simulation,
    build,
    quantized_layers,
    tokens,
)

PARTS = ("gate_proj", "up_proj", "down_proj")


def compressed_tensors(kind, weights, inputs, dynamic=True):
    common = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {
        "weights": {**common, "strategy": weights},
        "input_activations": {**common, "strategy": inputs, "dynamic": dynamic},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": {"0": group},
    }


# By scheme. The one for a whole tensor has static input scales.
FORMATS = {
    "int8": compressed_tensors("int", "channel", "token"),
    "fp8": compressed_tensors("float", "channel", "token"),
    "fp8-tensor": compressed_tensors("float", "tensor", "tensor", dynamic=False),
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"},
}


class Writer:
    """Quantises a stock model into a checkpoint's tensors, and into a simulation of them."""

    def __init__(self, stock, scheme, device, skipped=()):
        self.scheme, self.device, self.tensors = scheme, device, dict(stock.state_dict())
        self.dtype = torch.int8 if scheme == "int8" else torch.float8_e4m3fn
        self.simulated = copy.deepcopy(stock).to(device)
        for name, module in stock.model.layers.named_modules(prefix="model.layers"):
            if name.endswith(".experts"):
                self.add_experts(name, module, name in skipped)
            elif type(module) is torch.nn.Linear:
                weight = self.add(name, module.weight, 3.0)
                if name.endswith("kv_b_proj"):
                    self.simulated.get_submodule(name).weight.data.copy_(weight)
                else:
                    self.simulated.set_submodule(name, SimulatedLinear(weight, None, *self.rounding(3.0)))

    def rounding(self, largest_input):
        static = (
            torch.tensor(largest_input / 448, device=self.device) if self.scheme == "fp8-tensor" else None
        )
        return self.dtype, SCHEMES[self.scheme][0], static

    def add(self, name, weight, largest_input):
        """Store the matrix, and return the values that its codes stand for."""
        rows, columns = weight.shape
        height, width = (
            size or whole for size, whole in zip(SCHEMES[self.scheme][1], weight.shape, strict=True)
        )
        largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], (height, width), ceil_mode=True)[
            0
        ]
        scales = largest / (127 if self.scheme == "int8" else 448)
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
        codes = ((weight / spread).round() if self.scheme == "int8" else weight / spread).to(self.dtype)
        self.tensors[f"{name}.weight"] = codes
        if self.scheme == "fp8-tensor":
            scales, self.tensors[f"{name}.input_scale"] = scales[0], torch.tensor([largest_input / 448])
        self.tensors[f"{name}.weight_scale{'_inv' * (self.scheme == 'fp8-block')}"] = scales
        return (codes.float() * spread).to(self.device)

    def add_experts(self, name, module, skipped):
        gate_up, down = (self.tensors.pop(f"{name}.{key}") for key in ("gate_up_proj", "down_proj"))
        if "feed_forward" in name:
            gate_up, down = gate_up.mT, down.mT
        matrices = dict(zip(PARTS, (*gate_up.chunk(2, 1), down), strict=True))
        if skipped:
            self.tensors |= {f"{name}.{e}.{p}.weight": matrices[p][e] for e in range(EXPERTS) for p in PARTS}
            return
        # The experts' static scales differ, and the largest is the fourth's.
        gate, up, down = (
            torch.stack(
                [self.add(f"{name}.{e}.{p}", x, 2 / (1 + abs(e - 3))) for e, x in enumerate(matrices[p])]
            )
            for p in PARTS
        )
        experts = SimulatedExperts(torch.cat([gate, up], 1), down, module.act_fn, [self.rounding(2.0)] * 2)
        set_experts(self.simulated, name, experts)

    def save(self, folder):
        """Write the files, with the names and the unused tensors of each family's published checkpoints."""
        config, tensors = self.simulated.config.to_dict(), self.tensors
        if config["model_type"] == "mixtral":
            names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
            tensors = {".".join(names.get(x, x) for x in key.split(".")): t for key, t in tensors.items()}
        elif config["model_type"] == "deepseek_v3":
            tensors = {**tensors, f"model.layers.{LAYERS}.eh_proj.weight": torch.ones(2, 2)}
        elif config["model_type"] == "llama4_text":
            config = {"model_type": "llama4", "text_config": config}
            tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
            tensors["vision_model.class_embedding"] = torch.ones(2)
        tensors = {
            key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()
        }
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(
            json.dumps({**config, "quantization_config": FORMATS[self.scheme]})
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
