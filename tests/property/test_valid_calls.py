"""Drawn calls give the reference's result on every kernel that takes them, and change no other byte."""

import pytest

from tests.property.drawers import DRAWERS
from tests.support.memory import Mirror
from tests.support.samples import OPERATORS


def test_every_operator_has_a_drawer():
    assert sorted(DRAWERS) == sorted(OPERATORS)


@pytest.mark.parametrize("operator", DRAWERS)
def test_drawn_calls(target, operator, draws):
    def check(draw):
        call = draw.call(target)
        assert call.operator.__name__ == operator
        if target.plan(call).kernel:
            target.check(call)
        else:  # An empty call launches nothing.
            mirror = Mirror(target.device)
            with target.force():
                call.operator(**mirror(call.arguments))
            assert call.faults(mirror) == []

    draws.check(check, 1000 if target.is_gpu else 195 if target.runs_gpu_code else 312)
