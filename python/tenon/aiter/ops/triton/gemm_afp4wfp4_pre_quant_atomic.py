"""The older name of `gemm_a16wfp4` with `atomic_add`."""

import torch
from torch import Tensor

from tenon.aiter.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4


def gemm_afp4wfp4_pre_quant(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
) -> Tensor:
    """Return the product, added to `y` if that is given."""
    return gemm_a16wfp4(x, w, w_scales, True, dtype, y)
