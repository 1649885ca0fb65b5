"""Moves the tensors of a call to drawn strides and addresses, each on its own."""

import collections
import dataclasses

import torch

from tenon._testing.call import Call
from tenon._testing.memory import Mirror, address, poisoned
from tenon.reference._numbers import bits
from tests.support.samples import cases_of


def _layout(draw, tensor, freedom, unit):
    """Return strides and an offset. Gaps and the offset are multiples of `unit` elements."""
    axes = list(range(tensor.dim()))  # From the slowest to the fastest
    if freedom == "any" and draw.chance():
        axes = draw.shuffled(axes)
    elif freedom in ("any", "rows"):
        axes[:-1] = draw.shuffled(axes[:-1])
    gapped = {"aligned": [], "contiguous": [], "in order": axes[-2:-1], "rows": axes[:-1], "any": axes}[
        freedom
    ]
    strides, reach = [0] * tensor.dim(), 1
    for axis in reversed(axes):
        if axis in gapped and (axis != axes[-1] or draw.chance(0.1)):
            reach = (-(-reach // unit) + draw.pick(0, 0, 1, 3)) * unit
        strides[axis] = reach
        reach *= tensor.shape[axis]
    return strides, draw.below(8) * unit


def _copy(tensor, strides, offset):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    copy = poisoned((span,), tensor.dtype, offset=offset).as_strided(tensor.shape, strides)
    bits(copy).copy_(bits(tensor))
    return copy


@dataclasses.dataclass
class _Moved:
    """`tensor` must hold what `expectations` ask of `home`, the tensor that it replaces."""

    tensor: torch.Tensor
    home: torch.Tensor
    expectations: list

    def fault(self, result):
        mirror = Mirror(self.home.device)
        bits(mirror(self.home)).copy_(bits(result))
        return "; ".join(Call(lambda values: None, self.home).expect(*self.expectations).faults(mirror))


def _follow(expectations, moves):
    kept = [e for e in expectations if address(e.tensor) not in moves]
    for memory, (home, copy) in moves.items():
        if own := [e for e in expectations if address(e.tensor) == memory]:
            kept.append(_Moved(copy, home, own))
    return kept


def scattered(call, draw):
    """Return the same call on other memory. Slices of one allocation stay as the builder laid them out.

    Fast paths need every tensor aligned, so most draws misalign none or only one.
    """
    sharers = collections.defaultdict(dict)
    for name, tensor in call.tensors().items():
        if tensor.numel():
            sharers[address(tensor)][name] = tensor
    odd = draw.pick([], [], draw.shuffled(sharers)[:1], list(sharers))
    result, moves = call.but(), {}
    for memory, views in sharers.items():
        name, home = next(iter(views.items()))
        if all(view is home for view in views.values()):
            freedom = cases_of(call).strides(call, name)
            unit = draw.pick(1, 1, 2, 4) if memory in odd and freedom != "aligned" else 16 // home.itemsize
            moves[memory] = home, _copy(home, *_layout(draw, home, freedom, unit))
            for alias in views:
                result = result.with_field(alias, moves[memory][1])
    if call.with_short_sums:
        result.with_short_sums = lambda: _follow(call.with_short_sums(), moves)
    return result.expect(*_follow(call.expectations, moves))
