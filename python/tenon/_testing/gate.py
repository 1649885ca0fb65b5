"""Builds calls of the gated rows and of attention residuals."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import tenon
from tenon import reference
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Near, rms, sum_roundoff
from tenon._testing.memory import BF16, normal, poisoned


def gate_roundoff(gate: torch.Tensor) -> torch.Tensor:
    """The relative error of a sigmoid, whose exponent is rounded."""
    return 4 * ROUNDOFF * (4 + gate.double().abs())


def _gate_expectations(call: Call) -> Iterator[Near]:
    value = getattr(reference, call.operator.__name__)(**call.without("out"))
    roundoff = sum_roundoff(value.shape[-1]) + gate_roundoff(call["gate"])
    yield Near(call["out"], value, roundoff * value.abs() + 1e-30)  # The sigmoid may flush to zero.


def output_gate_call(
    shape: Sequence[int] = (3, 64),
    dtype: torch.dtype = BF16,
    in_place: bool = False,
    std: float = 1.0,
    pad: int = 0,
    offset: int = 0,
    **options: Any,
) -> Call:
    x, gate = normal(shape, dtype, std=std, pad=pad, offset=offset), normal(shape, dtype, std=3, pad=2 * pad)
    out = x if in_place else poisoned(shape, dtype, pad=pad, offset=offset)
    return Call(tenon.output_gate, x, gate, out=out, **options).expect_later(_gate_expectations)


def gated_rms_norm_call(weight: torch.dtype | None = BF16, eps: float = 1e-6, **settings: Any) -> Call:
    """`weight` is its type. The other settings are those of `output_gate_call`."""
    rows = output_gate_call(**settings)
    gain = weight and normal(rows["x"].shape[-1:], weight, offset=settings.get("offset", 0))
    return Call(tenon.gated_rms_norm, **rows.arguments, weight=gain, eps=eps).expect_later(_gate_expectations)


def _residual_expectations(call: Call) -> Iterator[Near]:
    inputs = call.without("out", "residual_out", "bank_out")
    value, s = reference.attention_residual(**inputs)
    for name in ("residual_out", "bank_out"):
        if call[name] is not None:
            yield Near(call[name], s, ROUNDOFF * s.abs())

    # An error in a logit moves the shares by as much, and the candidates may cancel.
    width, probe = s.shape[1], call["key_weight"].double() * call["query"].double()
    candidates = torch.cat([call["bank"].double(), s[:, None]], 1).abs()
    slack = sum_roundoff(width) * (2 + 2 * width**0.5 * probe.norm()) * candidates.amax(1)
    if call["weight"] is not None:
        inputs["weight"] = None
        mix, _ = reference.attention_residual(**inputs)
        spread = (rms(mix).square() + (call["out_eps"] or call["eps"])).sqrt()
        slack = (slack * call["weight"].double().abs() + value.abs() * rms(slack)) / spread
    yield Near(call["out"], value, slack)


def attention_residual_call(
    tokens: int = 3,
    width: int = 64,
    banked: int = 2,
    dtype: torch.dtype = BF16,
    add: bool = True,
    norm: bool = True,
    keep: bool | str = False,
    in_place: bool = False,
    std: float = 1.0,
    logit_std: float = 2.0,
    pad: int = 0,
    offset: int = 0,
    eps: float = 1e-5,
    out_eps: float | None = None,
) -> Call:
    """`keep` is True for a `bank_out` of its own, or "next" for the bank's next row."""
    placement, shape = {"pad": pad, "offset": offset}, (tokens, width)
    residual, x = (normal(shape, dtype, std=std, **placement) for _ in range(2))
    bank = normal((tokens, banked + (keep == "next"), width), dtype, std=2 * std, **placement)
    kept = bank[:, banked] if keep == "next" else poisoned(shape, dtype, **placement) if keep else None
    call = Call(
        tenon.attention_residual,
        residual,
        bank[:, :banked],
        normal((width,), dtype, offset=offset),
        normal((width,), dtype, std=logit_std * width**-0.5, offset=offset),
        normal((width,), dtype, offset=offset) if norm else None,
        eps,
        x=x if add else None,
        out_eps=out_eps,
        out=poisoned(shape, dtype, **placement),
        residual_out=(residual if in_place else poisoned(shape, dtype, **placement)) if add else None,
        bank_out=kept,
    )
    return call.expect_later(_residual_expectations)
