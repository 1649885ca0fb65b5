"""The records in which a grid is declared, and the means to draw and check its cases cheaply."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tenon.bench.check import TOLERANCE, check_finite, check_rows
from tenon.bench.peers import Library
from tenon.bench.target import Shape

Run = Callable[[], Any]
Check = Callable[[Any, float], None]
"""Takes a result and a factor on the tolerance, and raises if the result is wrong."""

_ALIGNMENT = 256  # Elements. Every set starts as aligned as a tensor of its own would.
_SAMPLED_ROWS = 24


class Inputs(Protocol):
    """One set of a case's inputs, which all contenders share."""

    def bind(self) -> Run:
        """Return Tenon's call."""

    def judge(self) -> Check:
        """Compute the reference for the inputs as they now are."""


_Shape = TypeVar("_Shape", bound=Shape)
_Inputs = TypeVar("_Inputs", bound=Inputs)


@dataclasses.dataclass(frozen=True)
class Rival(Generic[_Inputs]):
    """A peer that is given Tenon's inputs. What `bind` does before it returns the call is not timed.

    `slack` multiplies the tolerance, for one that rounds more coarsely. The rest is as for a `Peer`.
    """

    name: str
    bind: Callable[[_Inputs], Run]
    library: Library | None = None
    compiles: bool = False
    slack: float = 1


@dataclasses.dataclass(frozen=True)
class Cases(Generic[_Shape, _Inputs]):
    """The shapes and peers of one type of device. Each case is compared with its fastest peer."""

    fixed: Sequence[_Shape]
    draw_shape: Callable[[Random], _Shape]
    peers: Sequence[Rival[_Inputs]]

    def shapes(self, seed: int) -> list[_Shape]:
        """Return the fixed shapes, and a quarter as many others drawn from the seed."""
        random, shapes = Random(seed), list(self.fixed)
        while len(shapes) < 1.25 * len(self.fixed):
            if (shape := self.draw_shape(random)) not in shapes:
                shapes.append(shape)
        return shapes


class Ratios(NamedTuple):
    mean: float
    worst: float


@dataclasses.dataclass(frozen=True)
class Grid(Generic[_Shape, _Inputs]):
    """A grid and the ratios that it must reach on Hopper. `draw` gives a number of sets of inputs."""

    name: str
    description: str
    draw: Callable[[_Shape, int, torch.device], Sequence[_Inputs]]
    gpu: Cases[_Shape, _Inputs]
    cpu: Cases[_Shape, _Inputs]
    floor: Ratios
    goal: Ratios
    in_place: bool = False

    def on(self, device: torch.device) -> Cases[_Shape, _Inputs]:
        return self.cpu if device.type == "cpu" else self.gpu


def log_uniform(random: Random, low: int, high: int) -> int:
    """Draw a whole number from low to high, with each octave as likely as the next."""
    return min(max(int(low * ((high + 1) / low) ** random.random()), low), high)


def sliced(fill: Callable[[int, int], Tensor], count: int, *sizes: int) -> tuple[Tensor, ...]:
    """Return `count` tensors of these sizes, cut from the one matrix that `fill(rows, columns)` draws."""
    length = math.prod(sizes)
    return fill(count, length + -length % _ALIGNMENT)[:, :length].view(count, *sizes).unbind()


def sampled_rows(count: int) -> slice:
    """Return a few rows, with the last. The step is odd, so that they fall all over a kernel's tiles."""
    step = count // _SAMPLED_ROWS | 1
    return slice((count - 1) % step, count, step)


class Sample(NamedTuple):
    """What a part of a result should be."""

    name: str
    rows: int | slice
    expected: Tensor


def check_samples(samples: Sequence[Sample]) -> Check:
    """Return a check that a result is finite, and right in these parts."""

    def check(out: Tensor, slack: float) -> None:
        check_finite(out)
        for name, rows, expected in samples:
            check_rows(name, out[rows], expected, slack * TOLERANCE)

    return check
