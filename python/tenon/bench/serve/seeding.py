"""Fills a model with weights that depend only on each parameter's name and unpadded shape.

Whatever its format, a matrix comes to stand for values with a deviation near `_GAIN`. That keeps activations
in range, and spreads tokens over the experts.
"""

import math
import zlib
from typing import Any

import torch
from torch import Tensor, nn

_GAIN = 0.008
_LOGIT_GAIN = 0.015  # Of the head and the routers.
_CONV_GAIN = 0.5  # Of four taps. With `_GAIN`, the gated norm's epsilon would drown linear attention.
# Heads then forget over anything from a few tokens to thousands, under either kind of decay.
_DECAY_RANGES = {"A_log": (-0.5, 0.5), "dt_bias": (-7.0, -2.0)}
_ZERO_CENTRED = {"GemmaRMSNorm", "Qwen3_5RMSNorm"}  # They multiply by 1 + weight.
_NARROW = 2048
_INPUT_SCALE = 1 / 16
_INT8_DEVIATION = 32
_FP4_DEVIATION = 2.93
_CACHE_SCALES = "q_scale", "k_scale", "v_scale", "prob_scale"
_PACKED_FP4 = torch.uint8, torch.float4_e2m1fn_x2
_E8M0 = torch.uint8, torch.float8_e8m0fnu


@torch.no_grad()
def seed(model: nn.Module, config: Any) -> dict[str, str]:
    """Fill the parameters, and return a fingerprint of each. `config` is the model's, from transformers."""
    fingerprints = {}
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        if leaf in _CACHE_SCALES:  # vLLM has defaults for a checkpoint without them.
            continue
        layer, data = model.get_submodule(path), parameter.data
        if "scale" in leaf:
            fingerprints[name] = _fill_scale(data, _scale(layer, leaf, config))
        elif not data.is_floating_point() and not _is_matrix(leaf, data):
            fingerprints[name] = _fill_integers(layer, leaf, data)
        elif leaf in _DECAY_RANGES:
            fingerprints[name] = _fill_uniform(name, data, *_DECAY_RANGES[leaf])
        elif "correction_bias" in leaf or (data.dim() < 2 and "bias" not in leaf):
            data.fill_(0 if "bias" in leaf or _is_zero_centred(layer) else 1)
            fingerprints[name] = _fingerprint(data)
        else:
            fingerprints[name] = _fill_random(layer, name, data, _gain(name, config))
    for layer in model.modules():
        _fill_decode_copies(layer)
    return fingerprints


def _is_zero_centred(layer: nn.Module) -> bool:
    return any(kind.__name__ in _ZERO_CENTRED for kind in type(layer).__mro__)


def _fill_decode_copies(layer: Any) -> None:
    """Kimi-K3's fused decode reads its own copies of two weights, which only a checkpoint's loaders fill."""
    if (taps := getattr(layer, "decode_conv1d_weight", None)) is not None:
        taps.copy_(layer.conv1d.weight.view(len(taps), -1, taps.shape[1]).mT)
    if (gain := getattr(layer, "decode_norm_weight", None)) is not None:
        gain.copy_(layer.o_norm.weight)


def _is_matrix(leaf: str, data: Tensor) -> bool:
    return data.dim() >= 2 and leaf.endswith(("weight", "weight_packed"))


def _gain(name: str, config: Any) -> float:
    if "embed" in name and not getattr(config, "tie_word_embeddings", False):
        return 1
    if name.endswith("conv1d.weight"):
        return _CONV_GAIN
    gives_logits = any(part in name for part in ("embed", "lm_head", ".gate.", "router"))
    return (_LOGIT_GAIN if gives_logits else _GAIN) * _boost(config)


def _boost(config: Any) -> float:
    """In a narrow model, layers of the usual gain would add next to nothing to the embeddings."""
    return max(1, math.sqrt(_NARROW / getattr(config, "hidden_size", _NARROW)))


def _generator(name: str, data: Tensor) -> torch.Generator:
    return torch.Generator(data.device).manual_seed(zlib.crc32(name.encode()))


def _fill_uniform(name: str, data: Tensor, low: float, high: float) -> str:
    values = torch.empty_like(data, dtype=torch.bfloat16).uniform_(
        low, high, generator=_generator(name, data)
    )
    return _fingerprint(data.copy_(values))


