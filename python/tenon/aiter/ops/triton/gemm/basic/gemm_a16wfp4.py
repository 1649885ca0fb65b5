"""The MXFP4 product that quantises its 16-bit input."""

import torch
from torch import Tensor

from tenon.aiter.ops.triton.gemm.batched.batched_gemm_a16wfp4 import batched_gemm_a16wfp4


def gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    atomic_add: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
) -> Tensor:
    """Return x [M, K], quantised to MXFP4, times w [N, K/2] transposed. `atomic_add` adds it to `y`."""
    operands = x[None], w[None], w_scales[None]
    if y is None:
        return batched_gemm_a16wfp4(*operands, dtype)[0]
    if atomic_add:
        return y.add_(batched_gemm_a16wfp4(*operands, torch.float32)[0])
    batched_gemm_a16wfp4(*operands, y=y[None])
    return y
