"""Checks every step of a layer, then times each alone and the layer as a whole."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import tenon
from tenon.bench.ceilings import Ceilings
from tenon.bench.layers import Layer
from tenon.bench.layers.decoder import Decoder
from tenon.bench.layers.steps import Step
from tenon.bench.results import LayerResult, Timing
from tenon.bench.timing import Calls, measure, set_count


class _Done(NamedTuple):
    step: Step
    result: Any


def run_layer(layer: Layer, device: torch.device, ceilings: Ceilings) -> LayerResult:
    """Run a layer. A failure is recorded, not raised, and leaves it untimed."""
    result = LayerResult(layer.description, str(layer.sizes(device)))
    torch.manual_seed(0)
    try:
        decoders = [layer.draw(device)]
        passes = [_trace(decoders[0], check=True)]
        for _ in range(set_count(sum(done.step.stored_bytes() for done in passes[0]), device) - 1):
            decoders.append(layer.draw(device))
            passes.append(_trace(decoders[-1], check=False))

        operators = [_time_step(sets, device, ceilings) for sets in zip(*passes, strict=True)]
        moved = sum(operator.bytes for operator in operators)
        result.total = _time("whole layer", None, [d.forward for d in decoders], moved, device, ceilings)
        result.operators = operators
    except Exception as error:
        result.errors.append(str(error).strip() or type(error).__name__)
    return result


def _trace(decoder: Decoder, check: bool) -> list[_Done]:
    """Run the layer once, and keep each step with the inputs that the steps before gave it."""
    done: list[_Done] = []

    def do(step: Step) -> Any:
        try:
            done.append(_Done(step, step.run()))
            if check:
                step.check(done[-1].result)
        except Exception as error:
            raise RuntimeError(f"{step.name}: {error}") from error
        return done[-1].result

    decoder.forward(do)
    return done


def _time_step(sets: Sequence[_Done], device: torch.device, ceilings: Ceilings) -> Timing:
    """Alone, a step's weights would stay in L2, so it rotates over copies. All sets count equally."""
    steps = [done.step for done in sets]
    first = steps[0]
    if stored := first.stored_bytes():
        rounds = -(-set_count(stored, device) // len(steps))
        steps += [step.copy() for step in steps * (rounds - 1)]
    moved = round(statistics.mean(done.step.moved_bytes(done.result) for done in sets))
    kernel = tenon.plan(first.run).kernel if first.native else "PyTorch"
    return _time(first.name, kernel, [step.run for step in steps], moved, device, ceilings)


def _time(
    name: str, kernel: str | None, calls: Calls, moved: int, device: torch.device, ceilings: Ceilings
) -> Timing:
    seconds = measure({name: calls}, device)[name]
    return Timing(name, kernel, seconds * 1e6, moved, moved / seconds / ceilings.bytes_per_second)
