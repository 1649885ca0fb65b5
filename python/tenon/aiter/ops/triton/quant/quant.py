"""MXFP4 by the "even" scale rule."""

import torch
from torch import Tensor

from tenon import Scheme, quantize
from tenon.aiter._arguments import only


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even") -> tuple[Tensor, Tensor]:
    """Return the codes [M, K/2] and column-major scales [M, K/32] of x [M, K], both as uint8."""
    only("dynamic_mxfp4_quant", "scaling_mode", scaling_mode, "even")
    if x.dim() == 2 and x.stride(1) != 1:
        x = x.contiguous()
    codes, scales = quantize(x, Scheme(torch.float4_e2m1fn_x2, 32, "even", column_major=True))
    return codes.view(torch.uint8), scales.view(torch.uint8)
