"""Drawn fp16 calls are right when their inputs, intermediates and results are as large as can be."""

import pytest

from tenon._testing.memory import FP16
from tests.property.numbered import build
from tests.support.samples import CASES


@pytest.mark.parametrize("operator", [name for name, cases in CASES.items() if cases.loud])
def test_loud_calls(target, operator, draws):
    def check(draw):
        draw.halves = draw.floats = (FP16,)
        settings = CASES[operator].draw(draw)
        call = CASES[operator].loud(
            lambda **changes: build(draw, target, operator, settings | changes), settings
        )
        if target.plan(call).kernel:
            target.check(call)

    draws.check(check, 400 if target.is_gpu else 39 if target.runs_gpu_code else 78)
