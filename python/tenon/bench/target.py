"""The records in which named targets and grids are declared."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, ClassVar, NamedTuple, ParamSpec, Protocol, TypeVar

import torch

from tenon.bench.check import Check
from tenon.bench.peers import Library
from tenon.bench.timing import set_count

Run = Callable[[], Any]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Work(NamedTuple):
    """The least that a call must do: read each input once, write each output once, and multiply."""

    read_bytes: int
    written_bytes: int
    flops: int = 0


class Inputs(Protocol):
    """One set of random inputs."""

    def bind(self) -> Run:
        """Return Tenon's call, which is of one operator."""

    def judge(self, thorough: bool) -> Check:
        """Compute the reference for the inputs as they now are: unless `thorough`, for a few rows only."""


class Shape(Protocol):
    """The sizes and layout of a call."""

    def work(self) -> Work: ...

    def draw(self, count: int, device: torch.device) -> Sequence[Inputs]: ...


@dataclasses.dataclass(frozen=True)
class Peer:
    """What Tenon is compared with. What `bind` does with the inputs before it returns the call is not timed.

    In a named target, `shape` maps our shape to the peer's. A peer outside PyTorch names its `library`, which
    may be missing, and says whether it `compiles` a kernel at the first call of a shape. `slack` multiplies
    the tolerance, for one that rounds more coarsely.
    """

    name: str
    bind: Callable[[Any], Run] = lambda inputs: inputs.bind()
    library: Library | None = None
    shape: Callable[[Any], Shape] = lambda shape: shape
    compiles: bool = False
    slack: float = 1


TENON = Peer("Tenon")


def calling(function: Callable[..., Any]) -> Callable[[Any], Run]:
    """Return the `bind` of a peer that is a function of the inputs' fields."""
    return lambda inputs: functools.partial(function, *inputs)


@dataclasses.dataclass(frozen=True)
class Reading:
    """A peer that does not run: the time to read `size(shape)` bytes at the measured memory ceiling."""

    name: str
    size: Callable[[Any], int]


@dataclasses.dataclass(frozen=True)
class Setup:
    """A named target's shapes and peers on one type of device. An `extra` peer does not set the ratio."""

    fixed: Sequence[Shape]
    peer: Peer | Reading
    extra: Peer | None = None

    @property
    def peers(self) -> list[Peer]:
        return [peer for peer in (self.peer, self.extra) if isinstance(peer, Peer)]

    def shapes(self, seed: int) -> Sequence[Shape]:
        return self.fixed


@dataclasses.dataclass(frozen=True)
class Target:
    """A few shapes, and the ratio to the peer that Tenon must reach on Hopper, if any.

    A ratio is the peer's time over ours, and a target's is the geometric mean over its shapes. A `cliff`
    target compares times per FLOP or byte instead, and takes the ratio of its worst shape. The calls of an
    `in_place` one change their inputs, and one that is `on_host` times only the host's share of them.
    """

    name: str
    description: str
    gpu: Setup
    cpu: Setup
    floor: float | None
    goal: float | None = None
    cliff: bool = False
    aiter: Peer | None = None
    label: Callable[[Any], str] = str
    in_place: bool = False
    on_host: bool = False
    thorough: ClassVar = True

    def on(self, device: torch.device) -> Setup:
        return self.cpu if device.type == "cpu" else self.gpu

    def draw(self, shape: Shape, device: torch.device) -> Sequence[Inputs]:
        """Draw each rotating set by itself, with its own pages and tables."""
        return [shape.draw(1, device)[0] for _ in range(set_count(shape.work().read_bytes, device))]


@dataclasses.dataclass(frozen=True)
class Cases:
    """A grid's shapes and peers on one type of device. Each case is compared with its fastest peer."""

    fixed: Sequence[Shape]
    draw_shape: Callable[[Random], Shape]
    peers: Sequence[Peer]

    def shapes(self, seed: int) -> Sequence[Shape]:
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
class Grid:
    """Many shapes, whose inputs all contenders share, and the ratios that Tenon must reach on Hopper."""

    name: str
    description: str
    gpu: Cases
    cpu: Cases
    floor: Ratios
    goal: Ratios
    label: Callable[[Any], str] = str
    in_place: bool = False
    thorough: ClassVar = False

    def on(self, device: torch.device) -> Cases:
        return self.cpu if device.type == "cpu" else self.gpu

    def draw(self, shape: Shape, device: torch.device) -> Sequence[Inputs]:
        """Draw all rotating sets at once, which is much quicker."""
        return shape.draw(set_count(shape.work().read_bytes, device), device)


def compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Return the function as one graph with static shapes. The compiler is imported on the first call."""
    build = functools.cache(lambda: torch.compile(function, fullgraph=True, dynamic=False))

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return build()(*args, **kwargs)

    return call
