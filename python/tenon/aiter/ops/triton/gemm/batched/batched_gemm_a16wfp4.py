"""The batched MXFP4 product."""

import torch
from torch import Tensor

from tenon import Quantized, batched_linear
from tenon.aiter._arguments import only
from tenon.aiter._scales import e8m0
from tenon.aiter.ops.triton.gemm.batched._output import output


def batched_gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    transpose_bm: bool = False,
    prequant: bool = True,
    y_scale: Tensor | None = None,
) -> Tensor:
    """Return x [B, M, K], quantised to MXFP4, times w [B, N, K/2] transposed, divided by `y_scale`."""
    only("batched_gemm_a16wfp4", "prequant", prequant, True)
    codes = w.view(torch.float4_e2m1fn_x2) if w.dtype == torch.uint8 else w
    y, out = output(x, w, dtype, y, transpose_bm)
    batched_linear(x, Quantized(codes, e8m0(w_scales)), out_scale=y_scale, out=out)
    return y
