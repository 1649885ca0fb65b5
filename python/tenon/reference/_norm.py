"""RMSNorm and LayerNorm."""

from torch import Tensor

from tenon.reference._numbers import wide


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_steps: bool = False,
) -> Tensor:
    """Return x * rsqrt(mean(x^2) + eps) * (weight + weight_offset)."""
    s = x.double()
    normalised = s * (s.square().mean(-1, keepdim=True) + eps).rsqrt()
    if round_steps:
        normalised = normalised.to(x.dtype).double()
    return normalised * (wide(weight, 1.0) + weight_offset)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_steps: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return (rms_norm(s), s) for s = x + residual."""
    s = x.double() + residual.double()
    seen = s.to(x.dtype) if round_steps else s
    return rms_norm(seen, weight, eps, weight_offset=weight_offset, round_steps=round_steps), s


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5, *, x_bias: Tensor | None = None
) -> Tensor:
    """Return (s - mean(s)) * rsqrt(var(s) + eps) * weight + bias for s = x + x_bias."""
    s = x.double() + wide(x_bias, 0.0)
    return rms_norm(s - s.mean(-1, keepdim=True), weight, eps) + wide(bias, 0.0)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    *,
    x_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (layer_norm(s), s) for s = x + x_bias + residual."""
    s = x.double() + wide(x_bias, 0.0) + residual.double()
    return layer_norm(s, weight, bias, eps), s
