"""Loads a checkpoint that is already quantised, keeping its codes and scales as they are.

transformers would widen such a checkpoint or wrap its layers, so this reads the files itself.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts
from transformers.utils.hub import cached_file

import tenon
from tenon._limits import BLOCK
from tenon.transformers._mixture import expert_matrices
from tenon.transformers._quantize import LATENT_UP, weight_holders
from tenon.transformers._quantized import Group, QuantizedExperts, QuantizedLinear

_CODE_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_FP32 = ".e_score_correction_bias"  # DeepSeek-V3's routing turns on its small differences.

# Parts of names as Mixtral's and Llama-4's checkpoints have them, and as the others do.
_RENAMED = {
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "language_model": "",
}


class _Format(NamedTuple):
    input_group: Group
    weight_scale: str  # The names of a layer's tensors
    input_scale: str | None = None  # None: dynamic


def load_quantized(name: str, config: Any, dtype: torch.dtype) -> Any:
    """Return the model on the CPU, with quantised modules for whatever is stored in 8 bits."""
    layout = _format_of(config.quantization_config)
    del config.quantization_config  # From here on the layers say how they are quantised.
    config = config.get_text_config()
    tensors = _of_the_text_model(_read_tensors(name), config)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    stack = model.model
    stack.rotary_emb = type(stack.rotary_emb)(config)  # Its buffers are computed, not stored.

    quantized: dict[str, torch.nn.Module] = {}
    for path in (f"model.{each}" for each in weight_holders(stack)):
        module = model.get_submodule(path)
        if path.endswith(".experts"):
            if f"{path}.0.gate_proj.{layout.weight_scale}" in tensors:
                quantized[path] = _take_experts(tensors, path, module, layout)
            elif f"{path}.0.gate_proj.weight" in tensors:
                _stack_16_bit_experts(tensors, path, module)
        elif f"{path}.{layout.weight_scale}" in tensors:
            layer = _take_layer(tensors, path, module.weight.shape, layout)
            if module.bias is not None:
                bias = _take_float(tensors, f"{path}.bias", module.bias.shape).to(dtype)
                layer.bias = torch.nn.Parameter(bias, requires_grad=False)
            if path.endswith(LATENT_UP):
                tensors[f"{path}.weight"] = _widened(layer).to(dtype)
            else:
                quantized[path] = layer
    for path in quantized:
        model.set_submodule(path, torch.nn.Identity())
    tied = config.tie_word_embeddings and "lm_head.weight" not in tensors
    rest = {
        key: _take_float(tensors, key, wanted.shape).to(torch.float32 if key.endswith(_FP32) else dtype)
        for key, wanted in model.state_dict().items()
        if not (tied and key == "lm_head.weight")
    }
    if tensors:
        _refuse(min(tensors), "is in the checkpoint", "only tensors that the model and its format use")
    model.load_state_dict(rest, strict=False, assign=True)
    if tied:
        model.lm_head.weight = stack.embed_tokens.weight
    for path, module in quantized.items():
        model.set_submodule(path, module)
    with suppress(OSError):  # The file is optional.
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model.eval()


def _refuse(name: str, came: str, expected: str) -> NoReturn:
    raise ValueError(f"load: {name} {came}, expected {expected}")


def _setting(settings: dict[str, Any], key: str, *served: Any, within: str = "", default: Any = None) -> Any:
    value = settings.get(key, default)
    if value not in served:
        _refuse(f"quantization_config's {within}{key}", f"is {value!r}", " or ".join(map(repr, served)))
    return value


def _format_of(settings: dict[str, Any]) -> _Format:
    if _setting(settings, "quant_method", "compressed-tensors", "fp8") == "fp8":
        _setting(settings, "weight_block_size", [BLOCK, BLOCK])
        _setting(settings, "activation_scheme", "dynamic", default="dynamic")
        return _Format(BLOCK, "weight_scale_inv")  # Despite its name, it multiplies the codes.
    _setting(settings, "format", "int-quantized", "float-quantized", "naive-quantized")
    _setting(settings, "kv_cache_scheme", None)
    _setting(settings, "transform_config", None, {})
    _setting(settings.get("sparsity_config") or {}, "format", None, "dense", within="sparsity_config.")
    formats = {_group_format(group) for group in (settings.get("config_groups") or {}).values()}
    if len(formats) != 1:
        _refuse("quantization_config", f"quantises inputs in {len(formats)} ways", "one")
    return formats.pop()


def _group_format(group: dict[str, Any]) -> _Format:
    """Read one of compressed-tensors' `config_groups`."""
    _setting(group, "output_activations", None)
    for part in ("weights", "input_activations"):
        if not group.get(part):
            _refuse("quantization_config", f"leaves {part} unquantised", "8-bit weights and inputs (W8A8)")
        _setting(group[part], "num_bits", 8, within=f"{part}.")
        _setting(group[part], "symmetric", True, within=f"{part}.", default=True)
    weights, inputs, within = group["weights"], group["input_activations"], "input_activations."
    kind = _setting(inputs, "type", weights.get("type"), within=within)
    strategies = ("tensor", "channel", "block") if kind == "float" else ("tensor", "channel")
    if _setting(weights, "strategy", *strategies, within="weights.") == "block":
        _setting(weights, "block_structure", [BLOCK, BLOCK], within="weights.")
        _setting(inputs, "group_size", BLOCK, within=within)
        _setting(inputs, "dynamic", True, within=within)
        return _Format(BLOCK, "weight_scale")
    if _setting(inputs, "dynamic", True, False, within=within, default=False):
        return _Format(_setting(inputs, "strategy", "token", "tensor", within=within), "weight_scale")
    return _Format(_setting(inputs, "strategy", "tensor", within=within), "weight_scale", "input_scale")


