"""Asks and steers how calls run: back ends, the choice of kernel, debug checks and call counts."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tenon import _autograd
from tenon._library import control
from tenon.ops.gemm import linear


@dataclasses.dataclass(frozen=True)
class Backend:
    """A back end of this build. If it cannot run here, `devices` is empty and `problem` says why."""

    name: str
    device_type: str
    fp8: torch.dtype
    devices: tuple[str, ...]
    problem: str


class Step(NamedTuple):
    """A kernel in one configuration. A field that means nothing to the kernel is 1."""

    kernel: str
    tile: tuple[int, int] = (1, 1)
    cluster: int = 1
    stages: int = 1
    splits: int = 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call would run: as `steps`, in order. `kernel` is empty if it has no work.

    `candidates` and `configurations` are all that can be forced, cheapest first.
    """

    backend: str
    kernel: str
    workspace_bytes: int
    candidates: tuple[str, ...]
    steps: tuple[Step, ...] = ()
    configurations: tuple[Step, ...] = ()

    def __repr__(self) -> str:
        """Show the steps if they say more than the kernel's name."""
        shown = ["backend", "kernel", "workspace_bytes", "candidates"]
        shown += ["steps"] if any(step != Step(self.kernel) for step in self.steps) else []
        return f"Plan({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


@dataclasses.dataclass(frozen=True)
class _Settings:
    backend: str = ""
    kernel: str = ""
    tile: tuple[int, int] = (0, 0)
    cluster: int = 0
    stages: int = 0
    splits: int = 0
    check_indices: bool = False
    plan_only: bool = False


_thread = threading.local()


def _records(text: bytes) -> list[list[str]]:
    return [line.split("\t") for line in text.decode().splitlines()]


def _steps(records: list[list[str]]) -> tuple[Step, ...]:
    return tuple(Step(kernel, (int(m), int(n)), *map(int, rest)) for kernel, m, n, *rest in records)


def _apply(settings: _Settings) -> None:
    _thread.settings = settings
    _autograd.thread.writes = not settings.plan_only
    control.tenon_configure(
        *(settings.backend.encode(), settings.kernel.encode()),
        *(*settings.tile, settings.cluster, settings.stages, settings.splits),
        *(settings.check_indices, settings.plan_only),
    )


def _current() -> _Settings:
    return getattr(_thread, "settings", _Settings())


def is_steered() -> bool:
    """Say whether this thread is inside `force`, `check_indices` or `plan`."""
    return _current() != _Settings()


@contextmanager
def _changed(**changes: Any) -> Iterator[None]:
    before = _current()
    _apply(dataclasses.replace(before, **changes))
    try:
        yield
    finally:
        _apply(before)


def backends() -> list[Backend]:
    """List the back ends. For each device type, the first that has a device is the default."""
    flavours = {"float8_e4m3fnuz": torch.float8_e4m3fnuz}
    return [
        Backend(name, device_type, flavours.get(fp8, torch.float8_e4m3fn), tuple(devices), problem)
        for name, device_type, fp8, problem, *devices in _records(control.tenon_backends())
    ]


def shipped(backend: str) -> tuple[Step, ...]:
    """List a back end's kernels in each of their configurations. A field that a call decides is 0."""
    return _steps(_records(control.tenon_kernels(backend.encode())))


def force(
    *,
    backend: str | None = None,
    kernel: str | None = None,
    tile: tuple[int, int] | None = None,
    cluster: int | None = None,
    stages: int | None = None,
    splits: int | None = None,
) -> AbstractContextManager[None]:
    """Within the block, run this thread's calls with what is given, or fail. The rest is still chosen."""
    counts = {"cluster": cluster, "stages": stages, "splits": splits}
    for name, count in counts.items():
        if count is not None and not _is_count(count):
            raise ValueError(f"force: {name} is {count!r}, expected a positive int")
    if tile is not None and not (isinstance(tile, Sequence) and len(tile) == 2 and all(map(_is_count, tile))):
        raise ValueError(f"force: tile is {tile!r}, expected two positive ints")
    pins = {"backend": backend, "kernel": kernel, "tile": tile, **counts}
    return _changed(**{name: pin for name, pin in pins.items() if pin is not None})


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 < value < 2**31


def check_indices() -> AbstractContextManager[None]:
    """Within the block, check slots, positions, lengths and block tables. Each call synchronises."""
    return _changed(check_indices=True)


def plan(operator: Callable[..., object], /, *args: object, **kwargs: object) -> Plan:
    """Validate `operator(*args, **kwargs)` and say how it would run, without running it."""
    with _changed(plan_only=True):
        operator(*args, **kwargs)
        [backend, kernel, workspace_bytes, count], *records = _records(control.tenon_last_plan())
    steps, configurations = _steps(records[: int(count)]), _steps(records[int(count) :])
    candidates = tuple(dict.fromkeys(step.kernel for step in configurations))
    return Plan(backend, kernel, int(workspace_bytes), candidates, steps, configurations)


def backend_of(device: torch.device) -> Backend:
    """Return the back end that this thread's calls on `device` go to."""
    x = torch.empty((1, 8), dtype=torch.bfloat16, device=device)
    name = plan(linear, x, x).backend
    return next(backend for backend in backends() if backend.name == name)


def load_backend(path: Path) -> None:
    """Add a back end module that is not part of the package, for use through `force`."""
    if error := control.tenon_load_backend(bytes(path)):
        raise RuntimeError(error.decode())


def build_commit() -> str:
    """Return the git commit that the library was built from."""
    return str(control.tenon_commit().decode())


@contextmanager
def count_calls() -> Iterator[dict[str, tuple[int, float]]]:
    """Yield a dict that, when the block ends, maps each kernel that ran to (calls, host seconds).

    All threads are counted, and blocks do not nest. On a GPU the time is that of launching, and the
    replays of a CUDA graph are not seen.
    """
    counts: dict[str, tuple[int, float]] = {}
    control.tenon_start_counting()
    try:
        yield counts
    finally:
        for kernel, calls, seconds in _records(control.tenon_take_counts()):
            counts[kernel] = (int(calls), float(seconds))
