"""Runs a grid. A case draws its inputs once, checks every contender on them, and captures each graph once."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

import tenon
from tenon.bench.ceilings import Ceilings
from tenon.bench.grids.grid import Grid, Rival
from tenon.bench.peers import why_missing
from tenon.bench.results import Comparison, ShapeResult, TargetResult, WorstCase
from tenon.bench.runner import Machine, capturable, least_seconds, missing_note, record_time, recording
from tenon.bench.target import Shape
from tenon.bench.timing import Calls, measure, release_memory, set_count

_LAUNCH_SECONDS = 2e-6  # About the least that a kernel takes in a graph on an H100
_TENON = Rival[Any]("Tenon", lambda inputs: inputs.bind())


def run_grid(
    grid: Grid[Any, Any],
    machine: Machine,
    ceilings: Ceilings,
    seed: int,
    on_shape: Callable[[], None] = lambda: None,
) -> TargetResult:
    """Run each case of a grid, and call `on_shape` after it. Failures are recorded, not raised."""
    cases = grid.on(machine.device)
    missing = {peer.name: reason for peer in cases.peers if (reason := why_missing(peer.library))}
    peers = [peer for peer in cases.peers if peer.name not in missing]
    results = []
    for index, shape in enumerate(cases.shapes(seed)):
        result = ShapeResult(str(shape), drawn=index >= len(cases.fixed))
        result.unavailable += [missing_note(*item) for item in missing.items()]
        with recording(result, "timing"):
            contenders = _checked_contenders(grid, shape, peers, machine, result)
            if contenders:
                _time(contenders, shape, machine.device, ceilings, result)
            del contenders  # The next case's inputs take the place of these.
        results.append(result)
        on_shape()
    with contextlib.suppress(RuntimeError):  # A fault of the GPU is among the results already.
        release_memory()
    return _summarize(grid, machine, results)


def _checked_contenders(
    grid: Grid[Any, Any], shape: Shape, peers: Sequence[Rival[Any]], machine: Machine, result: ShapeResult
) -> dict[str, Calls]:
    """Return the calls of those whose result is right, or nothing if Tenon's is not."""
    torch.manual_seed(0)
    sets = grid.draw(shape, set_count(shape.work().read_bytes, machine.device), machine.device)
    judge = sets[0].judge if grid.in_place else functools.cache(sets[0].judge)
    contenders: dict[str, Calls] = {}
    outputs = []  # Were one freed, the next contender would find the right answer in its empty output.
    for who in (_TENON, *peers):
        optional = who is not _TENON and machine.peers_are_optional
        with recording(result, who.name, optional):
            check = judge()
            calls = [who.bind(inputs) for inputs in sets]
            if who is _TENON:
                result.kernel = tenon.plan(calls[0]).kernel
            outputs.append(calls[0]())
            check(outputs[-1], who.slack)
            contenders[who.name] = capturable(calls, machine.device) if optional else calls
        if not contenders:
            break
    return contenders


def _time(
    contenders: dict[str, Calls], shape: Shape, device: torch.device, ceilings: Ceilings, result: ShapeResult
) -> None:
    work = shape.work()
    estimate = least_seconds(work, ceilings) + _LAUNCH_SECONDS if device.type == "cuda" else None
    us = {name: seconds * 1e6 for name, seconds in measure(contenders, device, estimate).items()}
    ours = us.pop(_TENON.name)
    record_time(result, ours, work, ceilings)
    result.peers = [Comparison(name, theirs, theirs / ours) for name, theirs in us.items()]
    result.peer = min(result.peers, key=lambda peer: peer.us, default=None)


def _summarize(grid: Grid[Any, Any], machine: Machine, results: list[ShapeResult]) -> TargetResult:
    ratios = [(case.peer.ratio, case.shape) for case in results if case.peer]
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios) if ratios else None
    worst, worst_shape = min(ratios) if ratios else (None, None)
    floor, worst_floor = grid.floor if machine.has_floors else (None, None)
    goal, worst_goal = grid.goal if machine.has_floors else (None, None)
    complete, met = len(ratios) == len(results), None
    if machine.has_floors and complete and mean is not None and worst is not None:
        met = mean >= grid.floor.mean and worst >= grid.floor.worst
    return TargetResult(
        description=grid.description,
        peer=" or ".join(peer.name for peer in grid.on(machine.device).peers),
        ratio=mean,
        summary="geometric mean" + ("" if complete else f" of {len(ratios)} of {len(results)} cases"),
        floor=floor,
        goal=goal,
        floor_met=met,
        shapes=results,
        worst=WorstCase(worst_shape, worst, worst_floor, worst_goal),
    )
