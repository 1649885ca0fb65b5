"""The records in which named targets and grids are declared."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, ClassVar, NamedTuple, ParamSpec, Protocol, TypeVar

import torch

from tenon._testing.call import Call
from tenon._testing.memory import for_timing
from tenon.bench.check import Check
from tenon.bench.draw import twin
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


class Shape(Protocol):
    """The sizes and layout of a call."""

    def work(self) -> Work: ...

    def build(self) -> Call:
        """Return Tenon's call on random inputs, which peers read too. See `draw`."""

    def judge(self, call: Call, thorough: bool) -> Check:
        """Compute the reference for the inputs as they now are: unless `thorough`, for a few rows only."""


def draw(shape: Shape, device: torch.device) -> Call:
    with for_timing(device):
        return shape.build()


def as_given(call: Call) -> Run:
    return functools.partial(call.operator, **call.arguments)


@dataclasses.dataclass(frozen=True)
class Peer:
    """What Tenon is compared with. What `bind` does with our call before it returns its own is not timed.

    In a named target, `shape` maps our shape to the peer's. A peer outside PyTorch names its `library`, which
    may be missing, and says whether it `compiles` a kernel at the first call of a shape. `slack` multiplies
    the tolerance, for one that rounds more coarsely. It sits out a shape that it never `takes`.
    """

    name: str
    bind: Callable[[Call], Run] = as_given
    library: Library | None = None
    shape: Callable[[Any], Shape] = lambda shape: shape
    compiles: bool = False
    slack: float = 1
    takes: Callable[[Any], bool] = lambda shape: True


TENON = Peer("Tenon")


def calling(function: Callable[..., Any]) -> Callable[[Call], Run]:
    """Return the `bind` of a peer whose parameters are named as the call's."""
    names = inspect.signature(function).parameters
    return lambda call: functools.partial(function, *(call[name] for name in names))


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

    def draw(self, shape: Shape, device: torch.device) -> list[Call]:
        """Draw each rotating set by itself, with its own pages and tables."""
        return [draw(shape, device) for _ in range(set_count(shape.work().read_bytes, device))]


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
    copies: bool = True
    thorough: ClassVar = False

    def on(self, device: torch.device) -> Cases:
        return self.cpu if device.type == "cpu" else self.gpu

    def draw(self, shape: Shape, device: torch.device) -> list[Call]:
        """Where the rotating sets may be `copies` of one, that is much quicker."""
        first, count = draw(shape, device), set_count(shape.work().read_bytes, device)
        return [first, *(twin(first) if self.copies else draw(shape, device) for _ in range(count - 1))]


def compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Return the function as one graph with static shapes. The compiler is imported on the first call."""
    build = functools.cache(lambda: torch.compile(function, fullgraph=True, dynamic=False))

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return build()(*args, **kwargs)

    return call
