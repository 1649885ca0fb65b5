"""Times calls over rotating inputs, in CUDA graphs on a GPU. It knows nothing of targets.

Example:
    device = torch.device("cuda")
    xs = [torch.randn(4096, 4096, device=device) for _ in range(set_count(4 * 4096**2, device))]
    seconds = measure({f.__name__: [partial(f, x) for x in xs] for f in (torch.exp, torch.sin)}, device)
"""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

REPLAYS = 7
BRIEF_REPLAYS = 3
_HOST_REPLAYS = 101  # A host's speed varies far more from one millisecond to the next than a GPU's.

Calls = Sequence[Callable[[], object]]
_Key = TypeVar("_Key")


class _Limits(NamedTuple):
    """Inputs rotate over `rotated_bytes` or `max_sets`. A replay is long enough to hide its launch."""

    rotated_bytes: int
    max_sets: int
    min_calls: int
    min_seconds: float


_LIMITS = {"cuda": _Limits(200_000_000, 64, 4, 1e-3), "cpu": _Limits(100_000_000, 16, 1, 20e-3)}


def set_count(input_bytes: int, device: torch.device) -> int:
    """Return how many sets of inputs to rotate over, so that a call finds its own out of cache."""
    limits = _LIMITS[device.type]
    return min(max(math.ceil(limits.rotated_bytes / input_bytes), 2), limits.max_sets)


def measure(
    contenders: Mapping[_Key, Calls],
    device: torch.device,
    estimate: float | None = None,
    *,
    brief: bool = False,
    on_host: bool = False,
) -> dict[_Key, float]:
    """Return each contender's seconds per call. A contender is a list of calls, one for each input set.

    A call should return its outputs: they are then kept until its next turn, so they rotate too. A low
    `estimate` of a call's seconds sets the length of a replay, which otherwise takes a trial to find. A
    `brief` run has fewer replays, a quarter as long. `on_host` times eager calls without their GPU kernels.
    """
    limits = _LIMITS[device.type]
    kind = _HostReplay if device.type == "cpu" else _LaunchReplay if on_host else _GraphReplay
    fewest = min(len(calls) for calls in contenders.values())
    shortest = estimate * fewest if estimate else min(_trial(kind(calls, 1)) for calls in contenders.values())
    passes = math.ceil(max(limits.min_seconds / (4 if brief else 1) / shortest, limits.min_calls / fewest))
    replays = {key: kind(calls, passes) for key, calls in contenders.items()}
    for replay in replays.values():
        replay.start()

    # Contenders take turns, in an order that reverses each round, so none has the cooler device. All
    # replays are queued before any is read, so a GPU never waits for the host.
    readings: dict[_Key, list[Callable[[], float]]] = {key: [] for key in replays}
    order = list(replays)
    for _ in range(BRIEF_REPLAYS if brief else _HOST_REPLAYS if kind is _LaunchReplay else REPLAYS):
        for key in order:
            readings[key].append(replays[key].start())
        order.reverse()
    return {
        key: statistics.median(read() for read in readings[key]) / (passes * len(calls))
        for key, calls in contenders.items()
    }


def time_once(call: Callable[[], object], device: torch.device) -> float:
    """Return the seconds from the start of one eager call to the end of its kernels."""
    wait = torch.get_device_module(device).synchronize
    wait()
    begin = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - begin


def release_memory() -> None:
    """Give back the GPU memory that graphs and inputs have used. This is too slow to do for every graph."""
    with contextlib.suppress(RuntimeError):  # After a fault of the GPU, which the caller has met already
        _pool_owner.cache_clear()
        torch.cuda.empty_cache()


def _trial(replay: "_HostReplay") -> float:
    """A replay's first run is slow: it uploads the graph, or touches the outputs' pages."""
    return min(replay.start()() for _ in range(2))


class _HostReplay:
    """A number of passes over the calls, timed by the host's clock."""

    def __init__(self, calls: Calls, passes: int) -> None:
        self._calls = calls
        self._passes = passes
        self._outputs: list[object] = [None] * len(calls)

    def start(self) -> Callable[[], float]:
        """Start a replay, and return a function that waits for it and gives its seconds."""
        begin = time.perf_counter()
        self._run(self._passes)
        seconds = time.perf_counter() - begin
        return lambda: seconds

    def _run(self, passes: int) -> None:
        for _ in range(passes):
            for index, call in enumerate(self._calls):
                self._outputs[index] = call()


class _LaunchReplay(_HostReplay):
    """The host's share of calls on a GPU. It starts idle, and a replay is too short to fill its queue."""

    def start(self) -> Callable[[], float]:
        torch.cuda.synchronize()
        return super().start()


class _GraphReplay(_HostReplay):
    """The same calls in a CUDA graph on the current GPU, timed by events."""

    def __init__(self, calls: Calls, passes: int) -> None:
        super().__init__(calls, passes)
        _capture_stream().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(_capture_stream()):
            calls[0]()  # Compiles, tunes and makes handles, none of which can be captured.
        try:
            self._graph = _capture(lambda: self._run(passes), _pool_owner())
        except Exception:
            # A broken capture leaves its pool and the random generator recording; start both afresh.
            _pool_owner.cache_clear()
            _pool_owner()
            raise

    def start(self) -> Callable[[], float]:
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        begin.record()
        self._graph.replay()
        end.record()

        def read() -> float:
            end.synchronize()
            return float(begin.elapsed_time(end)) / 1e3

        return read


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One stream serves all graphs, because the allocator and cuBLAS keep memory for each."""
    return torch.cuda.Stream()


@functools.cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """Graphs never run at once, so they share a pool of memory, which lives as long as this one."""
    return _capture(lambda: torch.zeros(1, device="cuda"), None)


def _capture(run: Callable[[], object], pool_owner: torch.cuda.CUDAGraph | None) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, leave the allocator's cache alone."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin(pool=pool_owner.pool() if pool_owner else None)
        try:
            run()
        finally:
            graph.capture_end()
    return graph
