"""Quantisers to fp8 that first normalise or flatten."""

import torch
from torch import Tensor

from tenon import Scheme, gated_rms_norm, quantize
from tenon.aiter._arguments import none_of, only
from tenon.aiter._fp8 import device_fp8
from tenon.aiter.ops.triton.quant._norms import quantized_norms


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
    scheme = Scheme(dtype_quant or device_fp8(), group_size, column_major=transpose_scale)
    norms = (inp1, inp1_weight, inp1_epsilon), (inp2, inp2_weight, inp2_epsilon)
    (codes, scales), normed, second, total = quantized_norms(scheme, *norms, res1, output_unquantized_inp1)
    if transpose_scale and not is_x_scale_strided:
        scales = scales.T.view(scales.shape)
    return (codes, scales), normed, second, total


def fused_rms_fp8_per_tensor_static_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp1_scale: Tensor,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    dtype_quant: torch.dtype | None = None,
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    rmsnorm_convert_to_inp1_type: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """`fused_rms_fp8_group_quant` with one given scale, so the first item is the codes alone."""
    operator = "fused_rms_fp8_per_tensor_static_quant"
    only(operator, "rmsnorm_convert_to_inp1_type", rmsnorm_convert_to_inp1_type, False)
    scheme = Scheme(dtype_quant or device_fp8(), "tensor", static_scale=inp1_scale)
    norms = (inp1, inp1_weight, inp1_epsilon), (inp2, inp2_weight, inp2_epsilon)
    result, normed, second, total = quantized_norms(scheme, *norms, res1, output_unquantized_inp1)
    return result.codes, normed, second, total


def fused_flatten_fp8_group_quant(
    x: Tensor, group_size: int, dtype_quant: torch.dtype | None = None, transpose_scale: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantise x [M, A, B] as [M, A * B]. With `transpose_scale`, the scales are a column-major view."""
    scheme = Scheme(dtype_quant or device_fp8(), group_size, column_major=transpose_scale)
    return quantize(x.flatten(1), scheme)


def fused_rms_gated_fp8_group_quant(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor,
    eps: float,
    *,
    norm_before_gate: bool = True,
    use_ue8m0: bool = False,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    fp8_min: float | None = None,
    fp8_max: float | None = None,
    fp8_min_scaling_factor: float | None = None,
    group_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantise RMSNorm(x) * f(z), [M, N]. The scales are [M, N / group_size], or with no groups [M]."""
    operator = "fused_rms_gated_fp8_group_quant"
    only(operator, "norm_before_gate", norm_before_gate, True)
    only(operator, "use_ue8m0", use_ue8m0, False)
    none_of(operator, bias=bias, fp8_min=fp8_min, fp8_max=fp8_max)
    none_of(operator, fp8_min_scaling_factor=fp8_min_scaling_factor)
    if activation not in ("silu", "swish", "sigmoid"):
        raise ValueError(f"{operator}: activation is {activation!r}, expected 'silu', 'swish' or 'sigmoid'")
    normed = gated_rms_norm(x, z, weight, eps, function="sigmoid" if activation == "sigmoid" else "silu")
    scheme = Scheme(out_dtype or device_fp8(), "token" if group_size is None else group_size)
    codes, scales = quantize(normed, scheme)
    return codes, scales.squeeze(1) if group_size is None else scales
