"""Takes one model's engines through the stages of a run, and records what they answer."""

import json
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tenon
from tenon._census import Census
from tenon._control import build_commit
from tenon.bench.serve import logprobs
from tenon.bench.serve.host import Host
from tenon.bench.serve.plan import Job, Settings, floor_and_goal
from tenon.bench.serve.process import Process, settle
from tenon.bench.serve.results import SIDES, Cell, EngineResult, Kernel, ModelResult, Side
from tenon.bench.serve.workloads import Decode, Mixed, Prefill, Task

ENGINE = [sys.executable, "-u", "-m", "tenon.bench.serve.engine"]

_LEAD_IN = -2  # A turn that is not timed. Without it, the first side would have a cooler GPU to itself.
# Rounds go on while any pair allows it: fewer than so many, in under so many seconds of a side. A long round
# is already the mean of many steps, and a short one can fall wholly in a slow spell of the host.
_ROUND_LIMITS = (3, 5.0), (12, 1.5)
_STEADY = 1.05  # The most by which the ratios of two halves of the rounds may differ without a note
_CENSUS_STEPS = 16
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # The plugin's table is logged at this level.
    "VLLM_CONFIGURE_LOGGING": "1",
    "VLLM_LOGGING_LEVEL": "INFO",
    # No usage statistics, and no socket beyond this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class Comparison:
    """`changed` is called with a line of progress whenever `result` has gained something.

    A failure of either engine stops both, and the stages that are left then do nothing.
    """

    def __init__(
        self, job: Job, settings: Settings, host: Host, folder: Path, changed: Callable[[str], None]
    ) -> None:
        self._job, self._settings, self._folder = job, settings, folder
        self._changed: Callable[[str], None] = lambda text: changed(f"{job.model.name}: {text}")
        self._scores: dict[Side, logprobs.Scores] = {}
        self.engines: dict[Side, Process] = {}
        self.result = _empty_result(job, settings, host)
        self._cells = dict(zip(job.workload.tasks(), self.result.cells, strict=True))

    def start(self, side: Side, among: int) -> Process:
        """Start an engine, which will go on to run every workload untimed."""
        log, failed = self._folder / f"{side}.log", partial(self._fail, side)
        folder = self._model_folder()
        engine = Process(ENGINE, _environment(side, self._settings), log, self._settings.timeout, failed)
        self.engines[side] = engine
        engine.call("start", str(folder), self._job.options, then=partial(self._started, side, among))
        self._changed(f"{side} is starting; its log is {log}")
        return engine

    def time(self) -> None:
        """Time each workload, on one engine at a time."""
        for task, cell in self._cells.items():
            if not self._all_hold(task):
                continue
            self._fill_prefix_cache(task)
            for side in list(self.engines) if isinstance(task, Prefill) else ():
                self._ask(side, "time", task.batches(_LEAD_IN), then=lambda _: None)
            turn = 0
            while self.engines and self._wants_round(cell, turn):
                turn += 1
                for side in list(self.engines)[:: 1 if turn % 2 else -1]:
                    self._ask(side, "time", task.batches(turn), then=partial(self._timed, side, task))
            if self.engines:
                self.result.notes += _unsteadiness(task, cell)
                self._changed(_summary(cell))
        for side in list(self.engines):
            self._ask(side, "peak_bytes", then=partial(setattr, self.result.engines[side], "peak_bytes"))

    def score(self) -> None:
        """Ask for log-probabilities, without waiting for them."""
        if "logprobs" not in self._job.workload.skip:
            for side, engine in self.engines.items():
                engine.call("score", self._job.workload.scored(), then=partial(self._scored, side))

    def take_census(self) -> None:
        for task in self._cells:
            if isinstance(task, Mixed) or not self._all_hold(task):
                continue
            self._fill_prefix_cache(task)
            if isinstance(task, Decode):
                steps = min(task.steps, _CENSUS_STEPS)
                batches = [task.answers(2), task.answers(2 + steps)]
            else:
                steps, batches = 1, task.batches(-1)
            for side in list(self.engines):
                self._ask(side, "census", batches, then=partial(self._counted, side, task, steps))

    def finish(self) -> None:
        self.engines = {}
        self.result.complete = self.result.error is None and len(self.result.engines) == len(SIDES)

    def _ask(self, side: Side, method: str, *arguments: object, then: Callable[[Any], None]) -> None:
        if engine := self.engines.get(side):
            engine.call(method, *arguments, then=then)
            settle([engine])

    def _model_folder(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._job.model.folder:
            return self._job.model.folder
        folder = self._folder / "model"
        if not self.engines:
            folder.mkdir(exist_ok=True)
            (folder / "config.json").write_text(json.dumps(self._job.model.config))
        return folder.resolve()

    def _holds(self, side: Side, task: Task) -> bool:
        """In a cache that is too small, requests would wait, and the batch would not be the one named."""
        capacity = self.result.engines[side].cache_tokens
        return capacity is None or self._job.fits(task, capacity)

    def _all_hold(self, task: Task) -> bool:
        return all(self._holds(side, task) for side in self.engines)

    def _fill_prefix_cache(self, task: Task) -> None:
        if isinstance(task, Decode):
            for engine in self.engines.values():
                engine.call("time", [task.answers(1)])
            settle(self.engines.values())

    def _wants_round(self, cell: Cell, done: int) -> bool:
        if self._settings.rounds:
            return done < self._settings.rounds
        if earlier := [rounds for side, rounds in cell.seconds.items() if side not in self.engines]:
            return done < len(earlier[0])
        spent = max((sum(map(sum, rounds)) for rounds in cell.seconds.values()), default=0)
        return any(done < rounds and spent < seconds for rounds, seconds in _ROUND_LIMITS)

    def _started(self, side: Side, among: int, facts: dict[str, Any]) -> None:
        if side == "tenon" and not facts["table"]:
            self._fail(side, "vLLM did not load Tenon's plugin, or the plugin did not see the model")
            return
        self.result.versions["vllm"] = facts["vllm"]
        self.result.plugin_table = facts["table"] or self.result.plugin_table
        self.result.engines[side] = EngineResult(
            facts["seconds"], among, facts["cache_tokens"], facts["weight_bytes"]
        )
        # The decodes come last, and so are still in the prefix cache when they are timed.
        for task in reversed(self._cells):
            if self._holds(side, task):
                self.engines[side].call("time", task.batches(0), then=partial(self._warmed, side, task))
            else:
                self.result.notes.append(f"No {task.name}: the {side} engine's KV cache is too small for it.")
        self._changed(f"{side} started in {facts['seconds']:.0f} s")

    def _warmed(self, side: Side, task: Task, seconds: list[float]) -> None:
        if isinstance(task, Mixed) or not self.engines[side].pending:
            self._changed(f"{side} has warmed up {'for mixed' if self.engines[side].pending else 'fully'}")

    def _timed(self, side: Side, task: Task, seconds: list[float]) -> None:
        cell = self._cells[task]
        cell.seconds.setdefault(side, []).append(seconds)
        cell.set_figure(side, task.figure(cell.seconds[side]))

    def _scored(self, side: Side, scores: logprobs.Scores) -> None:
        self._scores[side] = scores
        if len(self._scores) == len(SIDES):
            try:
                self.result.logprobs = logprobs.compare(self._scores["stock"], self._scores["tenon"])
            except ValueError as error:
                self.result.notes.append(f"Log-probabilities are not compared: {error}.")
            except ArithmeticError as error:
                self.result.error = str(error)
        self._changed(f"{side} has given its log-probabilities")

    def _counted(self, side: Side, task: Task, steps: int, censuses: list[Census]) -> None:
        self._cells[task].census[side] = kernels_per_step(*censuses, steps=steps)
        self._changed(f"{side} has given its census of {task.name}")

    def _fail(self, side: Side, cause: str) -> None:
        hint = "; `--alone` gives each engine the whole device" if self._ran_out_of_memory(cause) else ""
        log = self.engines[side].log
        self.result.error = f"the {side} engine failed: {cause.rstrip('.')}{hint}. Its log is {log}"
        for engine in self.engines.values():
            engine.stop()
        self.engines = {}
        self._changed(self.result.error)

    def _ran_out_of_memory(self, cause: str) -> bool:
        return self._job.pair_bytes is not None and bool(re.search(r"out of memory|KV cache", cause))


def kernels_per_step(*censuses: Census, steps: int) -> list[Kernel]:
    """Return what the last census has beyond the one before it, if any, the longest first."""
    *_, before, after = {}, *censuses
    kernels = []
    for name, (calls, seconds) in after.items():
        calls_before, seconds_before = before.get(name, (0, 0.0))
        if calls > calls_before:
            us = max(0.0, seconds - seconds_before) * 1e6
            kernels.append(Kernel(name, (calls - calls_before) / steps, us / steps))
    return sorted(kernels, key=lambda kernel: -kernel.us)


def _unsteadiness(task: Task, cell: Cell) -> list[str]:
    """The best round hides a slow spell of the host only if it has an equal, so find the ratio twice."""
    if cell.ratio is None or min(map(len, cell.seconds.values())) < 2:
        return []
    ratios = []
    for first in (0, 1):
        half = Cell(cell.name, cell.unit)
        for side in SIDES:
            half.set_figure(side, task.figure(cell.seconds[side][first::2]))
        ratios.append(half.ratio or 0)
    if 0 < max(ratios) <= _STEADY * min(ratios):
        return []
    odd, even = (f"{ratio:.2f}" if ratio else "no ratio" for ratio in ratios)
    return [f"Unsteady {cell.name}: odd rounds give {odd}, and even ones {even}; try more `--rounds`."]


def _environment(side: Side, settings: Settings) -> dict[str, str]:
    on = side == "tenon"
    switches = {
        "VLLM_USE_TENON": str(int(on)),
        "VLLM_TENON_DISABLE": ",".join(settings.disable) if on else "",
        "VLLM_TENON_ENABLE": ",".join(settings.enable) if on else "",
    }
    return {**os.environ, **_ENVIRONMENT, **switches}


def _empty_result(job: Job, settings: Settings, host: Host) -> ModelResult:
    model, cells = job.model, []
    for task in job.workload.tasks():
        floor, goal = floor_and_goal(job, task.name, host)
        cells.append(Cell(task.name, task.unit, floor=floor, goal=goal))
    notes = []
    if job.workload != settings.workload:
        notes.append(f"The workloads are cut to the context of {job.options['max_model_len']:,} tokens.")
    return ModelResult(
        name=model.name,
        description=model.built_in.description if model.built_in else "",
        seeded=model.seeded,
        card=host.card,
        versions={"tenon": tenon.__version__, "commit": build_commit(), "torch": str(torch.__version__)},
        workload=job.workload,
        options={key: value for key, value in job.options.items() if key != "hf_token"},
        disabled=list(settings.disable),
        enabled=list(settings.enable),
        cells=cells,
        notes=notes,
    )


def _summary(cell: Cell) -> str:
    figures = [f"{side} {figure:,.2f} {cell.unit}" for side in SIDES if (figure := getattr(cell, side))]
    return ", ".join([cell.name, *figures]) + (f", ratio {cell.ratio:.2f}" if cell.ratio else "")
