"""The suite covers what it claims to: every back end, operator, kernel and configuration."""

import inspect

import pytest

import tenon
from tenon import reference
from tests.support import targets
from tests.support.samples import CASES, OPERATORS, SAMPLES, labelled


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
        outputs = {"out", "out_dtype", *CASES[name].outputs.split()} - {"cache", "state", "lse"}
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.name not in outputs]

    assert inputs(getattr(reference, name)) == inputs(getattr(tenon, name))


LONGER = labelled("configurations")
CALLS = SAMPLES | LONGER


@pytest.mark.parametrize("name", CALLS)
def test_every_configuration_is_right(target, name):
    call = CALLS[name](target.fp8_type)
    target.check(call, target.configurations(call, every=True))


@pytest.mark.only_on("model", reason="only a wave model's number of SMs can change")
@pytest.mark.parametrize("name", LONGER)
def test_every_configuration_is_right_on_the_sms_of_an_h100(target, name):
    """Their number decides the splits of the keys."""
    with target.sms(132):
        test_every_configuration_is_right(target, name)


def test_those_calls_reach_every_shipped_configuration(target):
    def numbers(step):
        return [*step.tile, step.cluster, step.stages, step.splits]

    def is_reached(shipped):
        return any(
            step.kernel == shipped.kernel
            and all(want in (0, got) for want, got in zip(numbers(shipped), numbers(step), strict=True))
            for step in reached
        )

    reached = {
        step for build in CALLS.values() for step in target.plan(build(target.fp8_type)).configurations
    }
    assert {step.kernel for step in reached} == target.kernels
    assert [step for step in target.shipped if not is_reached(step)] == []
