"""Builds calls of the gated activations."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Near
from tenon._testing.memory import BF16, normal, poisoned


def activation_slack(
    x: Tensor, value: Tensor, beta: float = 1.0, linear_beta: float = 0.0, **_: Any
) -> Tensor:
    """exp(g) has a relative error that grows with g; 1 + erf and tanh have an absolute one."""
    g, u = x.double().abs().tensor_split(2, -1)
    absolute = (g + beta) * (u + 1) + beta * linear_beta
    return ROUNDOFF * ((16 + 4 * g.clamp(max=100)) * value.abs() + 4 * absolute)


def activated(x: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Return the activation of x, and its slack."""
    value = reference.gated_activation(x, **options)
    return value, activation_slack(x, value, **options)


def activated_between(x: Tensor, low: Tensor, high: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The same where each element of x may be as low and as high as those."""
    value, slack = activated(x, **options)
    moved = torch.zeros_like(value)
    for corner in itertools.product(*zip(low.tensor_split(2, -1), high.tensor_split(2, -1), strict=True)):
        moved = moved.maximum((reference.gated_activation(torch.cat(corner, -1), **options) - value).abs())
    return value, moved + slack


def activation_call(
    shape: Sequence[int] = (3, 64),
    dtype: torch.dtype = BF16,
    std: float = 3.0,
    pad: int = 0,
    offset: int = 0,
    **options: Any,
) -> Call:
    """`shape` is the output's."""
    x = normal((*shape[:-1], 2 * shape[-1]), dtype, std=std, pad=pad, offset=offset)
    out = poisoned(shape, dtype, pad=2 * pad, offset=offset)
    call = Call(tenon.gated_activation, x, out=out, **options)
    return call.expect_later(lambda _: [Near(out, *activated(x, **options))])
