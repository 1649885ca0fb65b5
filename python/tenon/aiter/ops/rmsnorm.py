"""RMSNorm. A non-zero `use_model_sensitive_rmsnorm` rounds after each step, as transformers does."""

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

    def run(scheme: tenon.Scheme, target: tenon.Quantized) -> None:
        round_steps = bool(use_model_sensitive_rmsnorm)
        tenon.rms_norm_quantize(input, weight, scheme, epsilon, round_steps=round_steps, out=target)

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

    def run(scheme: tenon.Scheme, target: tenon.Quantized) -> None:
        tenon.rms_norm_quantize(
            input,
            weight,
            scheme,
            epsilon,
            residual=residual_in,
            round_steps=bool(use_model_sensitive_rmsnorm),
            residual_out=residual_out,
            out=target,
        )

    fill("rmsnorm2d_fwd_with_add_dynamicquant", run, out, yscale, group_size, shuffle_scale)
