"""Builds calls of the norms."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Near, rounding_doubt, sum_roundoff
from tenon._testing.memory import BF16, normal, placed, poisoned


def _rows(
    shape: Sequence[int], dtype: torch.dtype, std: float, mean: float = 0.0, **placement: int
) -> Tensor:
    """Rows of different magnitudes, so that one normalised by another's statistics is far off."""
    magnitude = 2.0 ** torch.randint(-2, 3, (*shape[:-1], 1))
    return placed((torch.randn(shape) * std + mean) * magnitude, dtype, **placement)


def _outputs(x: Tensor, residual: Tensor | None, in_place: bool | str, **placement: int) -> dict[str, Tensor]:
    """`in_place` is True, or "crossed" for the residual's memory to take the norm and x's the sum."""
    if residual is None:
        return {"out": x if in_place else poisoned(x.shape, x.dtype, **placement)}
    if in_place:
        out, residual_out = (residual, x) if in_place == "crossed" else (x, residual)
    else:
        out, residual_out = (poisoned(x.shape, x.dtype, **placement) for _ in range(2))
    return {"residual": residual, "out": out, "residual_out": residual_out}


def rms_norm_expectations(call: Call) -> Iterator[Near]:
    x, w, options = call["x"], call["weight"], call.without("out", "residual_out")
    if "residual" in options:
        value, s = reference.add_rms_norm(**options)
        yield Near(call["residual_out"], s, ROUNDOFF * s.abs())
    else:
        value, s = reference.rms_norm(**options), x
    roundoff = sum_roundoff(x.shape[-1])
    slack = roundoff * value.abs()
    if options.get("round_steps"):
        normalised = reference.rms_norm(s.to(x.dtype), None, options.get("eps", 1e-6))
        gain = (torch.ones(()) if w is None else w.double()) + options.get("weight_offset", 0.0)
        slack += rounding_doubt(normalised, roundoff * normalised.abs(), x.dtype) * gain.abs()
    yield Near(call["out"], value, slack)


def rms_norm_call(
    shape: Sequence[int] = (3, 64),
    dtype: torch.dtype = BF16,
    add: bool = False,
    weight: bool = True,
    in_place: bool | str = False,
    std: float = 1.0,
    pad: int = 0,
    offset: int = 0,
    **options: Any,
) -> Call:
    x = _rows(shape, dtype, std, pad=pad, offset=offset)
    residual = _rows(shape, dtype, std, pad=2 * pad) if add else None
    w = normal(shape[-1:], dtype, offset=offset) if weight else None
    outputs = _outputs(x, residual, in_place, pad=pad, offset=offset)
    call = Call(tenon.add_rms_norm if add else tenon.rms_norm, x=x, weight=w, **outputs, **options)
    return call.expect_later(rms_norm_expectations)


def _layer_norm_expectations(call: Call) -> Iterator[Near]:
    inputs: dict[str, Any] = {"residual": torch.zeros(())} | call.without("out", "residual_out")
    value, s = reference.add_layer_norm(**inputs)
    addends = [inputs[name] for name in ("x_bias", "residual") if inputs[name] is not None]
    terms = sum((addend.double().abs() for addend in addends), call["x"].double().abs())
    if "residual" in call.arguments:
        yield Near(call["residual_out"], s, 2 * ROUNDOFF * terms)
    # s - mean(s) may cancel, so its error goes with the size of the terms and not of the difference.
    spread = ((s - s.mean(-1, keepdim=True)).square().mean(-1, keepdim=True) + call["eps"]).sqrt()
    gain = 1.0 if call["weight"] is None else call["weight"].double().abs()
    reach = (terms + terms.mean(-1, keepdim=True)) / spread * gain
    yield Near(call["out"], value, sum_roundoff(s.shape[-1]) * reach + ROUNDOFF * value.abs())


def layer_norm_call(
    shape: Sequence[int] = (3, 64),
    dtype: torch.dtype = BF16,
    add: bool = False,
    weight: bool = True,
    bias: bool = True,
    x_bias: bool = False,
    in_place: bool | str = False,
    mean: float = 0.5,
    std: float = 1.0,
    pad: int = 0,
    offset: int = 0,
    eps: float = 1e-5,
) -> Call:
    x = _rows(shape, dtype, std, mean, pad=pad, offset=offset)
    residual = _rows(shape, dtype, std, pad=2 * pad) if add else None
    w, b, xb = (
        normal(shape[-1:], dtype, offset=offset) if given else None for given in (weight, bias, x_bias)
    )
    outputs = _outputs(x, residual, in_place, pad=pad, offset=offset)
    operator = tenon.add_layer_norm if add else tenon.layer_norm
    call = Call(operator, x=x, weight=w, bias=b, eps=eps, x_bias=xb, **outputs)
    return call.expect_later(_layer_norm_expectations)
