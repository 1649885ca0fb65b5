"""The timing method, on a clock that only the calls advance."""

import itertools
import types
import weakref

import pytest
import torch

from tenon.bench import timing

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, log=[])

    def call(name, seconds):
        def run():
            clock.now += seconds() if callable(seconds) else seconds
            clock.log.append(name)

        return run

    clock.call = call
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.mark.parametrize(("input_bytes", "sets"), [(1000, 64), (29_360_128, 7), (10**8, 2), (2**30, 2)])
def test_gpu_inputs_rotate_over_200_mb_or_64_sets(input_bytes, sets):
    assert timing.set_count(input_bytes, GPU) == sets


def test_time_is_per_call_whatever_the_sets_and_passes(clock):
    seconds = timing.measure({"a": [clock.call("a", 1e-3)] * 3, "b": [clock.call("b", 5e-3)] * 2}, CPU)
    assert seconds == pytest.approx({"a": 1e-3, "b": 5e-3})


def test_time_is_the_median_of_seven_replays_after_warming_up(clock):
    durations = iter([50, 50, 50, 1, 90, 4, 2, 80, 3, 70])
    assert timing.measure({"a": [clock.call("a", durations.__next__)]}, CPU) == {"a": 4}
    assert list(durations) == []


def test_an_estimate_takes_the_place_of_the_trial(clock):
    seconds = timing.measure({"a": [clock.call("a", 0.25)] * 2}, CPU, estimate=4e-3)
    assert seconds == {"a": 0.25}
    assert len(clock.log) == 2 * 3 * (1 + timing.REPLAYS)  # Three passes are expected to fill 20 ms.


def test_a_brief_run_has_three_replays_a_quarter_as_long(clock):
    timing.measure({"a": [clock.call("a", 1)]}, CPU, estimate=1e-3, brief=True)
    assert len(clock.log) == 5 * (1 + 3)


def test_the_host_waits_for_a_gpu_only_between_replays_and_off_the_clock(clock, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", clock.call("|", 100))
    seconds = timing.measure({"a": [clock.call("a", 2**-11)] * 2}, GPU, on_host=True)
    assert seconds == {"a": 2**-11}
    assert "".join(clock.log).endswith("|aaaa" * timing.REPLAYS)


def test_contenders_take_turns_to_go_first(clock):
    timing.measure({name: [clock.call(name, 1)] for name in "ab"}, CPU)
    assert "".join(clock.log[-14:]) == "ab ba ab ba ab ba ab".replace(" ", "")


def test_outputs_live_until_their_next_turn(clock):
    outputs, alive = weakref.WeakSet(), []

    def call():
        clock.now += 1
        outputs.add(out := torch.empty(1))
        alive.append(len(outputs))
        return out

    timing.measure({"a": [call] * 5}, CPU)
    assert set(alive[-5 * timing.REPLAYS :]) == {6}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_a_graph_replays_every_set_equally_often():
    counters = [torch.zeros(1, device=GPU) for _ in range(3)]
    captured = itertools.count()

    def increment(counter):
        return lambda: (next(captured), counter.add_(1))

    seconds = timing.measure({"a": [increment(counter) for counter in counters]}, GPU)
    assert seconds["a"] > 0
    assert counters[1].item() == counters[2].item()
    assert sum(counter.item() for counter in counters) > 4 * next(captured)
