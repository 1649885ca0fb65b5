"""Drawn calls write every byte of the outputs that Tenon allocates."""

from tests.property.numbered import drawn_call, drawn_test
from tests.support.allocations import written
from tests.support.samples import CASES, cases_of


def without_outputs(call):
    outputs = cases_of(call).returned.split()
    if "q_out" in outputs and "q_scale" in call.arguments and call["cache"].itemsize > 1:
        outputs.append("q_scale")  # The query then has 16 bits too.
    return call.without(*outputs)


@drawn_test([name for name, cases in CASES.items() if cases.returned], gpu=500, model=78, cpu=156)
def test_drawn_calls_write_all_that_they_allocate(target, operator, draw):
    call = drawn_call(draw, target, operator)
    with target.force():
        written(target.device, call.operator, **without_outputs(call))
