"""Asks and steers how calls run: back ends, the choice of kernel, debug checks and call counts."""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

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


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call would run. `kernel` is empty if it has no work; `candidates` can all be forced."""

    backend: str
    kernel: str
    workspace_bytes: int
    candidates: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Settings:
    backend: str = ""
    kernel: str = ""
    check_indices: bool = False
    plan_only: bool = False


_thread = threading.local()


def _records(text: bytes) -> list[list[str]]:
    return [line.split("\t") for line in text.decode().splitlines()]


def _apply(settings: _Settings) -> None:
    _thread.settings = settings
    _autograd.thread.writes = not settings.plan_only
    control.tenon_configure(
        settings.backend.encode(), settings.kernel.encode(), settings.check_indices, settings.plan_only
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


def force(*, backend: str | None = None, kernel: str | None = None) -> AbstractContextManager[None]:
    """Within the block, run this thread's calls on the named back end or kernel, or fail."""
    names = {"backend": backend, "kernel": kernel}
    return _changed(**{key: name for key, name in names.items() if name is not None})


def check_indices() -> AbstractContextManager[None]:
    """Within the block, check slots, positions, lengths and block tables. Each call synchronises."""
    return _changed(check_indices=True)


def plan(operator: Callable[..., object], /, *args: object, **kwargs: object) -> Plan:
    """Validate `operator(*args, **kwargs)` and say how it would run, without running it."""
    with _changed(plan_only=True):
        operator(*args, **kwargs)
        [[backend, kernel, workspace_bytes, *candidates]] = _records(control.tenon_last_plan())
    return Plan(backend, kernel, int(workspace_bytes), tuple(candidates))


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
