"""MLA's two RMSNorms in one launch. Only q takes a residual and is quantised; k is optional."""

from torch import Tensor

from tenon import Quantized, Scheme, SecondNorm, rms_norm_quantize
from tenon.aiter._arguments import only
from tenon.aiter._scales import fill, is_tiled
from tenon.aiter.ops.enum import QuantType


def fused_qk_rmsnorm(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
    quant_type: QuantType = QuantType.No,
    group_size: int | None = None,
    transpose_scale: bool = False,
) -> None:
    """Write both norms. With `QuantType.No`, q's goes to `q_out_quantized` in q's own type."""
    operator = "fused_qk_rmsnorm"
    if q is None:
        raise ValueError(f"{operator}: q is None, expected a matrix")
    second = None
    if k is not None and k_out is not None:
        second = SecondNorm(k, k_weight, k_out, q_epsilon if k_epsilon is None else k_epsilon)
    elif k is not None or k_out is not None:
        raise ValueError(f"{operator}: only one of k and k_out is given, expected both or neither")
    if quant_type == QuantType.No and q_out_quantized is not None:
        only(operator, "q_out_unquantized (with q_out_quantized, unquantised)", q_out_unquantized, None)
        q_out_unquantized = q_out_quantized

    def run(scheme: Scheme | None, target: Quantized | None) -> None:
        rms_norm_quantize(
            q,
            q_weight,
            scheme,
            q_epsilon,
            residual=q_residual,
            weight_offset=1.0 if gemma_norm else 0.0,
            second=second,
            residual_out=q_res_out,
            normed=q_out_unquantized,
            out=target,
        )

    if quant_type == QuantType.No:
        run(None, None)
        return
    group = _group(operator, quant_type, group_size)
    if q_out_quantized is None or q_out_scale is None:
        raise ValueError(f"{operator}: q_out_quantized or q_out_scale is None, expected both to quantise")
    if is_tiled(q_out_scale, group, transpose_scale):
        only(operator, "transpose_scale (with e8m0 scales in groups of 32)", transpose_scale, False)
    fill(operator, run, q_out_quantized, q_out_scale, group, transpose_scale)


def _group(operator: str, quant_type: QuantType, group_size: int | None) -> int:
    if not QuantType.per_Token <= quant_type <= QuantType.per_1024x128:
        raise NotImplementedError(f"{operator}: quant_type is {quant_type!r}, expected No, rows or groups")
    if quant_type == QuantType.per_Token:
        return 0
    if group_size is None:
        return 32 if quant_type == QuantType.per_1x32 else 128
    if group_size < 1:
        raise ValueError(f"{operator}: group_size is {group_size}, expected a power of two from 8 to 256")
    return group_size


def fused_qk_rmsnorm_group_quant(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    group_size: int = 128,
    transpose_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """Write both norms, with q's quantised in groups. With no `q_out_scale`, nothing is quantised."""
    fused_qk_rmsnorm(
        None if q_out_scale is None else q_out_quantized,
        q_out_scale,
        q,
        q_weight,
        q_epsilon,
        q_out_unquantized,
        k_out,
        q_res_out,
        k,
        k_weight,
        k_epsilon,
        q_residual,
        gemma_norm=gemma_norm,
        quant_type=QuantType.No if q_out_scale is None else QuantType.per_1x128,
        group_size=group_size,
        transpose_scale=transpose_scale,
    )


def fused_qk_rmsnorm_per_token_quant(
    q_out_quantized: Tensor,
    q_out_scale: Tensor,
    q: Tensor,
    q_weight: Tensor,
    q_epsilon: float,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
) -> None:
    """Write both norms, with q's quantised by scales [M, 1]."""
    fused_qk_rmsnorm(
        q_out_quantized,
        q_out_scale,
        q,
        q_weight,
        q_epsilon,
        q_out_unquantized,
        k_out,
        q_res_out,
        k,
        k_weight,
        k_epsilon,
        q_residual,
        gemma_norm=gemma_norm,
        quant_type=QuantType.per_Token,
    )
