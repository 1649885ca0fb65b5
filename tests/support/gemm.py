"""Builds calls of the linear layer and the weight shuffle."""

import math

import torch

import tenon
from tenon import reference
from tests.support.calls import Call
from tests.support.cases import BF16
from tests.support.judge import Near, Same, sum_roundoff
from tests.support.memory import normal, placed, poisoned


def linear_call(m=3, n=32, k=64, dtype=BF16, shuffled=False, bias=None, out=None, pad=0, offset=0, out_pad=0):
    """`m` may be a tuple of leading sizes. `bias` and `out` are types, and a bias of True has x's."""
    rows = m if isinstance(m, tuple) else (m,)
    x = normal((*rows, k), dtype, pad=pad, offset=offset)
    plain = normal((n, k), dtype, std=max(k, 1) ** -0.5, pad=2 * pad, offset=offset)
    weight = placed(reference.shuffle_weight(plain), offset=offset) if shuffled else plain
    b = normal((n,), dtype if bias is True else bias, offset=out_pad % 2) if bias else None
    result = poisoned((*rows, n), out or dtype, pad=out_pad, offset=out_pad % 2)

    magnitude = reference.linear(x.abs(), plain.abs(), b.abs() if bias else None)
    call = Call(tenon.linear, x, weight, b, layout="shuffled" if shuffled else "plain", out=result)
    return call.expect(Near(result, reference.linear(x, plain, b), sum_roundoff(k) * magnitude))


def shuffle_call(shape=(32, 64), dtype=BF16, pad=0, offset=0, **options):
    data = torch.randint(256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
    weight = placed(data.view(dtype).view(shape), pad=pad, offset=offset)
    out = poisoned(shape, dtype, offset=offset)
    call = Call(tenon.shuffle_weight, weight, out=out, **options)
    return call.expect(Same(out, reference.shuffle_weight(weight, **options)))
