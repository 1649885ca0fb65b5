"""RMSNorm and LayerNorm over the last dimension. Tensors share one type: bf16, fp16 or fp32."""

from torch import Tensor

from tenon._library import call, ops
from tenon.ops._outputs import like


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_steps: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return x * rsqrt(mean(x^2) + eps) * (weight + weight_offset).

    `round_steps` rounds the normalised value to x's type before the weight, as transformers does.
    """
    out = like(x, out)
    call(ops.rms_norm.default, out, None, x, None, weight, eps, weight_offset, round_steps)
    return out


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_steps: bool = False,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (rms_norm(s), s) for s = x + residual. The norm sees s unrounded, unless `round_steps`."""
    out, residual_out = like(x, out), like(x, residual_out)
    call(ops.rms_norm.default, out, residual_out, x, residual, weight, eps, weight_offset, round_steps)
    return out, residual_out


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    *,
    x_bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return (s - mean(s)) * rsqrt(var(s) + eps) * weight + bias for s = x + x_bias."""
    out = like(x, out)
    call(ops.layer_norm.default, out, None, x, None, weight, bias, x_bias, eps)
    return out


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    *,
    x_bias: Tensor | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (layer_norm(s), s) for s = x + x_bias + residual. The norm sees s unrounded."""
    out, residual_out = like(x, out), like(x, residual_out)
    call(ops.layer_norm.default, out, residual_out, x, residual, weight, bias, x_bias, eps)
    return out, residual_out
