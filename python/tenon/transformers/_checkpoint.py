"""Loads a checkpoint that is already quantised, keeping its codes and scales as they are.

transformers would widen such a checkpoint or wrap its layers, so this reads the files itself.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils.hub import cached_file

import tenon
from tenon.transformers._quantized import BLOCK, Group, QuantizedLinear, linear_names

_CODE_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class _Format(NamedTuple):
    input_group: Group
    weight_scale: str  # The names of a layer's tensors
    input_scale: str | None = None  # None: dynamic


def load_quantized(name: str, config: Any, dtype: torch.dtype) -> Any:
    """Return the model on the CPU, with a QuantizedLinear for each layer that is stored in 8 bits."""
    layout = _format_of(config.quantization_config)
    del config.quantization_config  # From here on the layers say how they are quantised.
    tensors = _read_tensors(name)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    stack = model.model
    stack.rotary_emb = type(stack.rotary_emb)(config)  # Its buffers are computed, not stored.

    quantized = {}
    for path in (f"model.{each}" for each in linear_names(stack)):
        if f"{path}.{layout.weight_scale}" in tensors:
            quantized[path] = _take_layer(tensors, path, model.get_submodule(path), layout, dtype)
            model.set_submodule(path, torch.nn.Identity())
    tied = config.tie_word_embeddings and "lm_head.weight" not in tensors
    rest = {
        key: _take_float(tensors, key, wanted.shape).to(dtype)
        for key, wanted in model.state_dict().items()
        if not (tied and key == "lm_head.weight")
    }
    if tensors:
        _refuse(min(tensors), "is in the checkpoint", "only tensors that the model and its format use")
    model.load_state_dict(rest, strict=False, assign=True)
    if tied:
        model.lm_head.weight = stack.embed_tokens.weight
    for path, layer in quantized.items():
        model.set_submodule(path, layer)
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
        _refuse(key, f"has type {tensor.dtype}", "8-bit codes only in a decoder layer, and with their scales")
    return tensor


def _take_layer(
    tensors: dict[str, Tensor], path: str, layer: Any, layout: _Format, dtype: torch.dtype
) -> QuantizedLinear:
    rows, columns = layer.weight.shape
    blocked = layout.input_group == BLOCK
    codes = _take(tensors, f"{path}.weight", (rows, columns))
    if codes.dtype not in _CODE_TYPES or (blocked and codes.dtype == torch.int8):
        _refuse(f"{path}.weight", f"has type {codes.dtype}", "e4m3" if blocked else "int8 or e4m3")
    shapes = [(-(-rows // BLOCK), -(-columns // BLOCK))] if blocked else [(rows, 1), (1,), ()]
    scales = _take_float(tensors, f"{path}.{layout.weight_scale}", *shapes)
    bias = None if layer.bias is None else _take_float(tensors, f"{path}.bias", (rows,)).to(dtype)
    input_scale = None
    if layout.input_scale:
        input_scale = float(_take_float(tensors, f"{path}.{layout.input_scale}", (1,), ()))
    for key in (f"{path}.weight_zero_point", f"{path}.input_zero_point"):  # Some writers store the zeros.
        if key in tensors and tensors.pop(key).float().any():
            _refuse(key, "is not zero", "symmetric quantisation")
    return QuantizedLinear(tenon.Quantized(codes, scales), bias, layout.input_group, input_scale)
