"""Gated activations. The gate is the first half of the input's last dimension."""

from torch import Tensor

from tenon import gated_activation


def silu_and_mul(out: Tensor, input: Tensor, limit: float = 0.0) -> None:
    """Write silu(gate) * up. A positive `limit` first caps the gate and clamps up to [-limit, limit]."""
    gated_activation(input, "silu", limit=max(limit, 0.0), out=out)


def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    """Write gelu(gate) * up."""
    gated_activation(input, "gelu", out=out)


def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    """Write gelu(gate) * up, with GELU's tanh approximation."""
    gated_activation(input, "gelu_tanh", out=out)


def situ_and_mul(x: Tensor, beta: float, linear_beta: float | None = None) -> Tensor:
    """Return SiTU of gate and up. A `linear_beta` of None leaves up as it is."""
    return gated_activation(x, "situ", beta=beta, linear_beta=0.0 if linear_beta is None else linear_beta)
