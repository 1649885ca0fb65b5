"""Two RMSNorms in one launch, the first quantised in groups."""

import torch
from torch import Tensor

from tenon import Scheme, SecondNorm, rms_norm_quantize
from tenon.aiter._fp8 import device_fp8
from tenon.ops._outputs import like


def fused_rms_fp8_group_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    group_size: int = 128,
    dtype_quant: torch.dtype | None = None,
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    transpose_scale: bool = False,
    is_x_scale_strided: bool = False,
) -> tuple[tuple[Tensor, Tensor], Tensor | None, Tensor | None, Tensor | None]:
    """Return ((codes, scales), inp1's norm, inp2's norm, inp1 + res1), with None for what is not asked for.

    `dtype_quant` defaults to the device's fp8. `transpose_scale` stores the scales column by column, but
    their strides show that only with `is_x_scale_strided`.
    """
    normed = like(inp1, None) if output_unquantized_inp1 else None
    total = None if res1 is None else like(inp1, None)
    second = None
    if inp2 is not None:
        eps = inp1_epsilon if inp2_epsilon is None else inp2_epsilon
        second = SecondNorm(inp2, inp2_weight, like(inp2, None), eps)
    scheme = Scheme(dtype_quant or device_fp8(), group_size, column_major=transpose_scale)
    result = rms_norm_quantize(
        inp1,
        inp1_weight,
        scheme,
        inp1_epsilon,
        residual=res1,
        second=second,
        residual_out=total,
        normed=normed,
    )
    assert result is not None
    codes, scales = result
    if transpose_scale and not is_x_scale_strided:
        scales = scales.T.view(scales.shape)
    return (codes, scales), normed, None if second is None else second.out, total
