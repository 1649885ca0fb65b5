"""The gate on the output of Kimi-K3's MLA."""

from torch import Tensor

from tenon import output_gate


def fused_sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    """Return x * sigmoid(gate)."""
    return output_gate(x, gate)
