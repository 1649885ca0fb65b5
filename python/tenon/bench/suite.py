"""Runs named targets and grids by name, and outlives a fault of the GPU."""

import dataclasses
import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

import tenon
from tenon.bench.grids import GRIDS
from tenon.bench.grids.runner import run_grid
from tenon.bench.peers import vllm_version
from tenon.bench.results import Report, TargetResult
from tenon.bench.runner import Machine, run_target
from tenon.bench.target import Shape
from tenon.bench.targets import TARGETS


def shapes_of(name: str, machine: Machine, seed: int) -> Sequence[Shape]:
    """Return the shapes that a named target or a grid has on this machine."""
    if name in GRIDS:
        return GRIDS[name].on(machine.device).shapes(seed)
    return machine.setup(TARGETS[name]).shapes


def workers(count: int) -> ProcessPoolExecutor:
    """Return fresh processes: a forked one could not use the GPU."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


@dataclasses.dataclass
class Suite:
    """Adds targets to a report.

    After a fault such as an illegal address, CUDA fails every call of the process. That costs the rest of the
    target; the next ones run in a worker, which is replaced in its turn.
    """

    machine: Machine
    report: Report
    _worker: ProcessPoolExecutor | None = None

    def run(self, name: str, on_shape: Callable[[], None]) -> TargetResult:
        if self._worker:
            result, vllm, healthy = self._worker.submit(_run, name, self.machine, self.report).result()
        else:
            result, vllm, healthy = _run(name, self.machine, self.report, on_shape)
        if not healthy:
            self.close()
            self._worker = workers(1)
        self.report.targets[name], self.report.vllm = result, vllm or self.report.vllm
        return result

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown()


def _run(
    name: str, machine: Machine, report: Report, on_shape: Callable[[], None] = lambda: None
) -> tuple[TargetResult, str | None, bool]:
    """Return the result, the release of vLLM if it was used, and whether the device still works."""
    start = time.perf_counter()
    with tenon.force(kernel=report.forced_kernel):
        if name in GRIDS:
            result = run_grid(GRIDS[name], machine, report.ceilings, report.seed, on_shape)
        else:
            result = run_target(TARGETS[name], machine, report.ceilings, on_shape)
    result.seconds = time.perf_counter() - start
    return result, vllm_version(), _is_healthy(machine.device)


def _is_healthy(device: torch.device) -> bool:
    try:
        torch.randn(1, device=device).item()
    except RuntimeError:
        return False
    return True
