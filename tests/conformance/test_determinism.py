"""The same input gives the same bits, whatever the workspace held and whichever thread calls."""

import concurrent.futures

import pytest

from tenon._testing.memory import Mirror
from tests.support.samples import SAMPLES, labelled

SMALL, FULL_SIZE = labelled("splits"), labelled("full_size")


@pytest.mark.parametrize("name", SMALL)
def test_the_workspace_may_hold_anything(target, name):
    call = SMALL[name](target.fp8_type)
    for kernel in target.candidates(call):
        again = target.as_repeated(call, kernel)
        for byte in (0x00, 0x01, 0x7F):
            assert again.faults(target.run(call, kernel, byte)) == [], kernel


@pytest.mark.parametrize("name", SMALL)
def test_repeated_runs(target, name):
    call = SMALL[name](target.fp8_type)
    kernel = target.plan(call).kernel
    again = target.as_repeated(call, kernel)
    # A wave model is slow, and under a sanitizer so is a GPU, which has the full-size test below.
    for _ in range(2 if target.runs_gpu_code else 100):
        assert again.faults(target.run(call, kernel)) == []


@pytest.mark.large
@pytest.mark.parametrize("name", FULL_SIZE)
def test_a_hundred_full_size_runs(target, name):
    call = FULL_SIZE[name](target.fp8_type).but(out=None)
    for kernel in target.candidates(call):
        with target.force(kernel):
            first = call.operator(**call.arguments)
            differences = sum((call.operator(**call.arguments) != first).sum() for _ in range(100))
        assert differences == 0, kernel


def test_calls_from_several_threads(target):
    serial = [target.as_repeated(build(target.fp8_type)) for build in SAMPLES.values()]

    def run(call):
        mirror = Mirror(target.device)
        with target.force():
            call.operator(**mirror(call.arguments))
        return call.faults(mirror)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(run, serial * 3))
