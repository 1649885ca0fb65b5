"""AITER as a peer. Tenon's facade has AITER's signatures, so it stands in for the real one."""

import dataclasses
import importlib
import json
import sys
import types

import pytest
import torch

import tenon.aiter
from tenon.bench import _aiter, runner
from tenon.bench.target import Setup
from tenon.bench.targets import TARGETS
from tenon.cli import main
from tests.bench.test_runner import CEILINGS, LINEAR, MACHINE, PEER, SHAPES, WRONG, printed
from tests.bench.test_targets import SMALL_SHAPES, assert_check_tells_right_from_wrong


@pytest.fixture
def facade(monkeypatch):
    modules = types.SimpleNamespace(import_module=lambda name: importlib.import_module(f"tenon.{name}"))
    monkeypatch.setattr(_aiter, "importlib", modules)


@pytest.fixture
def dictated(monkeypatch):
    times = {"Tenon": 2e-6, "peer": 3e-6, "AITER": 5e-6}
    monkeypatch.setattr(
        runner, "measure", lambda contenders, _, **how: {name: times[name] for name in contenders}
    )


@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if target.aiter])
def test_the_call_fits_the_signature_and_is_checked(name, facade):
    assert_check_tells_right_from_wrong(TARGETS[name].aiter, SMALL_SHAPES[name])


def test_a_shape_that_aiter_gets_wrong_is_shown_and_fails_nothing(dictated):
    target = dataclasses.replace(LINEAR, cpu=Setup(SHAPES, PEER), aiter=WRONG)
    result = runner.run_target(target, dataclasses.replace(MACHINE, with_aiter=True), CEILINGS)
    assert (result.failed(), result.ratio, result.shapes[0].aiter) == (False, pytest.approx(1.5), None)
    lines = printed(result)
    assert "64 x 64 x 64 2.00 5.00 2.500" in lines
    assert lines[-1].startswith("No figure for 1 x 32 x 64: AITER: out is wrong")
    assert runner.run_target(target, MACHINE, CEILINGS).shapes[1].aiter is None


@pytest.mark.parametrize(("backend", "hopper", "fails"), [("hip", False, False), ("cuda", True, True)])
def test_a_peer_that_cannot_run_fails_only_where_it_is_known_to(backend, hopper, fails, dictated):
    def refuse(inputs):
        raise RuntimeError("no such kernel")

    target = dataclasses.replace(LINEAR, cpu=Setup(SHAPES, dataclasses.replace(PEER, bind=refuse)))
    machine = dataclasses.replace(MACHINE, backend=backend, has_floors=hopper)
    result = runner.run_target(target, machine, CEILINGS)
    assert (result.failed(), result.shapes[0].us) == (fails, 2)
    assert printed(result)[-1].endswith("peer: no such kernel")


@pytest.mark.parametrize(
    ("module", "reason"),
    [(None, "cannot be imported"), (tenon.aiter, "Tenon's facade"), (types.ModuleType("aiter"), "<module")],
)
def test_only_the_real_aiter_will_do(module, reason, monkeypatch, complaint):
    monkeypatch.setitem(sys.modules, "aiter", module)
    assert reason in complaint("bench", "--device", "cpu", "--aiter", "norm-small")


def test_the_command_times_an_installed_aiter(monkeypatch, tmp_path, short_runs):
    def rmsnorm2d_fwd_with_add(out, x, residual, total, weight, eps):
        torch.add(x, residual, out=total)
        out.copy_(torch.nn.functional.rms_norm(total.float(), weight.shape, weight.float(), eps))

    package = types.SimpleNamespace(rms_norm=torch.rms_norm, rmsnorm2d_fwd_with_add=rmsnorm2d_fwd_with_add)
    monkeypatch.setitem(sys.modules, "aiter", package)
    path = tmp_path / "out.json"
    assert main(["bench", "--device", "cpu", "--aiter", "norm-small", "--json", str(path)]) == 0
    [shape] = json.loads(path.read_text())["targets"]["norm-small"]["shapes"]
    assert shape["aiter"]["us"] > 0 and shape["unavailable"] == []
