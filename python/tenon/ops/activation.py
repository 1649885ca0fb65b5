"""Gated activations."""

from typing import Literal

from torch import Tensor

from tenon.ops import _core
from tenon.ops._outputs import size, with_width

Activation = Literal["silu", "gelu", "gelu_tanh", "swiglu", "situ"]


def gated_activation(
    x: Tensor,
    activation: Activation = "silu",
    *,
    limit: float = 0.0,
    beta: float = 1.0,
    linear_beta: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Return f(g, u) of shape [..., N], where g and u are the halves of x [..., 2N].

    A positive `limit` first sets g = min(g, limit) and u = clamp(u, -limit, limit). SiTU is
    beta * tanh(g / beta) * sigmoid(g) * linear_beta * tanh(u / linear_beta); a `linear_beta` of 0
    leaves u as it is.
    """
    if out is None:
        out = x.new_empty(size=with_width(x, size(x, -1) // 2))
    _core.gated_activation(
        out=out, x=x, activation=activation, limit=limit, beta=beta, linear_beta=linear_beta
    )
    return out
