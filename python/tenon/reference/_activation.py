"""Gated activations."""

import math

from torch import Tensor

from tenon.ops.activation import Activation


def gated_activation(
    x: Tensor,
    activation: Activation = "silu",
    *,
    limit: float = 0.0,
    beta: float = 1.0,
    linear_beta: float = 0.0,
) -> Tensor:
    """Return f(g, u), where g and u are the halves of x's last dimension."""
    g, u = x.double().tensor_split(2, -1)
    if limit > 0:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    match activation:
        case "silu":
            return g * g.sigmoid() * u
        case "gelu":
            return g / 2 * (1 + (g / math.sqrt(2)).erf()) * u
        case "gelu_tanh":
            return g / 2 * (1 + (math.sqrt(2 / math.pi) * (g + 0.044715 * g.pow(3))).tanh()) * u
        case "swiglu":
            return g * (1.702 * g).sigmoid() * (u + 1)
        case "situ":
            up = linear_beta * (u / linear_beta).tanh() if linear_beta else u
            return beta * (g / beta).tanh() * g.sigmoid() * up
    raise ValueError(f"gated_activation: unknown activation {activation!r}")
