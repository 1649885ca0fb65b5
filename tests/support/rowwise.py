"""Builds calls of the norms and gated activations."""

import torch

import tenon
from tenon import reference
from tests.support.calls import Call
from tests.support.cases import BF16
from tests.support.judge import ROUNDOFF, Near, rounding_doubt, sum_roundoff
from tests.support.memory import normal, placed, poisoned


def _rows(shape, dtype, std, mean=0.0, **placement):
    """Rows of different magnitudes, so that one normalised by another's statistics is far off."""
    magnitude = 2.0 ** torch.randint(-2, 3, (*shape[:-1], 1))
    return placed((torch.randn(shape) * std + mean) * magnitude, dtype, **placement)


def _outputs(x, residual, in_place, placement):
    """`in_place` is True, or "crossed" for the residual's memory to take the norm and x's the sum."""
    if residual is None:
        return {"out": x if in_place else poisoned(x.shape, x.dtype, **placement)}
    if in_place:
        out, residual_out = (residual, x) if in_place == "crossed" else (x, residual)
    else:
        out, residual_out = (poisoned(x.shape, x.dtype, **placement) for _ in range(2))
    return {"residual": residual, "out": out, "residual_out": residual_out}


def rms_norm_call(
    shape=(3, 64), dtype=BF16, add=False, weight=True, in_place=False, std=1.0, pad=0, offset=0, **options
):
    placement = {"pad": pad, "offset": offset}
    x = _rows(shape, dtype, std, **placement)
    residual = _rows(shape, dtype, std, pad=2 * pad) if add else None
    w = normal(shape[-1:], dtype, offset=offset) if weight else None
    operator = tenon.add_rms_norm if add else tenon.rms_norm
    call = Call(operator, x=x, weight=w, **_outputs(x, residual, in_place, placement), **options)

    if add:
        value, s = reference.add_rms_norm(x, residual, w, **options)
        call.expect(Near(call["residual_out"], s, ROUNDOFF * s.abs()))
    else:
        value, s = reference.rms_norm(x, w, **options), x
    slack = sum_roundoff(shape[-1]) * value.abs()
    if options.get("round_steps"):
        normalised = reference.rms_norm(s.to(dtype), None, options.get("eps", 1e-6))
        gain = (w.double() if weight else torch.ones(())) + options.get("weight_offset", 0.0)
        slack += rounding_doubt(normalised, sum_roundoff(shape[-1]) * normalised.abs(), dtype) * gain.abs()
    return call.expect(Near(call["out"], value, slack))


def layer_norm_call(
    shape=(3, 64),
    dtype=BF16,
    add=False,
    weight=True,
    bias=True,
    x_bias=False,
    in_place=False,
    mean=0.5,
    std=1.0,
    pad=0,
    offset=0,
    eps=1e-5,
):
    placement = {"pad": pad, "offset": offset}
    x = _rows(shape, dtype, std, mean, **placement)
    residual = _rows(shape, dtype, std, pad=2 * pad) if add else None
    w, b, xb = (
        normal(shape[-1:], dtype, offset=offset) if given else None for given in (weight, bias, x_bias)
    )
    operator = tenon.add_layer_norm if add else tenon.layer_norm
    call = Call(
        operator, x=x, weight=w, bias=b, eps=eps, x_bias=xb, **_outputs(x, residual, in_place, placement)
    )

    value, s = reference.add_layer_norm(x, residual if add else torch.zeros(()), w, b, eps, x_bias=xb)
    terms = sum(term.double().abs() for term in (x, xb, residual) if term is not None)
    if add:
        call.expect(Near(call["residual_out"], s, 2 * ROUNDOFF * terms))
    # s - mean(s) may cancel, so its error goes with the size of the terms and not of the difference.
    spread = ((s - s.mean(-1, keepdim=True)).square().mean(-1, keepdim=True) + eps).sqrt()
    reach = (terms + terms.mean(-1, keepdim=True)) / spread * (w.double().abs() if weight else 1.0)
    return call.expect(Near(call["out"], value, sum_roundoff(shape[-1]) * reach + ROUNDOFF * value.abs()))


def activation_slack(x, value, beta=1.0, linear_beta=0.0, **_):
    """exp(g) has a relative error that grows with g; 1 + erf and tanh have an absolute one."""
    g, u = x.double().abs().tensor_split(2, -1)
    absolute = (g + beta) * (u + 1) + beta * linear_beta
    return ROUNDOFF * ((16 + 4 * g.clamp(max=100)) * value.abs() + 4 * absolute)


def activation_call(shape=(3, 64), dtype=BF16, std=3.0, pad=0, offset=0, **options):
    """`shape` is the output's."""
    x = normal((*shape[:-1], 2 * shape[-1]), dtype, std=std, pad=pad, offset=offset)
    out = poisoned(shape, dtype, pad=2 * pad, offset=offset)
    value = reference.gated_activation(x, **options)
    call = Call(tenon.gated_activation, x, out=out, **options)
    return call.expect(Near(out, value, activation_slack(x, value, **options)))
