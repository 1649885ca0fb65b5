"""The block-scaled fp8 product, with the Triton form's arguments."""

import torch
from torch import Tensor

from tenon.aiter._arguments import only
from tenon.aiter._products import by_blocks


def gemm_a8w8_blockscale(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    skip_reduce: bool = False,
    kernel_type: str = "bandwidth_bound",
    backend: str | None = None,
) -> Tensor:
    """Return x [M, K] times w [N, K] transposed. A given `y` is filled, in its own type."""
    operator = "gemm_a8w8_blockscale"
    only(operator, "skip_reduce", bool(skip_reduce), False)
    return by_blocks(operator, x, w, x_scale, w_scale, dtype if y is None else None, y, shuffled=False)
