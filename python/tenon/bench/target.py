"""The records in which a speed target is declared."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

import torch

import tenon
from tenon.bench.peers import Library


class Work(NamedTuple):
    """The least that a call must do: read each input once, write each output once, and multiply."""

    read_bytes: int
    written_bytes: int
    flops: int = 0


class Shape(Protocol):
    """The sizes of a call. `str` of it is its label in the table."""

    def work(self) -> Work: ...


_Shape = TypeVar("_Shape", bound=Shape)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Call(NamedTuple):
    """An operator bound to one set of inputs. `check` takes what `run` returns, and raises if it is wrong."""

    run: Callable[[], Any]
    check: Callable[[Any], None]


Draw = Callable[[_Shape, torch.device], Call]
"""Draws a fresh set of random inputs on the device."""


@dataclasses.dataclass(frozen=True)
class Peer(Generic[_Shape]):
    """What Tenon is compared with.

    `shape` maps our shape to the peer's. A peer outside PyTorch names its `library`, which may be missing,
    and says whether it `compiles` a kernel at the first call of a shape.
    """

    name: str
    draw: Draw[_Shape]
    shape: Callable[[_Shape], _Shape] = lambda shape: shape
    library: Library | None = None
    compiles: bool = False


@dataclasses.dataclass(frozen=True)
class Reading(Generic[_Shape]):
    """A peer that does not run: the time to read `size(shape)` bytes at the measured memory ceiling."""

    name: str
    size: Callable[[_Shape], int]


@dataclasses.dataclass(frozen=True)
class Setup(Generic[_Shape]):
    """The shapes and peers of one type of device. An `extra` peer is shown but does not set the ratio."""

    shapes: Sequence[_Shape]
    peer: Peer[_Shape] | Reading[_Shape]
    extra: Peer[_Shape] | None = None


@dataclasses.dataclass(frozen=True)
class Target(Generic[_Shape]):
    """Tenon's call, its peers, and the ratio to the peer that it must reach on Hopper, if any.

    A ratio is the peer's time over ours, and a target's is the geometric mean over its shapes. A `cliff`
    target compares times per FLOP or byte instead, and takes the ratio of its worst shape. `aiter` draws
    the same call on AITER.
    """

    name: str
    description: str
    draw: Draw[_Shape]
    gpu: Setup[_Shape]
    cpu: Setup[_Shape]
    floor: float | None
    goal: float | None = None
    cliff: bool = False
    aiter: Draw[_Shape] | None = None


def randn(device: torch.device, *sizes: int) -> torch.Tensor:
    """Return standard normal bf16 values."""
    return torch.randn(sizes, dtype=torch.bfloat16, device=device)


@functools.cache
def fp8_type(device: torch.device) -> torch.dtype:
    """Return the flavour of fp8 that the device's default back end takes."""
    return next(b.fp8 for b in tenon.backends() if b.device_type == device.type and b.devices)


def compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Return the function as one graph with static shapes. The compiler is imported on the first call."""
    build = functools.cache(lambda: torch.compile(function, fullgraph=True, dynamic=False))

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return build()(*args, **kwargs)

    return call
