"""`tenon bench --sweep`. Where a stand-in gives the configurations, their times are dictated too."""

import contextlib
import dataclasses
import json
import types

import pytest
import torch

import tenon
from tenon._control import count_calls
from tenon.bench import sweep, timing
from tenon.bench.target import Setup, as_given, draw
from tenon.bench.targets import TARGETS
from tenon.bench.targets.gemm import Product
from tenon.cli import main
from tests.bench.test_runner import CEILINGS

CPU = torch.device("cpu")
LINEAR = dataclasses.replace(
    TARGETS["linear-decode"],
    cpu=Setup([Product(1, 32, 64), Product(2, 32, 64)], TARGETS["linear-decode"].cpu.peer),
)


@pytest.fixture
def device(monkeypatch, short_runs):
    """A linear layer with four splits to choose from, whose `us[splits]` has a time for each M."""
    device = types.SimpleNamespace(now=0.0, splits=None, calls=[], wrong=None)
    device.us = {1: (100, 800), 2: (200, 200), 3: (400, 400), 4: (9000, 9000)}

    @contextlib.contextmanager
    def force(splits=None, **others):
        device.splits = splits
        yield
        device.splits = None

    def linear(x, weight, bias, layout, out=None):
        device.calls.append(device.splits)
        device.now += 1e-6 * device.us[device.splits][len(x) - 1]
        return x @ weight.T * (1.1 if device.splits == device.wrong else 1)

    plan = types.SimpleNamespace(
        configurations=[tenon.Step("k", (64, 128), 2, 4, splits) for splits in device.us]
    )
    for name, stand_in in {"force": force, "linear": linear, "plan": lambda _: plan}.items():
        monkeypatch.setattr(tenon, name, stand_in)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: device.now))
    monkeypatch.setitem(TARGETS, "linear-decode", LINEAR)
    return device


def test_the_chosen_configuration_is_compared_with_the_best(device, monkeypatch, tmp_path, capsys):
    path = tmp_path / "out.json"
    monkeypatch.setattr("tenon.cli.bench.measure_ceilings", lambda _: CEILINGS)
    assert main(["bench", "--device", "cpu", "--sweep", "linear-decode", "--json", str(path)]) == 0
    result = json.loads(path.read_text())["sweeps"]["linear-decode"]
    assert (result["mean"], result["worst"]) == pytest.approx((2, 4))
    assert [case["best"] for case in result["cases"]] == [0, 1]
    trials = result["cases"][1]["trials"]
    assert [trial.pop("us") for trial in trials] == pytest.approx([800, 200, 400, 9000])
    assert trials[1] == tenon.Step("k", [64, 128], 2, 4, 2)._asdict() | {"rough": False}
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "2 x 32 x 64 k 64x128 c2 s4 64x128 c2 s4 /2 4 800 4.000" in lines
    assert any(line.startswith("linear-decode 2 x 32 x 64 4.000 2.000 1 of 2") for line in lines)


def test_each_configuration_of_a_back_end_runs_and_is_timed(target, monkeypatch):
    monkeypatch.setitem(timing._LIMITS, "cpu", timing._Limits(1, 2, 1, 1e-9))
    shape = Product(2, 64, 512)
    setup = dataclasses.replace(LINEAR.cpu, fixed=[shape])
    with target.force(), count_calls() as counts:
        plan = tenon.plan(as_given(draw(shape, target.device)))
        [case] = sweep.run_sweep(
            dataclasses.replace(LINEAR, cpu=setup, gpu=setup), target.device, CEILINGS, 0
        ).cases
    assert [dataclasses.astuple(trial)[:5] for trial in case.trials] == list(plan.configurations)
    assert (case.errors, set(counts)) == ([], set(plan.candidates))
    assert case.ratio == pytest.approx(case.trials[0].us / min(trial.us for trial in case.trials))


def test_a_slow_configuration_is_called_only_to_check_it_and_to_time_it_once(device):
    result = sweep.run_sweep(LINEAR, CPU, CEILINGS, 0)
    assert [trial.rough for trial in result.cases[1].trials] == [False, False, False, True]
    assert device.calls.count(4) == 2 * len(result.cases)


@pytest.mark.parametrize(("splits", "ratio"), [(2, 2), (1, None)])
def test_a_wrong_configuration_is_named_and_not_timed(device, splits, ratio):
    device.wrong = splits
    result = sweep.run_sweep(LINEAR, CPU, CEILINGS, 0)
    case = result.cases[1]
    assert (result.failed(), case.ratio, case.trials[splits - 1].us) == (True, pytest.approx(ratio), None)
    [error] = case.errors
    assert error.startswith(f"{case.trials[splits - 1]}: out is wrong")
