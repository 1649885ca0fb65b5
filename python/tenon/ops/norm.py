"""RMSNorm and LayerNorm over the last dimension. Tensors share one type: bf16, fp16 or fp32."""

from torch import Tensor

from tenon.ops import _core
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
    _core.rms_norm(out=out, x=x, weight=weight, eps=eps, weight_offset=weight_offset, round_steps=round_steps)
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
    _core.rms_norm(
        out=out, residual_out=residual_out, x=x, residual=residual, weight=weight, eps=eps,
        weight_offset=weight_offset, round_steps=round_steps,
    )  # fmt: skip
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
    _core.layer_norm(out=out, x=x, weight=weight, bias=bias, x_bias=x_bias, eps=eps)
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
    _core.layer_norm(
        out=out, residual_out=residual_out, x=x, residual=residual, weight=weight, bias=bias, x_bias=x_bias,
        eps=eps,
    )  # fmt: skip
    return out, residual_out
