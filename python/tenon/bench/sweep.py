"""Times every configuration that can run a case, to show how far the chosen one is from the best."""

import functools
import statistics
from collections.abc import Callable

import torch

import tenon
from tenon._testing.call import Call
from tenon.bench.ceilings import Ceilings
from tenon.bench.results import SweepResult, SweptCase, Trial
from tenon.bench.runner import Case, low_estimate, recording
from tenon.bench.target import Grid, Peer, Run, Shape, Target, as_given
from tenon.bench.timing import Calls, measure, release_memory, time_once

# A configuration that suits other shapes can take a hundred times as long as the best. One that takes this
# long, and twice the best, is timed by one call, to which launching and waiting add up to a tenth.
_SLOW_SECONDS = 5e-4


def run_sweep(
    target: Target | Grid,
    device: torch.device,
    ceilings: Ceilings,
    seed: int,
    on_shape: Callable[[], None] = lambda: None,
) -> SweepResult:
    """Sweep each case, and call `on_shape` after it. Failures are recorded, not raised."""
    cases = []
    for shape in target.on(device).shapes(seed):
        cases.append(case := SweptCase(target.label(shape)))
        with recording(case.errors, "Tenon"):
            _time(_check(target, shape, device, case), device, low_estimate(shape, device, ceilings), case)
        on_shape()
    release_memory()
    ratios = [(case.ratio, case.shape) for case in cases if case.ratio]
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios) if ratios else None
    worst, worst_shape = max(ratios) if ratios else (None, None)
    return SweepResult(target.description, mean, worst, worst_shape, cases)


def _check(target: Target | Grid, shape: Shape, device: torch.device, result: SweptCase) -> dict[int, Calls]:
    """List the trials, and return by their number the calls of those whose result is right."""
    torch.manual_seed(0)
    case, contenders = Case(target, shape, device), {}
    for number, configuration in enumerate(case.plan().configurations):
        result.trials.append(trial := Trial(*configuration))
        with recording(result.errors, str(trial)):
            contenders[number] = case.checked(Peer(str(trial), functools.partial(_forced, configuration)))
    return contenders


def _forced(configuration: tenon.Step, call: Call) -> Run:
    unforced, settings = as_given(call), configuration._asdict()

    def run() -> object:
        with tenon.force(**settings):
            return unforced()

    return run


def _time(
    contenders: dict[int, Calls], device: torch.device, estimate: float | None, result: SweptCase
) -> None:
    if not contenders:
        return
    once = {number: time_once(calls[0], device) for number, calls in contenders.items()}
    limit = max(_SLOW_SECONDS, 2 * min(once.values()))
    # All rotate over the same outputs, or dozens of graphs would each hold their own.
    outputs: dict[int, object] = {}

    def store(index: int, call: Run) -> None:
        outputs[index] = call()

    close = {
        number: [functools.partial(store, *each) for each in enumerate(calls)]
        for number, calls in contenders.items()
        if number == 0 or once[number] <= limit
    }
    seconds = once | measure(close, device, estimate, brief=True)
    for number, each in seconds.items():
        result.trials[number].us, result.trials[number].rough = each * 1e6, number not in close
    result.best = min(seconds, key=seconds.__getitem__)
    if 0 in seconds:
        result.ratio = seconds[0] / seconds[result.best]
