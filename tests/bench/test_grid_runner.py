"""A grid's ratios, floors and failures, and the processes around a run. The times are dictated."""

import dataclasses
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tenon.bench import precompile, runner, suite
from tenon.bench.results import Report
from tenon.bench.target import Cases, Peer, Ratios
from tenon.bench.targets import GRIDS
from tenon.bench.targets.gemm import Product
from tests.bench.test_runner import CEILINGS, MACHINE, printed

BF16 = GRIDS["bf16-grid"]
EAGER = BF16.cpu.peers[0].bind
FIXED, DRAWN = [Product(1, 32, 64), Product(2, 32, 64)], Product(3, 32, 64)
A, B = Peer("A", EAGER), Peer("B", EAGER)


def grid(*peers, **changes):
    return dataclasses.replace(BF16, cpu=Cases(FIXED, lambda _: DRAWN, peers), **changes)


@pytest.fixture(autouse=True)
def dictated(monkeypatch):
    """Tenon takes 2 us on each case; A takes 1, 8 and 64 us, and B 16 us."""

    def measure(contenders, device, estimate):
        us = {"Tenon": 2, "A": 8 ** (len(contenders["Tenon"][0]()) - 1), "B": 16}
        return {name: 1e-6 * us[name] for name in contenders}

    monkeypatch.setattr(runner, "measure", measure)


def run(*peers, **changes):
    return runner.run_target(grid(*peers, **changes), MACHINE, CEILINGS, 0)


def report(**targets):
    return Report("commit", "card", "cpu", "torch", None, CEILINGS, targets=targets)


def wrong_at_two_rows(call):
    return lambda: EAGER(call)() * (1.1 if len(call["x"]) == 2 else 1)


def test_each_case_is_compared_with_its_fastest_peer_which_is_named():
    result = run(A, B)
    assert [(case.peer.name, case.drawn) for case in result.shapes] == [
        ("A", False),
        ("A", False),
        ("B", True),
    ]
    assert [peer.ratio for peer in result.shapes[2].peers] == pytest.approx([32, 8])
    assert (result.peer, result.worst.shape) == ("A or B", "1 x 32 x 64")
    lines = printed(result, report(grid=result))
    assert "3 x 32 x 64 * cpu.linear 2.00 0% 16.0 8.000 B" in lines
    assert "grid 1 x 32 x 64 0.500 0.92 1.00 2.520 1.05 1.20 BELOW FLOOR" in lines


@pytest.mark.parametrize(
    ("mean", "worst", "met"), [(3.9, 0.49, True), (4.1, 0.49, False), (3.9, 0.51, False)]
)
def test_both_floors_must_be_met(mean, worst, met):
    result = run(A, floor=Ratios(mean, worst))
    assert (result.floor, result.worst.floor, result.floor_met) == (mean, worst, met)


def test_a_wrong_peer_costs_its_case_and_the_verdict_but_not_the_figures():
    result = run(Peer("A", wrong_at_two_rows), floor=Ratios(0.1, 0.1))
    assert (result.shapes[1].us, result.shapes[1].peer) == (2, None)
    assert (result.ratio, result.floor_met, result.failed()) == (pytest.approx(4), None, True)
    lines = printed(result, report(grid=result))
    assert "grid has only the geometric mean of 2 of 3 cases." in lines
    assert any(line.startswith("FAILED 2 x 32 x 64: A: out is wrong") for line in lines)
    assert not run(Peer("A", wrong_at_two_rows, slack=6)).failed()


def test_a_peer_sits_out_a_shape_that_it_never_takes():
    result = run(A, Peer("B", wrong_at_two_rows, takes=lambda shape: shape.m != 2))
    assert [[peer.name for peer in case.peers] for case in result.shapes] == [["A", "B"], ["A"], ["A", "B"]]
    assert not result.failed()


def test_nothing_is_timed_where_tenon_is_wrong(monkeypatch):
    monkeypatch.setattr(runner, "TENON", Peer("Tenon", wrong_at_two_rows))
    monkeypatch.setattr("tenon.plan", lambda _: type("Plan", (), {"kernel": "k"}))
    result = run(A)
    assert [case.us for case in result.shapes] == [2, None, 2]
    assert result.shapes[1].errors[0].startswith("Tenon: out is wrong")


def test_without_vllm_tenon_is_timed_and_the_peer_is_said_to_be_missing(monkeypatch, forget_peers):
    class NoVllm:
        def find_spec(self, name, *_):
            if name == "vllm":
                raise ModuleNotFoundError(name=name)

    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.setattr(sys, "meta_path", [NoVllm(), *sys.meta_path])
    result = run(*GRIDS["fp8-grid"].gpu.peers)
    assert ([case.us for case in result.shapes], result.ratio, result.failed()) == ([2, 2, 2], None, False)
    lines = printed(result, report(grid=result))
    assert "No figure for 1 x 32 x 64 and 2 more: vLLM's CUTLASS is missing: vLLM is not installed" in lines
    assert "grid - - 0.92 1.00 - 1.05 1.20 peer missing" in lines


@pytest.fixture
def pools(monkeypatch):
    """A thread stands for the workers, and what they are given and return must survive pickling."""
    started = []

    class Pool(ThreadPoolExecutor):
        def __init__(self, count):
            super().__init__(1)
            started.append(count)

        def submit(self, *call):
            function, *arguments = pickle.loads(pickle.dumps(call))
            return super().submit(lambda: pickle.loads(pickle.dumps(function(*arguments))))

    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    for module in (suite, precompile):
        monkeypatch.setattr(module, "workers", Pool)
    return started


def test_after_a_fault_of_the_device_targets_run_in_a_fresh_process(monkeypatch, pools):
    health = iter([True, False, True, False, True])
    monkeypatch.setattr(suite, "_is_healthy", lambda _: next(health))
    monkeypatch.setitem(GRIDS, "bf16-grid", grid(A))
    running, started = suite.Suite(MACHINE, report()), []
    for _ in range(5):
        assert running.run("bf16-grid", lambda: None).ratio == pytest.approx(4)
        started.append(len(pools))
    running.close()
    assert started == [0, 1, 1, 2, 2]


def test_precompiling_calls_each_compiling_peer_once_a_shape_and_reports_failures(monkeypatch, pools):
    called = []

    def note(call):
        return lambda: called.append(len(call["x"]))

    def refuse(call):
        raise RuntimeError("no nvcc\nmore detail")

    peers = Peer("A", note, compiles=True), Peer("B", note), Peer("C", refuse, compiles=True)
    monkeypatch.setitem(GRIDS, "bf16-grid", grid(*peers))
    assert precompile.precompile(["norm-small", "bf16-grid"], MACHINE, 0, 3) == ["bf16-grid, C: no nvcc"]
    assert (called, pools) == ([1, 2, 3], [3])
