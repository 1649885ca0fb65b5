"""Writes a small model's checkpoint, in 16 bits or quantised."""

import copy
import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import max_pool2d

import tenon
from tenon._testing.simulate import SCHEMES, SimulatedExperts, SimulatedLinear, rounded_to_mxfp4, set_experts
from tests.transformers.models import EXPERTS, LAYERS

PARTS = ("gate_proj", "up_proj", "down_proj")


def compressed_tensors(kind, weights="channel", inputs="token", dynamic=True, **more):
    common = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {
        "weights": {**common, "strategy": weights},
        "input_activations": {**common, "strategy": inputs, "dynamic": dynamic},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": {"0": group},
    } | more


# By scheme. The one for a whole tensor has static input scales.
FORMATS = {
    "int8": compressed_tensors("int"),
    "fp8": compressed_tensors("float"),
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
                    bias = self.simulated.get_submodule(name).bias
                    self.simulated.set_submodule(name, SimulatedLinear(weight, bias, *self.rounding(3.0)))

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
        [largest] = max_pool2d(weight.float().abs()[None], (height, width), ceil_mode=True)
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
            tensors = {key.replace("gate_up_proj", "w13"): tensor for key, tensor in tensors.items()}
            tensors = {".".join(names.get(x, x) for x in key.split(".")): t for key, t in tensors.items()}
        elif config["model_type"] == "deepseek_v3":
            tensors = {**tensors, f"model.layers.{LAYERS}.eh_proj.weight": torch.ones(2, 2)}
        elif config["model_type"] == "llama4_text":
            config = {"model_type": "llama4", "text_config": config}
            tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
            tensors["vision_model.class_embedding"] = torch.ones(2)
        _write(folder, config, tensors, FORMATS[self.scheme])


def _write(folder, config, tensors, settings):
    tensors = {key: x.cpu().clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def save(folder, model, tensors, settings=None, modelopt=None):
    folder.mkdir(exist_ok=True)
    _write(folder, model.config.to_dict(), tensors, settings)
    if modelopt is not None:
        whole = {"producer": {"name": "modelopt"}, "quantization": modelopt}
        (folder / "hf_quant_config.json").write_text(json.dumps(whole))
    return folder


def to_mxfp4(weight):
    """Round experts [E, N, K] in place, and return their codes and scales as bytes."""
    matrix = weight.flatten(0, 1)
    quantised = tenon.quantize(matrix.contiguous(), tenon.Scheme(torch.float4_e2m1fn_x2, 32, "even"))
    weight.copy_(rounded_to_mxfp4(matrix).view(weight.shape))
    return (x.view(torch.uint8).unflatten(0, weight.shape[:2]) for x in quantised)


def mxfp4_tensors(model, codes_name):
    """Round the experts in place, and return all the tensors, with each expert's stored apart."""
    tensors = model.state_dict()
    for name in [name for name, _ in model.named_modules() if name.endswith(".experts")]:
        matrices = (*tensors.pop(f"{name}.gate_up_proj").chunk(2, 1), tensors.pop(f"{name}.down_proj"))
        for part, matrix in zip(PARTS, matrices, strict=True):
            for expert, (codes, scales) in enumerate(zip(*to_mxfp4(matrix), strict=True)):
                tensors[f"{name}.{expert}.{part}.{codes_name}"] = codes
                tensors[f"{name}.{expert}.{part}.weight_scale"] = scales
    return tensors


def restack(tensors, names, stacked=True):
    """Join gate and up, and perhaps the experts. `names` has each part's new ending, and any change to it."""
    for layer in {key.partition(".experts.")[0] + ".experts" for key in tensors if ".experts." in key}:
        for part, (ending, *change) in names.items():
            gate, up, down = (
                torch.stack([tensors.pop(f"{layer}.{e}.{matrix}.{part}") for e in range(EXPERTS)])
                for matrix in PARTS
            )
            for matrix, x in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
                if stacked:
                    tensors[f"{layer}.{matrix}{ending}"] = change[0](x) if change else x
                else:
                    tensors |= {f"{layer}.{e}.{matrix}{ending}": each for e, each in enumerate(x)}