def _fill_random(layer: nn.Module, name: str, data: Tensor, gain: float) -> str:
    if data.dtype in _PACKED_FP4:
        data = data.view(torch.uint8)
    shape, region = _without_padding(layer, name.rpartition(".")[2], data)
    generator = _generator(name, data)
    if data.is_floating_point() or data.dtype == torch.int8:
        values = torch.randn(shape, generator=generator, device=data.device, dtype=torch.bfloat16)
        if data.dtype == torch.int8:
            values.mul_(_INT8_DEVIATION).round_().clamp_(-127, 127)
        elif data.itemsize > 1:
            values.mul_(gain)
    else:
        low, high = torch.iinfo(data.dtype).min, torch.iinfo(data.dtype).max
        values = torch.randint(
            low, high + 1, shape, generator=generator, device=data.device, dtype=data.dtype
        )
    values = values.to(data.dtype)
    if region.numel() < data.numel():
        data.zero_()
    region.copy_(values.view(region.shape))
    return _fingerprint(values)


def _without_padding(layer: nn.Module, leaf: str, data: Tensor) -> tuple[tuple[int, ...], Tensor]:
    """Return the shape that a checkpoint has of an expert's weight or bias, and where a loader puts it."""
    moe: Any = getattr(layer, "moe_config", None)
    if moe is None or not leaf.startswith(("w13_", "w2_")):
        return data.shape, data
    hidden = moe.hidden_dim_unpadded, moe.hidden_dim
    inner = moe.intermediate_size_per_partition_unpadded, moe.intermediate_size_per_partition
    is_up = leaf.startswith("w13_")
    (rows, all_rows), (columns, all_columns) = (inner, hidden) if is_up else (hidden, inner)
    parts = 2 if is_up and moe.is_act_and_mul else 1
    if data.shape[1] != parts * all_rows:
        return data.shape, data
    if data.dim() == 3:
        data = data[..., : data.shape[2] * columns // all_columns]
    shape = (data.shape[0], parts * rows, *data.shape[2:])
    if moe.activation.value == "swigluoai":  # Gate and up rows alternate.
        return shape, data[:, : parts * rows]
    return shape, data.unflatten(1, (parts, all_rows))[:, :, :rows]


def _scale(layer: nn.Module, leaf: str, config: Any) -> float:
    """Powers of two are the same in every type that a side may keep them in."""
    deviation = _code_deviation(layer)
    if deviation is None or "global" in leaf or leaf.endswith("scale_2"):
        return 1
    if "input" in leaf:
        return _INPUT_SCALE
    if deviation == 1 and "e8m0" not in str(getattr(config, "quantization_config", "")):
        return _GAIN * _boost(config)
    return math.ldexp(1, round(math.log2(_GAIN * _boost(config) / deviation)))


def _code_deviation(layer: nn.Module) -> float | None:
    """Return the deviation of the layer's quantised codes, if it has any."""
    for leaf, weight in layer.named_parameters(recurse=False):
        if not _is_matrix(leaf, weight):
            continue
        if weight.dtype in _PACKED_FP4:
            return _FP4_DEVIATION
        if weight.itemsize == 1:
            return 1 if weight.is_floating_point() else _INT8_DEVIATION
        if not weight.is_floating_point():
            return math.ldexp(1, _packed_bits(weight)) / math.sqrt(12)
    return None


def _packed_bits(weight: Tensor) -> int:
    return int(32 / getattr(weight, "packed_factor", 8))


def _fill_scale(data: Tensor, scale: float) -> str:
    if data.dtype in _E8M0:
        exponent = round(math.log2(scale))
        data.view(torch.uint8).fill_(127 + exponent)
        return str(math.ldexp(1, exponent))
    data.fill_(scale)
    return str(torch.tensor(scale, dtype=data.dtype).item())


def _fill_integers(layer: nn.Module, leaf: str, data: Tensor) -> str:
    """Zero points go to the middle of their range. A table that the model has built is kept."""
    if "zero" in leaf and data.dtype == torch.int32 and "input" not in leaf:
        bits = _packed_bits(getattr(layer, leaf))
        data.view(torch.uint8).fill_(0x80 if bits == 8 else 0x88)
    elif "g_idx" in leaf:
        scales = [each for name, each in layer.named_parameters(recurse=False) if "scale" in name]
        groups = min(scales[0].shape[-2:]) if scales else 1
        data.copy_(torch.arange(data.shape[-1], device=data.device) * groups // max(1, data.shape[-1]))
    elif "zero" in leaf or "shape" in leaf:
        data.zero_()
    return _fingerprint(data)


def _fingerprint(values: Tensor) -> str:
    sample = values.flatten()[:: values.numel() // 4096 + 1].cpu().double()
    return f"{tuple(values.shape)} {zlib.crc32(sample.numpy().tobytes()):08x}"
