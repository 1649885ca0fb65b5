"""The batched fp8 product."""

import torch
from torch import Tensor

from tenon import Quantized, batched_linear
from tenon.aiter._fp8 import typed
from tenon.aiter.ops.triton.gemm.batched._output import output


def batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant(
    X: Tensor,
    WQ: Tensor,
    w_scale: Tensor,
    group_size: int = 128,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
    YQ: Tensor | None = None,
    transpose_bm: bool = False,
    transpose_bm_in: bool = False,
    config: object = None,
) -> Tensor:
    """Return X [B, M, K], quantised in groups, times WQ [B, N, K] transposed, plus bias [B, 1, N].

    `w_scale` is one element. `transpose_bm_in` takes X as [M, B, K].
    """
    x = X.transpose(0, 1) if transpose_bm_in and X.dim() == 3 else X
    if bias is not None and bias.dim() == 3:
        bias = bias.squeeze(1)
    result, out = output(x, WQ, dtype, YQ, transpose_bm)
    batched_linear(x, Quantized(typed(WQ), w_scale), bias, group=group_size, out=out)
    return result
