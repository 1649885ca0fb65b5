"""MLA's keys and values from an MXFP4 projection."""

import torch
from torch import Tensor

from tenon.aiter.ops.triton.gemm.basic.gemm_afp4wfp4 import gemm_afp4wfp4
from tenon.ops._outputs import size


def fused_gemm_afp4wfp4_split_cat(
    x: Tensor,
    w: Tensor,
    y: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    S1: int,
    S2: int,
    dtype: torch.dtype = torch.bfloat16,
    config: object = None,
) -> tuple[Tensor, Tensor]:
    """Split each head of the product into S1 and S2 columns, and return the first joined to y [M, H, R]."""
    if size(w, 0) != size(y, 1) * (S1 + S2) or size(x, 0) != size(y, 0):
        raise ValueError(
            f"fused_gemm_afp4wfp4_split_cat: y has shape {list(y.shape)}, "
            f"expected [{size(x, 0)}, H, R] for H heads of {S1} + {S2} in the {size(w, 0)} rows of w"
        )
    heads = gemm_afp4wfp4(x, w, x_scale, w_scale, dtype).view(*y.shape[:2], S1 + S2)
    return torch.cat([heads[..., :S1], y.to(dtype)], -1), heads[..., S1:].contiguous()
