"""The suite covers what it claims to: every back end, operator and kernel."""

import inspect

import pytest

import tenon
from tenon import reference
from tenon._testing.attention import paged_call
from tests.support import targets
from tests.support.samples import CASES, OPERATORS, SAMPLES


@pytest.mark.parametrize("name", targets.problems())
def test_the_back_end_is_tested(request, name):
    """A processor or a GPU may be missing, but a wave model runs anywhere."""
    if request.config.getoption("backend"):
        pytest.skip("--backend chose the back ends")
    problem = targets.problems()[name]
    if problem and name not in targets.WAVE_MODELS:
        pytest.skip(f"{name} cannot run: {problem}")
    assert not problem, "build with TENON_TESTS=ON, or name the back ends to test with --backend"
    assert targets.Target(name).name == name


def test_every_operator_has_its_cases():
    assert sorted(CASES) == sorted(OPERATORS)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_reference_takes_the_same_inputs(name):
    def inputs(function):
        outputs = {"out", "out_dtype", *CASES[name].outputs.split()} - {"cache", "lse"}
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.name not in outputs]

    assert inputs(getattr(reference, name)) == inputs(getattr(tenon, name))


def test_every_kernel_is_reached(target):
    prompt_among_decodes = paged_call(target.fp8_type, q_lens=[1, 17])
    for call in (prompt_among_decodes, *(build(target.fp8_type) for build in SAMPLES.values())):
        for kernel in target.plan(call).candidates:
            assert call.faults(target.run(call, kernel)) == [], kernel
    assert target.ran == target.kernels
