"""Runs named targets and grids by name, and outlives a fault of the GPU."""

import dataclasses
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

import tenon
from tenon.bench.peers import vllm_version
from tenon.bench.results import Report, SweepResult, TargetResult
from tenon.bench.runner import Machine, run_target
from tenon.bench.sweep import run_sweep
from tenon.bench.target import Grid, Target
from tenon.bench.targets import GRIDS, TARGETS


def find(name: str) -> Target | Grid:
    return GRIDS.get(name) or TARGETS[name]


def workers(count: int) -> ProcessPoolExecutor:
    """Return fresh processes: a forked one could not use the GPU."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


@dataclasses.dataclass
class Suite:
    """Adds targets to a report, or with `sweep` their sweeps.

    After a fault such as an illegal address, CUDA fails every call of the process. That costs the rest of the
    target; the next ones run in a worker, which is replaced in its turn.
    """

    machine: Machine
    report: Report
    sweep: bool = False
    _worker: ProcessPoolExecutor | None = None

    def run(self, name: str, on_shape: Callable[[], None]) -> TargetResult | SweepResult:
        arguments = name, self.machine, self.report, self.sweep
        if self._worker:
            result, vllm, healthy = self._worker.submit(_run, *arguments).result()
        else:
            result, vllm, healthy = _run(*arguments, on_shape)
        if not healthy:
            self.close()
            self._worker = workers(1)
        if isinstance(result, SweepResult):
            self.report.sweeps[name] = result
        else:
            self.report.targets[name], self.report.vllm = result, vllm or self.report.vllm
        return result

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown()


def _run(
    name: str, machine: Machine, report: Report, sweep: bool, on_shape: Callable[[], None] = lambda: None
) -> tuple[TargetResult | SweepResult, str | None, bool]:
    """Return the result, the release of vLLM if it was used, and whether the device still works."""
    start = time.perf_counter()
    result: TargetResult | SweepResult
    with tenon.force(kernel=report.forced_kernel):
        if sweep:
            result = run_sweep(find(name), machine.device, report.ceilings, report.seed, on_shape)
        else:
            result = run_target(find(name), machine, report.ceilings, report.seed, on_shape)
    result.seconds = time.perf_counter() - start
    return result, vllm_version(), _is_healthy(machine.device)


def _is_healthy(device: torch.device) -> bool:
    try:
        torch.randn(1, device=device).item()
    except RuntimeError:
        return False
    return True
