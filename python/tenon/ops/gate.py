"""Rows that are weighted by a gate: elementwise, or by a softmax over depth."""

from typing import Literal

from torch import Tensor

from tenon.ops import _core
from tenon.ops._outputs import like

GateFunction = Literal["silu", "sigmoid"]


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    function: GateFunction = "silu",
    out: Tensor | None = None,
) -> Tensor:
    """Return x * rsqrt(mean(x^2) + eps) * weight * function(gate). The weight may have any float type."""
    out = like(x, out)
    _core.gated_rms_norm(out=out, x=x, gate=gate, weight=weight, eps=eps, function=function)
    return out


def output_gate(
    x: Tensor, gate: Tensor, *, function: GateFunction = "sigmoid", out: Tensor | None = None
) -> Tensor:
    """Return x * function(gate)."""
    out = like(x, out)
    _core.output_gate(out=out, x=x, gate=gate, function=function)
    return out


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
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    bank_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (a mix of each token's candidates, s) for s = residual + x, which `bank_out` gets too.

    The candidates are the token's rows of `bank` [T, n, N], and s. Their shares are the softmax of
    rms_norm(candidate, key_weight, eps) . query. With `weight`, the mix then passes through an RMSNorm, whose
    `out_eps` is `eps` by default. Without x, s is `residual` itself.
    """
    out = like(residual, out)
    if x is not None:
        residual_out = like(residual, residual_out)
    _core.attention_residual(
        out=out, residual_out=residual_out, bank_out=bank_out, residual=residual, x=x, bank=bank,
        key_weight=key_weight, query=query, weight=weight, eps=eps,
        out_eps=eps if out_eps is None else out_eps,
    )  # fmt: skip
    return out, residual if residual_out is None else residual_out
