"""Gated rows, and attention residuals."""

import torch
from torch import Tensor

from tenon.ops.gate import GateFunction
from tenon.reference._norm import rms_norm
from tenon.reference._numbers import wide


def output_gate(x: Tensor, gate: Tensor, *, function: GateFunction = "sigmoid") -> Tensor:
    """Return x * function(gate)."""
    z = gate.double()
    return x.double() * z.sigmoid() * (z if function == "silu" else 1)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, *, function: GateFunction = "silu"
) -> Tensor:
    """Return x * rsqrt(mean(x^2) + eps) * weight * function(gate)."""
    return output_gate(rms_norm(x, weight, eps), gate, function=function)


def attention_residual(
    residual: Tensor,
    bank: Tensor,
    key_weight: Tensor,
    query: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    x: Tensor | None = None,
    out_eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (the mix of the bank's rows and s, s) for s = residual + x. The mix has s rounded."""
    s = residual.double() + wide(x, 0.0)
    candidates = torch.cat([bank, s.float().to(bank.dtype)[:, None]], 1).double()
    shares = (rms_norm(candidates, key_weight, eps) @ query.double()).softmax(-1)
    y = (shares[..., None] * candidates).sum(1)
    return y if weight is None else rms_norm(y, weight, eps if out_eps is None else out_eps), s
