"""Which bytes of a buffer a view covers.

Sizes may be symbolic. A test is true only if it holds for every size, so none adds a guard to the graph.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Size = int | torch.SymInt


def equal(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Say whether two lists of sizes are always the same."""
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b, strict=True))


class _Run(NamedTuple):
    """Neighbouring dimensions that one stride, in bytes, walks."""

    length: Size
    stride: Size


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """A view's layout, with strides and offset in elements."""

    dtype: torch.dtype
    shape: Sequence[Size]
    strides: Sequence[Size]
    offset: Size

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    def sliced(self, dim: int, start: Size, length: Size) -> Self:
        shape = list(self.shape)
        shape[dim] = length
        return dataclasses.replace(self, shape=shape, offset=self.offset + start * self.strides[dim])

    def matches(self, other: Self) -> bool:
        """Say whether both list the same elements in the same order, whatever their shapes."""
        mine, theirs = ([n for run in region._runs() for n in run] for region in (self, other))
        return self.dtype == other.dtype and equal([self.offset, *mine], [other.offset, *theirs])

    def avoids(self, other: Self) -> bool:
        """Say whether the two share no byte."""
        return self._precedes(other) or other._precedes(self)

    def is_contiguous(self) -> bool:
        return len(self._runs()) == 1

    def reshapes_to(self, shape: Sequence[Size]) -> bool:
        """Say whether a view of that shape needs no copy."""
        runs = self._runs()
        blocks = [math.prod(shape[dim:]) * self.dtype.itemsize for dim in range(len(shape) + 1)]
        breaks = [math.prod(run.length for run in runs[index:]) for index in range(1, len(runs))]
        return all(any(equal([size], [block]) for block in blocks) for size in breaks)

    def _runs(self) -> list[_Run]:
        """Return the fewest runs that walk the bytes in order, outermost first."""
        runs = [_Run(self.dtype.itemsize, 1)]
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if equal([length], [1]):
                continue
            inner, step = runs[0], stride * self.dtype.itemsize
            if equal([step], [inner.length * inner.stride]):
                runs[0] = _Run(length * inner.length, inner.stride)
            else:
                runs.insert(0, _Run(length, step))
        return runs

    def _precedes(self, other: Self) -> bool:
        """Say whether this ends before `other` starts, as a whole or within each row of a packed matrix."""
        mine, theirs = self._runs(), other._runs()
        gap = other.offset * other.dtype.itemsize - self.offset * self.dtype.itemsize
        if statically_known_true(_span(mine) <= gap):
            return True
        pitch = mine[0].stride
        return (
            equal([pitch], [theirs[0].stride])
            and statically_known_true(_span(mine[1:]) <= gap)
            and statically_known_true(gap + _span(theirs[1:]) <= pitch)
        )


def _span(runs: Sequence[_Run]) -> Size:
    return 1 + sum((run.length - 1) * run.stride for run in runs)
