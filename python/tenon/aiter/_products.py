"""The scaled products, with checks on what AITER trusts: the weight's order and the kind of scales."""

import warnings

import torch
from torch import Tensor

from tenon import Quantized, scaled_linear
from tenon.aiter._fp8 import typed
from tenon.ops._copies import can_read
from tenon.ops._layout import check_layout
from tenon.ops._outputs import size
from tenon.ops.gemm import WeightLayout


def layout(operator: str, name: str, weight: Tensor, shuffled: bool, gate_up: bool = False) -> WeightLayout:
    """Return the layout that the operator reads, unless the weight is marked with another."""
    if shuffled and getattr(weight, "is_shuffled", None) is False:
        raise ValueError(f"{operator}: {name}.is_shuffled is False, expected a weight from shuffle_weight")
    reads: WeightLayout = "shuffled" if shuffled else "plain"
    if not check_layout(operator, name, weight, reads, gate_up) and shuffled and can_read(weight):
        warnings.warn(
            f"{operator}: {name} is read as shuffled, but is not known to come from shuffle_weight. "
            "Shuffle it, or set its is_shuffled if it already is.",
            stacklevel=1,
        )
    return reads


def row_scaled(operator: str, name: str, codes: Tensor, scales: Tensor) -> Quantized:
    """Pair a matrix with one scale, or with one for each row: [rows, 1], [1, rows] or [rows]."""
    rows = size(codes, 0)
    if scales.numel() != 1 and scales.shape not in ((rows, 1), (1, rows), (rows,)):
        raise ValueError(
            f"{operator}: {name} has shape {list(scales.shape)}, expected one element or [{rows}, 1]"
        )
    return Quantized(typed(codes), scales.reshape(scales.numel(), 1))


def _block_scaled(operator: str, name: str, codes: Tensor, scales: Tensor, rows: int, k: int) -> Quantized:
    """Pair a matrix with a scale for each block of `rows` by 128."""
    expected = (size(codes, 0) + rows - 1) // rows, (k + 127) // 128
    if scales.shape != expected:
        raise ValueError(f"{operator}: {name} has shape {list(scales.shape)}, expected {list(expected)}")
    return Quantized(typed(codes), scales)


def by_rows(
    operator: str,
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    shuffled: bool,
) -> Tensor:
    return scaled_linear(
        row_scaled(operator, "x_scale", x, x_scale),
        row_scaled(operator, "w_scale", weight, w_scale),
        bias.squeeze(0) if bias is not None and bias.dim() == 2 else bias,
        layout=layout(operator, "WQ", weight, shuffled),
        out_dtype=dtype,
    )


def by_blocks(
    operator: str,
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype | None,
    out: Tensor | None,
    shuffled: bool,
) -> Tensor:
    return scaled_linear(
        _block_scaled(operator, "x_scale", x, x_scale, 1, size(x, -1)),
        _block_scaled(operator, "w_scale", weight, w_scale, 128, size(x, -1)),
        layout=layout(operator, "WQ", weight, shuffled),
        out_dtype=dtype,
        out=out,
    )
