"""Turns AITER's ways of holding codes and scales into a `Scheme` and a `Quantized`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tenon import Quantized, Scheme, shuffle_scales
from tenon.aiter._fp8 import typed
from tenon.ops._outputs import new_scales, size


def matrix(operator: str, name: str, x: Tensor) -> Tensor:
    """View [..., N] as [rows, N]. It never copies, so it also serves for outputs."""
    if x.dim() in (0, 2):
        return x
    if not x.is_contiguous():
        raise ValueError(f"{operator}: {name} has strides {list(x.stride())}, expected contiguous, or 2-D")
    return x.view(math.prod(x.shape[:-1]), x.shape[-1])


def e8m0(scales: Tensor) -> Tensor:
    """View uint8 as e8m0, and return any other tensor as it is."""
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


def column_major(operator: str, name: str, scales: Tensor) -> Tensor:
    """Give true strides to scales [M, G] in `transpose_scale` order, where (m, g) is at offset g * M + m."""
    if scales.dim() == 2 and scales.is_contiguous():
        return scales.view(scales.shape[1], scales.shape[0]).T
    if scales.dim() == 2 and scales.stride(0) != 1:
        raise ValueError(
            f"{operator}: {name} has strides {list(scales.stride())}, expected contiguous or column-major"
        )
    return scales


def fill(
    operator: str,
    run: Callable[[Scheme, Quantized], object],
    codes: Tensor,
    scales: Tensor,
    group: int = 0,
    shuffle: bool = False,
    gaps: bool = False,
) -> None:
    """Have `run` quantise into the caller's tensors, whose types set the scheme. Group 0 is a whole row.

    `shuffle` means `shuffle_scale`'s order for e8m0 in groups of 32, and otherwise `transpose_scale`'s.
    `gaps` says that `run` may skip rows.
    """
    codes, scales = typed(matrix(operator, "the output", codes)), e8m0(scales)
    scheme = Scheme(codes.dtype, group or "token", "round_up" if scales.element_size() == 1 else "exact")
    rows, width = size(codes, 0), unpacked_width(codes)
    groups = (width + group - 1) // group if group > 0 else 1
    if is_tiled(scales, group, shuffle):
        columns = (groups + 7) // 8 * 8
        if (
            scales.shape[1:] != (columns,)
            or len(scales) < rows
            or len(scales) % 32 != 0
            or not scales.is_contiguous()
        ):
            raise ValueError(
                f"{operator}: the shuffled scales have shape {list(scales.shape)}, "
                f"expected a contiguous [{rows} or more in a multiple of 32, {columns}]"
            )
        plain = new_scales(codes, (rows, groups), scales.dtype, gaps=gaps)
        run(scheme, Quantized(codes, plain))
        shuffle_scales(plain, out=scales)
        return
    if scales.dim() != 2 and scales.numel() == rows * groups and scales.is_contiguous():
        scales = scales.view(rows, groups)
    if shuffle and group:
        scales = column_major(operator, "the scale", scales)
    run(scheme, Quantized(codes, scales))


def is_tiled(scales: Tensor, group: int, shuffle: bool) -> bool:
    """Say whether a quantiser's flag asks for `shuffle_scale`'s order."""
    return shuffle and group == 32 and scales.element_size() == 1


def unpacked_width(codes: Tensor) -> int:
    return size(codes, -1) * (2 if codes.dtype == torch.float4_e2m1fn_x2 else 1)
