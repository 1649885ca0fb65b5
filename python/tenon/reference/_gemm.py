"""Linear layers and the weight shuffle."""

import torch
from torch import Tensor

from tenon.ops.activation import Activation
from tenon.ops.gemm import WeightLayout
from tenon.ops.packed import PackedWeight
from tenon.ops.quant import Quantized, Scheme
from tenon.reference._activation import gated_activation
from tenon.reference._numbers import bits, narrow, wide
from tenon.reference._packed import unpack_weight
from tenon.reference._quant import FP4, dequantize, quantize


def plain_weight(weight: Tensor, layout: WeightLayout) -> Tensor:
    """Return a weight [N, K], in its own type, with any shuffle undone."""
    if layout == "plain":
        return weight
    (n, k), chunk = weight.shape, 16 // weight.itemsize
    pieces = bits(weight).reshape(n // 16, k // chunk, 16, chunk)
    return pieces.transpose(1, 2).reshape(n, k).view(weight.dtype)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, layout: WeightLayout = "plain"
) -> Tensor:
    """Return x times the transposed weight, plus bias."""
    return x.double() @ plain_weight(weight, layout).double().T + wide(bias, 0.0)


def scaled_linear(
    x: Quantized, weight: Quantized, bias: Tensor | None = None, *, layout: WeightLayout = "plain"
) -> Tensor:
    """Return `linear` of the dequantised operands."""
    codes = plain_weight(weight.codes, layout)[:, : x.codes.shape[1]]
    return linear(dequantize(x), dequantize(Quantized(codes, weight.scales)), bias)


def gated_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = "silu",
    *,
    limit: float = 0.0,
    beta: float = 1.0,
    linear_beta: float = 0.0,
) -> Tensor:
    """Return the activation of `linear`'s result, which is first rounded to x's type."""
    halves = narrow(linear(x, weight, bias), x.dtype)
    return gated_activation(halves, activation, limit=limit, beta=beta, linear_beta=linear_beta)


def quantizing_linear(
    x: Tensor, weight: Quantized, bias: Tensor | None = None, *, layout: WeightLayout = "plain"
) -> Tensor:
    """Return `scaled_linear` of x, quantised in groups of 128."""
    return scaled_linear(quantize(x, Scheme(weight.codes.dtype, 128)), weight, bias, layout=layout)


def packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Return `linear` of the unpacked weight."""
    return linear(x, unpack_weight(weight), bias)


def batched_linear(
    x: Tensor,
    weight: Quantized | Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 0,
    out_scale: Tensor | None = None,
) -> Tensor:
    """Return (Q(x[b]) times weight[b] transposed + bias[b]) / out_scale."""
    a, w = batched_operands(x, weight, group)
    product = a @ w.mT
    return (product + (0.0 if bias is None else bias.double()[:, None])) / wide(out_scale, 1.0)


def batched_operands(x: Tensor, weight: Quantized | Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Return the values that `batched_linear` multiplies."""
    if isinstance(weight, Tensor):
        return x.double(), weight.double()
    return as_quantized(x, weight.codes.dtype, group), dequantize(weight)


def as_quantized(x: Tensor, dtype: torch.dtype, group: int) -> Tensor:
    """Return the values that `batched_linear` puts in place of x, for a weight of this type."""
    scheme = Scheme(dtype, "token", "even" if dtype == FP4 else "exact")
    parts = x.split(group or (32 if dtype == FP4 else 128), -1)
    return torch.cat([dequantize(quantize(part, scheme)) for part in parts], -1)


def shuffle_weight(
    weight: Tensor, *, block_rows: int = 16, chunk_bytes: int = 16, interleave_halves: bool = False
) -> Tensor:
    """Return the weight, in its own type, reordered into pieces of `block_rows` rows by `chunk_bytes`."""
    pieces: Tensor = bits(weight).unflatten(-2, (-1, block_rows))  # [..., blocks, block_rows, K]
    if interleave_halves:
        pieces = pieces.unflatten(-3, (2, -1)).transpose(-4, -3)
    pieces = pieces.unflatten(-1, (-1, chunk_bytes // weight.itemsize)).transpose(-3, -2)
    return pieces.reshape(weight.shape).view(weight.dtype)
