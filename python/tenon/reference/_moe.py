"""The expert layer. Only one expert's matrix is in float64 at a time."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenon.ops.activation import Activation
from tenon.ops.gemm import WeightLayout
from tenon.ops.moe import Experts, MoeScheme
from tenon.ops.packed import PackedWeight
from tenon.ops.quant import Quantized, Scheme
from tenon.reference._activation import gated_activation
from tenon.reference._gemm import plain_weight
from tenon.reference._numbers import bits, rounded
from tenon.reference._packed import unpack_weight
from tenon.reference._quant import E8M0, FP4, dequantize, quantize
from tenon.reference._routing import local_ids, pairs_by_expert


def _unshuffled(scales: Tensor) -> Tensor:
    tiles = bits(scales).flatten()[: len(scales) // 32 * 32 * scales.shape[1]]
    tiles = tiles.view(-1, scales.shape[1] // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(-1, scales.shape[1])


def _halves(rows: Tensor, run: int) -> Tensor:
    """Turn alternating runs of gate rows and of up rows into all of the one and then all of the other."""
    return bits(rows).reshape(-1, 2, run, rows.shape[1]).transpose(0, 1).reshape(rows.shape).view(rows.dtype)


def _matrices(
    w: Experts, scheme: MoeScheme, layout: WeightLayout, shuffled_scales: bool, run: int
) -> Callable[[int], Tensor]:
    """Return a function that gives an expert's matrix [N, K], dequantised and in the plain order."""
    (experts, n, width), scales = w.weight.shape, w.scales
    if scales is not None and shuffled_scales:
        scales = _unshuffled(scales)[: experts * n, : width // 16].reshape(experts, n, -1)

    def matrix(e: int) -> Tensor:
        codes = plain_weight(w.weight[e], layout)
        codes = _halves(codes, run) if run else codes
        if scales is None:
            return codes.double()
        if scheme != "mxfp4":
            return dequantize(Quantized(codes, scales[e]))
        powers = _halves(scales[e], run) if run else scales[e]
        return dequantize(Quantized(codes.view(FP4), powers.view(E8M0)))

    return matrix


def _operand(x: Tensor, scheme: MoeScheme, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    """Return the values that stand for x when it meets weights of this type."""
    if scale is not None and x.dtype.itemsize == 1:
        return dequantize(Quantized(x, scale))
    match scheme:
        case "tensor":  # Its rows show what one scale and int8 codes cannot.
            lost = ~x.isfinite() if scale is None else x.isnan()
            values = dequantize(quantize(x, Scheme(dtype, scheme, static_scale=scale)))
            return values.masked_fill(lost.any(-1, keepdim=True), math.nan)
        case "token":
            return dequantize(quantize(x, Scheme(dtype, scheme)))
        case "block":
            return dequantize(quantize(x, Scheme(dtype, 128)))
    return x.double()


class _Product(NamedTuple):
    """`matrix` gives an expert's, and `operand` the values that stand for all the rows that meet them."""

    matrix: Callable[[int], Tensor]
    bias: Tensor | None
    operand: Callable[[Tensor], Tensor]

    def __call__(self, rows: Tensor, e: int, factor: Tensor | float = 1.0) -> Tensor:
        return rows @ self.matrix(e).T * factor + (0.0 if self.bias is None else self.bias[e].double())


def _layer(
    x: Tensor,
    weights: Tensor,
    local: Tensor,
    first: _Product,
    second: _Product,
    activate: Callable[[Tensor], Tensor],
    *,
    gated: bool,
    weight_first: bool,
    dtype: torch.dtype,
) -> Tensor:
    """`local` has the local ids of the live tokens."""
    live, lists = len(local), pairs_by_expert(local)
    out = x.new_full(x.shape, math.nan, dtype=torch.float64)
    out[:live] = 0
    if not lists:
        return out

    a, rows = first.operand(x[:live]), []
    for e, t, j in lists:
        z = first(a[t], e, weights[t, j, None].double() if weight_first else 1.0)
        rows.append(rounded(activate(z if gated else torch.cat([z, torch.ones_like(z)], 1)), dtype))

    hidden = second.operand(torch.cat(rows))
    for (e, t, j), h in zip(lists, hidden.split([len(row) for row in rows]), strict=True):
        y = rounded(second(h, e), dtype)
        out.index_add_(0, t, y if weight_first else y * weights[t, j, None].double())
    return out


def moe(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    w1: Experts,
    w2: Experts,
    *,
    scheme: MoeScheme = "none",
    layout: WeightLayout = "plain",
    shuffled_scales: bool = False,
    interleaved: bool = False,
    paired_rows: bool = False,
    activation: Activation = "silu",
    limit: float = 0.0,
    beta: float = 1.0,
    linear_beta: float = 0.0,
    weight_first: bool = False,
    x_scale: Tensor | None = None,
    h_scale: Tensor | None = None,
    expert_mask: Tensor | None = None,
    live_tokens: Tensor | None = None,
    shared_w1: Experts | None = None,
    shared_w2: Experts | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return the weighted sum of each token's experts, and NaN for a token that is not live.

    h and y are rounded to the precision of `out_dtype`: by default x's type, or bf16 if x is quantised.
    """
    local = local_ids(ids, len(w1.weight), expert_mask, live_tokens)
    if shared_w1 is not None:
        local, weights = pad(local, (0, 1), value=len(w1.weight)), pad(weights, (0, 1), value=1.0)

    def matrices(routed: Experts, shared: Experts | None, run: int) -> Callable[[int], Tensor]:
        own, extra = (_matrices(w, scheme, layout, shuffled_scales, run) for w in (routed, shared or routed))
        return lambda e: own(e) if e < len(routed.weight) else extra(0)

    if x_scale is not None and scheme != "tensor":
        x_scale = x_scale[: len(local)]
    return _layer(
        x,
        weights,
        local,
        _Product(
            matrices(w1, shared_w1, 16 if interleaved else int(paired_rows)),
            w1.bias,
            lambda rows: _operand(rows, scheme, w1.weight.dtype, x_scale),
        ),
        _Product(
            matrices(w2, shared_w2, 0),
            w2.bias,
            lambda rows: _operand(rows, scheme, w2.weight.dtype, h_scale),
        ),
        functools.partial(
            gated_activation, activation=activation, limit=limit, beta=beta, linear_beta=linear_beta
        ),
        gated=w1.weight.shape[1] != w2.weight.shape[2] * (2 if scheme == "mxfp4" else 1),
        weight_first=weight_first,
        dtype=out_dtype or (x.dtype if x.dtype.itemsize > 1 else torch.bfloat16),
    )


def expert_matrix(w: PackedWeight, e: int) -> Tensor:
    """Return the matrix of one of the packed experts."""
    return unpack_weight(w.map(lambda tensor: tensor[e]))


def packed_moe(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    w1: PackedWeight,
    w2: PackedWeight,
    *,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: Activation = "silu",
    limit: float = 0.0,
    beta: float = 1.0,
    linear_beta: float = 0.0,
    weight_first: bool = False,
    expert_mask: Tensor | None = None,
    live_tokens: Tensor | None = None,
) -> Tensor:
    """Return `moe` of the unpacked experts."""
    return _layer(
        x,
        weights,
        local_ids(ids, len(w1.codes), expert_mask, live_tokens),
        _Product(functools.partial(expert_matrix, w1), w1_bias, Tensor.double),
        _Product(functools.partial(expert_matrix, w2), w2_bias, Tensor.double),
        functools.partial(
            gated_activation, activation=activation, limit=limit, beta=beta, linear_beta=linear_beta
        ),
        gated=w1.n != w2.k,
        weight_first=weight_first,
        dtype=x.dtype,
    )
