"""Linear layers, and the weight shuffle that they can read."""

from typing import Literal

import torch
from torch import Tensor

from tenon.ops import _core
from tenon.ops._copies import Order, note
from tenon.ops._layout import check_layout, check_when_run, mark
from tenon.ops._outputs import e8m0_as_bytes, like, size, with_width
from tenon.ops.activation import Activation
from tenon.ops.packed import PackedWeight
from tenon.ops.quant import Quantized

WeightLayout = Literal["plain", "shuffled"]

check_when_run("linear", lambda at: check_layout("linear", "weight", at("weight"), at("layout")))
check_when_run(
    "scaled_linear", lambda at: check_layout("scaled_linear", "weight", at("weight"), at("layout"))
)
check_when_run("gated_linear", lambda at: check_layout("gated_linear", "weight", at("weight"), "plain"))
check_when_run(
    "quantizing_linear", lambda at: check_layout("quantizing_linear", "weight", at("weight"), at("layout"))
)
check_when_run("batched_linear", lambda at: check_layout("batched_linear", "weight", at("weight"), "plain"))


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    layout: WeightLayout = "plain",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return x [..., K] times weight [N, K] transposed, plus bias [N].

    x and weight are both bf16 or both fp16; the bias and the result may also be fp32. With
    `layout="shuffled"` the weight is the result of `shuffle_weight` with its defaults.
    """
    if out is None:
        out = x.new_empty(size=with_width(x, size(weight, 0)), dtype=out_dtype)
        x = _evenly_spaced(x)
    else:
        _check_out_dtype("linear", out, out_dtype)
    check_layout("linear", "weight", weight, layout)
    _core.linear(out=out, x=x, weight=weight, bias=bias, layout=layout)
    return out


def scaled_linear(
    x: Quantized,
    weight: Quantized,
    bias: Tensor | None = None,
    *,
    layout: WeightLayout = "plain",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `linear` of the dequantised x [M, K] and weight [N, K], both int8 or both the same fp8.

    The scales are fp32, with any strides. Each is one element or a column ([M, 1] and [N, 1]); or, for fp8,
    both are blocks of 128: [M, ceil(K / 128)] and [ceil(N / 128), ceil(K / 128)].
    The result is bf16 by default.
    """
    if out is None:
        shape = size(x.codes, 0), size(weight.codes, 0)
        out = x.codes.new_empty(size=shape, dtype=out_dtype or torch.bfloat16)
    else:
        _check_out_dtype("scaled_linear", out, out_dtype)
    check_layout("scaled_linear", "weight", weight.codes, layout)
    _core.scaled_linear(
        out=out, x=x.codes, weight=weight.codes, x_scale=x.scales, weight_scale=weight.scales, bias=bias,
        layout=layout,
    )  # fmt: skip
    return out


def gated_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = "silu",
    *,
    limit: float = 0.0,
    beta: float = 1.0,
    linear_beta: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Return `gated_activation` of `linear`, for a weight [2N, K], in one launch where that is quicker."""
    if out is None:
        out = x.new_empty(size=with_width(x, size(weight, 0) // 2))
        x = _evenly_spaced(x)
    check_layout("gated_linear", "weight", weight, "plain")
    _core.gated_linear(
        out=out, x=x, weight=weight, bias=bias, activation=activation, limit=limit, beta=beta,
        linear_beta=linear_beta,
    )  # fmt: skip
    return out


def quantizing_linear(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None = None,
    *,
    layout: WeightLayout = "plain",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `scaled_linear` of a block-fp8 weight and a 16-bit x [M, K], quantised in groups of 128.

    It is one launch where that is quicker. The result has x's type by default.
    """
    if out is None:
        out = x.new_empty(size=(size(x, 0), size(weight.codes, 0)), dtype=out_dtype)
    else:
        _check_out_dtype("quantizing_linear", out, out_dtype)
    check_layout("quantizing_linear", "weight", weight.codes, layout)
    _core.quantizing_linear(
        out=out, x=x, weight=weight.codes, weight_scale=weight.scales, bias=bias, layout=layout
    )
    return out


def packed_linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `linear` of a bf16 or fp16 x [..., K] and a weight from `pack_weight` or `quantize_weight`."""
    if out is None:
        out = x.new_empty(size=with_width(x, weight.n), dtype=out_dtype)
        x = _evenly_spaced(x)
    else:
        _check_out_dtype("packed_linear", out, out_dtype)
    _core.packed_linear(
        out=out, x=x, weight_codes=weight.codes, weight_scales=weight.scales, weight_zeros=weight.zeros,
        weight_row_scales=weight.row_scales, weight_format=weight.format, weight_group=weight.group,
        weight_n=weight.n, weight_k=weight.k, bias=bias,
    )  # fmt: skip
    return out


def batched_linear(
    x: Tensor,
    weight: Quantized | Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 0,
    out_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return (Q(x[b]) times weight[b] transposed + bias[b]) / out_scale, for a 16-bit x [B, M, K].

    The weight is fp8 [B, N, K] with one fp32 scale, or fp4 [B, N, K/2] with e8m0 scales [B, N, ceil(K / 32)].
    Q quantises each `group` elements of a row to that format: 128 by default and the "exact" rule for fp8, 32
    and the "even" rule for fp4. A plain tensor [B, N, K] of x's type is a weight too, and then Q does
    nothing. The inputs may have any strides.
    """
    codes, scales = (
        (weight, None) if isinstance(weight, Tensor) else (weight.codes, e8m0_as_bytes(weight.scales))
    )
    if out is None:
        out = x.new_empty(size=with_width(x, size(codes, 1)), dtype=out_dtype)
    else:
        _check_out_dtype("batched_linear", out, out_dtype)
    check_layout("batched_linear", "weight", codes, "plain")
    _core.batched_linear(
        out=out, x=x, weight=codes, weight_scale=scales, bias=bias, out_scale=out_scale, group=group,
    )  # fmt: skip
    return out


def _evenly_spaced(x: Tensor) -> Tensor:
    """Copy only if no single stride walks the rows."""
    return x.flatten(0, -2).view(x.shape) if x.dim() > 2 and not x.is_contiguous() else x


def _check_out_dtype(operator: str, out: Tensor, out_dtype: torch.dtype | None) -> None:
    if out_dtype not in (None, out.dtype):
        raise ValueError(f"{operator}: out has type {out.dtype}, expected out_dtype, which is {out_dtype}")


def shuffle_weight(
    weight: Tensor,
    *,
    block_rows: int = 16,
    chunk_bytes: int = 16,
    interleave_halves: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return weight [N, K] or [E, N, K], reordered into pieces of `block_rows` rows by `chunk_bytes`.

    `interleave_halves` first alternates blocks of rows from the two halves of N (gate and up). A product
    refuses to read the result, or a copy of it, in another order. Meant for load time: it synchronises.
    """
    out = like(weight, out)
    _core.shuffle_weight(
        out=out, weight=weight, block_rows=block_rows, chunk_bytes=chunk_bytes,
        interleave_halves=interleave_halves,
    )  # fmt: skip
    order = Order(block_rows, chunk_bytes, interleave_halves)
    mark(out, order)
    note(weight, out, order)
    return out
