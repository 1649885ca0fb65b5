"""The product of two MXFP4 matrices."""

import torch
from torch import Tensor

from tenon._limits import MXFP4_GROUP
from tenon.aiter._arguments import only, placeholder
from tenon.aiter._scales import e8m0
from tenon.aiter.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4

gemm_afp4wfp4_preshuffle = placeholder("gemm_afp4wfp4_preshuffle", "dense product on shuffled MXFP4")


def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    skip_reduce: bool = False,
) -> Tensor:
    """Return x [M, K/2] times w [N, K/2] transposed, with e8m0 scales [M, K/32] and [N, K/32].

    bf16 holds x's values exactly, and the product's own quantiser then gives them back unchanged.
    """
    only("gemm_afp4wfp4", "skip_reduce", bool(skip_reduce), False)
    if x.dtype not in (torch.uint8, torch.float4_e2m1fn_x2) or x.dim() != 2:
        raise ValueError(f"gemm_afp4wfp4: x is {x.dtype} {list(x.shape)}, expected pairs of fp4 [M, K/2]")
    pairs, shape = x.view(torch.uint8), (len(x), -(-2 * x.shape[1] // MXFP4_GROUP))
    if x_scales.shape != shape:
        raise ValueError(f"gemm_afp4wfp4: x_scales has shape {list(x_scales.shape)}, expected {list(shape)}")
    codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)
    # At the foot of e4m3's exponent, e2m1's bits stand for 1/64 of their value.
    values = ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).bfloat16() * 64
    scales = e8m0(x_scales).bfloat16().repeat_interleave(MXFP4_GROUP, 1)
    return gemm_a16wfp4(values * scales[:, : values.shape[1]], w, w_scales, dtype=dtype, y=y)
