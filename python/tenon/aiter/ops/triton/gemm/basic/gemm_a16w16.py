"""The 16-bit product."""

import torch
from torch import Tensor

from tenon import linear
from tenon.aiter._arguments import only


def gemm_a16w16(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    activation: str | None = None,
    skip_reduce: bool = False,
    kernel_type: str = "bandwidth_bound",
    backend: str | None = None,
) -> Tensor:
    """Return x [M, K] times w [N, K] transposed, plus bias. A given `y` is filled, in its own type."""
    only("gemm_a16w16", "activation", activation, None)
    only("gemm_a16w16", "skip_reduce", bool(skip_reduce), False)
    return linear(x, w, bias, out_dtype=dtype if y is None else None, out=y)
