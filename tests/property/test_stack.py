"""Drawn calls on the CPU fit in the stack that the manual states."""

import pytest

from tests.property.numbered import drawn_call
from tests.support.samples import CASES
from tests.support.stacks import DOCUMENTED_STACK, stack_bytes


@pytest.mark.parametrize("operator", CASES)
def test_drawn_calls_fit_the_stack(target, operator, draws):
    if target.runs_gpu_code:
        pytest.skip("concerns the CPU back ends")

    def check(draw):
        assert stack_bytes(target, drawn_call(draw, target, operator)) <= DOCUMENTED_STACK

    draws.check(check, 78)
