"""Drawn fp16 calls are right when their inputs, intermediates and results are as large as can be."""

from tenon._testing.memory import FP16
from tests.property.numbered import build, drawn_test
from tests.support.samples import CASES


@drawn_test([name for name, cases in CASES.items() if cases.loud], gpu=400, model=39, cpu=78)
def test_loud_calls(target, operator, draw):
    draw.halves = draw.floats = (FP16,)
    settings = CASES[operator].draw(draw)
    call = CASES[operator].loud(lambda **changes: build(draw, target, operator, settings | changes), settings)
    if target.plan(call).kernel:
        target.check(call)