def _read_tensors(name: str) -> dict[str, Tensor]:
    try:
        index = cached_file(name, "model.safetensors.index.json")
    except OSError:
        index = None
    files = (
        set(json.loads(Path(index).read_text())["weight_map"].values()) if index else {"model.safetensors"}
    )
    tensors: dict[str, Tensor] = {}
    for file in sorted(files):
        try:
            tensors.update(load_file(cached_file(name, file) or file))
        except SafetensorError as error:
            raise OSError(f"load: {file} of {name} cannot be read: {error}") from error
    return tensors


def _of_the_text_model(tensors: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """Give the tensors the model's names. Drop Llama-4's vision model, and DeepSeek-V3's draft layers."""

    def is_used(key: str) -> bool:
        if config.model_type == "deepseek_v3" and (layer := re.match(r"model\.layers\.(\d+)\.", key)):
            return bool(int(layer[1]) < config.num_hidden_layers)
        return not key.startswith(("vision_model.", "multi_modal_projector."))

    return {
        ".".join(filter(None, (_RENAMED.get(part, part) for part in key.split(".")))): tensor
        for key, tensor in tensors.items()
        if is_used(key)
    }


def _take(tensors: dict[str, Tensor], key: str, *shapes: tuple[int, ...]) -> Tensor:
    if key not in tensors:
        _refuse(key, "is missing", "it in the checkpoint")
    tensor = tensors.pop(key)
    if tensor.shape not in shapes:
        _refuse(key, f"has shape {list(tensor.shape)}", " or ".join(str(list(shape)) for shape in shapes))
    return tensor


def _take_float(tensors: dict[str, Tensor], key: str, *shapes: tuple[int, ...]) -> Tensor:
    tensor = _take(tensors, key, *shapes)
    if not tensor.is_floating_point() or tensor.dtype in _CODE_TYPES:
        _refuse(
            key,
            f"has type {tensor.dtype}",
            "8-bit codes only in a linear layer or one expert, with their scales",
        )
    return tensor


def _take_layer(
    tensors: dict[str, Tensor], path: str, shape: tuple[int, ...], layout: _Format
) -> QuantizedLinear:
    rows, columns = shape
    blocked = layout.input_group == BLOCK
    codes = _take(tensors, f"{path}.weight", (rows, columns))
    if codes.dtype not in _CODE_TYPES or (blocked and codes.dtype == torch.int8):
        _refuse(f"{path}.weight", f"has type {codes.dtype}", "e4m3" if blocked else "int8 or e4m3")
    shapes = [(-(-rows // BLOCK), -(-columns // BLOCK))] if blocked else [(rows, 1), (1,), ()]
    scales = _take_float(tensors, f"{path}.{layout.weight_scale}", *shapes)
    input_scale = None
    if layout.input_scale:
        input_scale = float(_take_float(tensors, f"{path}.{layout.input_scale}", (1,), ()))
    for key in (f"{path}.weight_zero_point", f"{path}.input_zero_point"):  # Some writers store the zeros.
        if key in tensors and tensors.pop(key).float().any():
            _refuse(key, "is not zero", "symmetric quantisation")
    return QuantizedLinear(tenon.Quantized(codes, scales), None, layout.input_group, input_scale)


def _widened(layer: QuantizedLinear) -> Tensor:
    codes, scales = layer.quantized()
    if layer.input_group == BLOCK:
        scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return codes.float() * scales[: layer.out_features, : layer.in_features]


def _expert_shapes(module: Any) -> tuple[int, dict[str, tuple[int, int]]]:
    """Return the number of experts, and the shape of each one's matrices by name."""
    count, hidden, inner = expert_matrices(module)[1].shape
    return count, {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}


def _stack_16_bit_experts(tensors: dict[str, Tensor], path: str, module: Any) -> None:
    """Replace each expert's own matrices with the two tensors that transformers keeps for a layer."""
    count, shapes = _expert_shapes(module)
    gate, up, down = (
        torch.stack([_take_float(tensors, f"{path}.{e}.{part}.weight", shape) for e in range(count)])
        for part, shape in shapes.items()
    )
    for key, matrices in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
        tensors[f"{path}.{key}"] = matrices.mT if isinstance(module, Llama4TextExperts) else matrices


def _take_experts(tensors: dict[str, Tensor], path: str, module: Any, layout: _Format) -> QuantizedExperts:
    count, shapes = _expert_shapes(module)
    layers = {
        part: [_take_layer(tensors, f"{path}.{e}.{part}", shape, layout) for e in range(count)]
        for part, shape in shapes.items()
    }
    if len(types := {str(layer.code_type) for each in layers.values() for layer in each}) > 1:
        _refuse(path, f"has codes of types {sorted(types)}", "one type")
    # Gate and up each have their own blocks, so up must start on a boundary. Zeros change no result.
    padding = -shapes["gate_proj"][0] % BLOCK if layout.input_group == BLOCK else 0
    gate_up = [layer for pair in zip(layers["gate_proj"], layers["up_proj"], strict=True) for layer in pair]
    return QuantizedExperts(
        _joined(gate_up, count, (0, 0, 0, padding)),
        _joined(layers["down_proj"], count, (0, padding)),
        module.act_fn,
    )


def _joined(layers: list[QuantizedLinear], experts: int, padding: tuple[int, ...]) -> QuantizedLinear:
    """Join the layers' rows and deal them to the experts, which share the largest static input scale."""
    first = layers[0]
    codes = torch.cat(
        [torch.nn.functional.pad(x.codes, padding) if any(padding) else x.codes for x in layers]
    )
    scales = torch.cat([layer.scales for layer in layers])
    weight = tenon.Quantized(*(x.unflatten(0, (experts, -1)) for x in (codes.view(first.code_type), scales)))
    static = max((layer.input_scale for layer in layers if layer.input_scale is not None), default=None)
    return QuantizedLinear(weight, None, first.input_group, static)
