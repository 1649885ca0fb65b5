"""Ratios, floors and failures. The operators run; their times are dictated."""

import dataclasses
import importlib
import io

import pytest
import torch
from rich.console import Console

import tenon
from tenon.bench import runner, table
from tenon.bench.ceilings import Ceilings
from tenon.bench.results import Comparison
from tenon.bench.target import Peer, Reading, Setup, calling
from tenon.bench.targets import TARGETS
from tenon.bench.targets.gemm import Product

CEILINGS = Ceilings(bytes_per_second=1e12, flops_per_second=1e13)
MACHINE = runner.Machine(torch.device("cpu"), "cpu", "Card A", has_floors=True)
SHAPES = [Product(1, 32, 64), Product(64, 64, 64)]
LINEAR = TARGETS["linear-decode"]
PEER = Peer("peer", LINEAR.cpu.peer.bind)
ABSENT = Peer("absent", PEER.bind, library=lambda: importlib.import_module("no_such_module"))
WRONG = Peer("peer", calling(lambda x, weight: tenon.linear(x, weight) * (1.1 if len(x) == 1 else 1)))


@pytest.fixture
def run(monkeypatch):
    """Run linear on SHAPES. Tenon takes 2 us on each, and the peer 1 us and then 16 us."""
    peer_us = iter([1, 16])

    def measure(contenders, device, on_host):
        return {name: 1e-6 * (2 if name == "Tenon" else next(peer_us)) for name in contenders}

    def run(peer=PEER, extra=None, machine=MACHINE, **changes):
        target = dataclasses.replace(LINEAR, cpu=Setup(SHAPES, peer, extra), **changes)
        return runner.run_target(target, machine, CEILINGS)

    monkeypatch.setattr(runner, "measure", measure)
    return run


def printed(result, report=None):
    """Return the lines of a target's table and of a report's summary, with single spaces."""
    console = Console(file=io.StringIO(), width=100, markup=False)
    table.print_target(console, "target", result)
    if report:
        table.print_summary(console, report)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


@pytest.mark.parametrize(("floor", "met"), [(1.99, True), (2.01, False)])
def test_the_ratio_is_the_geometric_mean_of_peer_time_over_ours(run, floor, met):
    result = run(floor=floor)
    assert [shape.peer.ratio for shape in result.shapes] == pytest.approx([0.5, 8])
    assert result.ratio == pytest.approx(2)
    assert (result.floor_met, result.failed()) == (met, False)


def test_floors_apply_only_where_they_were_set(run):
    result = run(machine=dataclasses.replace(MACHINE, has_floors=False))
    assert (result.floor, result.goal, result.floor_met) == (None, None, None)


def test_a_target_may_have_no_floor(run):
    result = run(floor=None)
    assert (result.ratio, result.floor, result.floor_met) == (pytest.approx(2), None, None)


def test_reading_takes_its_time_from_the_memory_ceiling(run):
    result = run(Reading("reading", lambda shape: shape.m * 10**6))
    assert [x for shape in result.shapes for x in (shape.peer.us, shape.peer.ratio)] == pytest.approx(
        [1, 0.5, 64, 32]
    )
    assert result.peer == "reading"


def test_a_shape_is_rated_against_the_ceiling_that_binds_it(run):
    thin, square = run().shapes
    assert (thin.kernel, thin.unit, square.unit) == ("cpu.linear", "TB/s", "TFLOP/s")
    assert (thin.rate, thin.share) == pytest.approx((4288 / 2e6, 4288 / 2e6))
    assert (square.rate, square.share) == pytest.approx((64**3 / 1e6, 64**3 / 1e7))


def test_a_cliff_is_the_worst_shape_per_byte_or_flop(run):
    result = run(dataclasses.replace(PEER, shape=lambda shape: shape._replace(n=2 * shape.n)), cliff=True)
    assert [shape.peer.ratio for shape in result.shapes] == pytest.approx([0.5 * 4288 / 8448, 4])
    assert result.ratio == result.shapes[0].peer.ratio


def test_a_wrong_result_is_not_timed_and_the_next_shape_is(run, monkeypatch):
    monkeypatch.setattr(runner, "TENON", Peer("Tenon", WRONG.bind))
    result = run()
    wrong, right = result.shapes
    assert (wrong.us, right.us, result.ratio, result.floor_met) == (None, 2, None, None)
    assert (wrong.kernel, result.failed()) == ("cpu.linear", True)
    assert printed(result)[-1].startswith("FAILED 1 x 32 x 64: Tenon: out is wrong: ")


def test_a_wrong_peer_gives_no_ratio_but_our_time_stands(run):
    result = run(WRONG)
    first = result.shapes[0]
    assert (first.us, first.peer, result.ratio) == (2, None, None)
    assert first.errors[0].startswith("peer: out is wrong")


def test_a_missing_peer_is_noted_once_and_fails_nothing(run):
    alone = run(ABSENT)
    assert (alone.shapes[0].us, alone.ratio, alone.floor_met, alone.failed()) == (2, None, None, False)
    note = "No figure for 1 x 32 x 64 and 1 more: absent is missing: No module named 'no_such_module'"
    assert printed(alone)[-1] == note
    assert run(extra=ABSENT).ratio == pytest.approx(2)


def test_the_widest_row_fits_100_columns(run):
    result = run()
    [shape] = result.shapes = result.shapes[:1]
    shape.extra = Comparison("FlashAttention-3", 6, 3)
    shape.shape, shape.kernel, shape.rate, shape.unit = (
        "256 x 1024",
        "hopper.attention_tiled",
        650,
        "TFLOP/s",
    )
    shape.us = shape.peer.us = shape.extra.us = 123456
    [row] = [line for line in printed(result) if line.startswith(shape.shape)]
    assert row.endswith("hopper.attention_tiled 123456 650 TFLOP/s 0% 123456 0.500 123456 3.000")
