"""RMSNorm. A non-zero `use_model_sensitive_rmsnorm` rounds after each step, as transformers does."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import tenon
from tenon.aiter._scales import fill


def rms_norm(input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0) -> Tensor:
    """Return the RMSNorm of input [..., N]."""
    return tenon.rms_norm(input, weight, epsilon, round_steps=bool(use_model_sensitive_rmsnorm))


rmsnorm2d_fwd = rms_norm


def rmsnorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    """Write input + residual_in to `residual_out`, and its RMSNorm to `out`. Gemma weighs by 1 + weight."""
    tenon.add_rms_norm(
        input,
        residual_in,
        weight,
        epsilon,
        weight_offset=1.0 if gemma_norm else 0.0,
        round_steps=bool(use_model_sensitive_rmsnorm),
        out=out,
        residual_out=residual_out,
    )


def rmsnorm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float, gemma_norm: bool = False) -> None:
    """Write the RMSNorm of input [..., N] to `out`."""
    tenon.rms_norm(input, weight, epsilon, weight_offset=1.0 if gemma_norm else 0.0, out=out)


add_rmsnorm, rms_norm_cu = rmsnorm2d_fwd_with_add, rmsnorm


def fused_add_rms_norm_cu(input: Tensor, residual_in: Tensor, weight: Tensor, epsilon: float) -> None:
    """Replace `residual_in` with its sum with `input`, and `input` with that sum's RMSNorm."""
    tenon.add_rms_norm(input, residual_in, weight, epsilon, out=input, residual_out=residual_in)


def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor,
    input: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    """Write the RMSNorm's codes, and a scale for each row or group. A one-byte `yscale` holds e8m0."""
    run = _quantizer(input, weight, epsilon, round_steps=bool(use_model_sensitive_rmsnorm))
    fill("rmsnorm2d_fwd_with_dynamicquant", run, out, yscale, group_size, shuffle_scale)


def rmsnorm2d_fwd_with_add_dynamicquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    """Write input + residual_in to `residual_out`, and the codes and scales of its RMSNorm."""
    round_steps = bool(use_model_sensitive_rmsnorm)
    run = _quantizer(
        input, weight, epsilon, residual=residual_in, residual_out=residual_out, round_steps=round_steps
    )
    fill("rmsnorm2d_fwd_with_add_dynamicquant", run, out, yscale, group_size, shuffle_scale)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """`rmsnorm2d_fwd_with_dynamicquant`, with Gemma's weights as an option."""
    run = _quantizer(input, weight, epsilon, weight_offset=float(gemma_norm))
    fill("rmsnorm_quant", run, out, scale, group_size, shuffle_scale)


def add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """`rmsnorm2d_fwd_with_add_dynamicquant`, with Gemma's weights as an option."""
    offset = float(gemma_norm)
    run = _quantizer(
        input, weight, epsilon, residual=residual_in, residual_out=residual_out, weight_offset=offset
    )
    fill("add_rmsnorm_quant", run, out, scale, group_size, shuffle_scale)


def _quantizer(
    x: Tensor, weight: Tensor, eps: float, **options: Any
) -> Callable[[tenon.Scheme, tenon.Quantized], object]:
    return lambda scheme, target: tenon.rms_norm_quantize(x, weight, scheme, eps, out=target, **options)
