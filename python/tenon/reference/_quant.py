"""Quantisers. Unlike the other references, these return rounded codes and scales, in their stored types."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenon.ops.activation import Activation
from tenon.ops.quant import Quantized, ScaleRule, Scheme, SecondNorm
from tenon.reference._activation import gated_activation
from tenon.reference._norm import add_rms_norm, rms_norm
from tenon.reference._numbers import bits, narrow

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 240.0, FP4: 6.0}

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decode(x: Tensor) -> Tensor:
    """Return the numbers that a tensor holds; an element of fp4 holds two."""
    if x.dtype == FP4:
        nibbles = torch.stack([bits(x) % 16, bits(x) // 16], -1).flatten(-2).long()
        return torch.tensor([*_E2M1, *(-v for v in _E2M1)], dtype=torch.float64, device=x.device)[nibbles]
    if x.dtype == E8M0:
        powers = [2.0**e for e in range(-127, 128)]
        return torch.tensor([*powers, math.nan], dtype=torch.float64, device=x.device)[bits(x).long()]
    return x.double()


def encode(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest code, ties to even, and saturate. NaN gives 0 in a type that has none."""
    if dtype not in (torch.int8, FP4):
        return narrow(x, dtype)
    x = x.double().nan_to_num(0.0).clamp(-LARGEST_CODE[dtype], LARGEST_CODE[dtype])
    if dtype == torch.int8:
        return x.round().to(dtype)
    size = x.abs()
    # The codes count in halves up to 2, in ones up to 4, and then in twos.
    index = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4)).round()
    nibbles = (index + 8 * (x < 0)).to(torch.uint8)
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).view(FP4)


def group_amax(x: Tensor, group: str | int) -> Tensor:
    """Return the largest magnitude under each scale. That of a whole tensor is of its finite values."""
    size = x.double().abs()
    if group == "tensor":
        size = size.nan_to_num(0.0, posinf=0.0)
    if isinstance(group, int):
        return torch.amax(pad(size, (0, -size.shape[-1] % group)).unflatten(-1, (-1, group)), -1)
    return pad(size.flatten() if group == "tensor" else size, (0, 1)).amax(-1, keepdim=True)


def scales_for(amax: Tensor, dtype: torch.dtype, rule: ScaleRule) -> Tensor:
    """Return the scales, in fp32 or e8m0, that a rule gives. They are NaN where `amax` is not finite."""
    amax = amax.where(amax.float().isfinite(), math.nan)
    if rule == "exact":
        return (amax.clamp(min=1e-10).float().double() / LARGEST_CODE[dtype]).float()
    fraction, exponent = torch.frexp(amax / LARGEST_CODE[dtype] if rule == "round_up" else amax / 4)
    significand = 2 * fraction
    up = {
        "round_up": significand > 1,
        "ceil": significand > 1,
        "round_down": significand >= 2,
        "even": significand >= 1.75,
        "nearest": significand >= 1.5,
    }[rule]
    e = (exponent - 1 + up.int()).masked_fill(amax == 0, -127).clamp(-127, 127)
    return (e + 127).masked_fill(amax.isnan(), 255).to(torch.uint8).view(E8M0)


def spread(scales: Tensor, shape: torch.Size) -> Tensor:
    """Return the scale of each element. Along each axis, a scale covers all of it or a power of two."""
    result = decode(scales)
    if result.numel() == 1:
        return result.reshape(()).expand(shape)
    for axis, (count, size) in enumerate(zip(scales.shape, shape, strict=True)):
        if count not in (1, size):
            run = 1 << (math.ceil(size / count) - 1).bit_length()
            result = result.index_select(axis, torch.arange(size, device=scales.device) // run)
    return result.expand(shape)


def dequantize(x: Quantized) -> Tensor:
    """Return codes times scales. The shape of the scales says whether they cover rows, groups or blocks."""
    values = decode(x.codes)
    return values * spread(x.scales, values.shape)


def quantize(
    x: Tensor, scheme: Scheme, *, live_rows: Tensor | None = None, live_rows_factor: int = 1
) -> Quantized:
    """Return the codes and scales of the live rows."""
    if live_rows is not None:
        x = x[: max(int(live_rows) * live_rows_factor, 0)]
    scales = scheme.static_scale
    if scales is None:
        scales = scales_for(group_amax(x, scheme.group), scheme.dtype, scheme.rule)
        if scheme.dtype not in (torch.int8, FP4):
            x = x.where(x.isfinite(), math.nan)
    # The definition rounds the reciprocal and the product to fp32, which decides the ties.
    inverse = spread(scales, x.shape).reciprocal().float()
    return Quantized(encode((x.double() * inverse).float(), scheme.dtype), scales)


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    scheme: Scheme | None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    round_steps: bool = False,
    second: SecondNorm | None = None,
    residual_out: Tensor | None = None,
    normed: Tensor | None = None,
) -> Quantized | None:
    """Quantise RMSNorm(x + residual), and fill `residual_out`, `normed` and `second.out` in any type."""
    added = x.new_zeros(()) if residual is None else residual
    y, total = add_rms_norm(x, added, weight, eps, weight_offset=weight_offset, round_steps=round_steps)
    if residual_out is not None:
        residual_out.copy_(total)
    if normed is not None:
        normed.copy_(y)
    if second is not None:
        second.out.copy_(
            rms_norm(
                second.x, second.weight, second.eps, weight_offset=weight_offset, round_steps=round_steps
            )
        )
    return None if scheme is None else quantize(y, scheme)


def gated_activation_quantize(
    x: Tensor,
    scheme: Scheme,
    activation: Activation = "silu",
    *,
    limit: float = 0.0,
    beta: float = 1.0,
    linear_beta: float = 0.0,
) -> Quantized:
    """Quantise the unrounded `gated_activation`."""
    return quantize(gated_activation(x, activation, limit=limit, beta=beta, linear_beta=linear_beta), scheme)


def convert_fp8(weight: Quantized, dtype: torch.dtype) -> Quantized:
    """Return the same values in the flavour `dtype`: e4m3fnuz has half the codes and twice the scales."""
    if weight.codes.dtype == dtype:
        return weight
    factor = 2.0 if dtype == torch.float8_e4m3fnuz else 0.5
    return Quantized(narrow(weight.codes.double() / factor, dtype), weight.scales.float() * factor)


def shuffle_scales(scales: Tensor, *, interleaved_rows: int = 0) -> Tensor:
    """Return e8m0 scales, in their own type, padded with ones and reordered into tiles of [32, 8]."""
    data = bits(scales)
    if interleaved_rows:
        data = data.unflatten(0, (-1, 2, interleaved_rows // 32, 16)).transpose(1, 2).flatten(0, 3)
    data = pad(data, (0, -data.shape[1] % 8, 0, -data.shape[0] % 32), value=127)
    tiles = data.reshape(data.shape[0] // 32, 2, 16, data.shape[1] // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(data.shape).view(scales.dtype)
