"""Products of int8 or fp8 operands: XQ [M, K] times WQ [N, K] transposed."""

import torch
from torch import Tensor

from tenon.aiter._arguments import only
from tenon.aiter._products import by_blocks, by_rows
from tenon.aiter._scales import column_major


def gemm_a8w8(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
) -> Tensor:
    """Return the product plus bias. Each operand has one scale, or one for each row."""
    return by_rows("gemm_a8w8", XQ, WQ, x_scale, w_scale, bias, dtype, shuffled=False)


gemm_a8w8_CK = gemm_a8w8


def gemm_a8w8_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    check: bool = False,
) -> Tensor:
    """Return `gemm_a8w8` on a weight from `shuffle_weight`, whose K may be padded beyond XQ's."""
    return by_rows("gemm_a8w8_bpreshuffle", XQ, WQ, x_scale, w_scale, bias, dtype, shuffled=True)


def gemm_a8w8_blockscale(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    isBpreshuffled: bool = False,
) -> Tensor:
    """Return the fp8 product, with scales for blocks of 1 by 128 of XQ and 128 by 128 of WQ."""
    only("gemm_a8w8_blockscale", "isBpreshuffled", isBpreshuffled, False)
    return by_blocks("gemm_a8w8_blockscale", XQ, WQ, x_scale, w_scale, dtype, None, shuffled=False)


def gemm_a8w8_blockscale_CK(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Return `gemm_a8w8_blockscale`, which had this name until July 2025."""
    return by_blocks("gemm_a8w8_blockscale_CK", XQ, WQ, x_scale, w_scale, dtype, None, shuffled=False)


def gemm_a8w8_blockscale_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """Return `gemm_a8w8_blockscale` on a shuffled weight, and an `x_scale` in `transpose_scale` order."""
    operator = "gemm_a8w8_blockscale_bpreshuffle"
    x_scale = column_major(operator, "x_scale", x_scale)
    return by_blocks(operator, XQ, WQ, x_scale, w_scale, dtype, out, shuffled=True)
