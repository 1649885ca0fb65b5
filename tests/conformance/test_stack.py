"""The CPU kernels with the deepest frames fit in the stack that the manual states."""

import pytest

from tests.support.samples import labelled
from tests.support.stacks import DOCUMENTED_STACK, stack_bytes

CALLS = labelled("deepest")


@pytest.mark.parametrize("name", CALLS)
def test_a_call_fits_the_stack(target, name):
    if target.runs_gpu_code:
        pytest.skip("concerns the CPU back ends")
    assert stack_bytes(target, CALLS[name](target.fp8_type)) <= DOCUMENTED_STACK
