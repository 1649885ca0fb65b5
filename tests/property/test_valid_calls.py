"""Drawn calls give the reference's result on every kernel that takes them, and change no other byte."""

import pytest

from tenon._testing.memory import Mirror, storage_bytes
from tests.property.dice import Dice
from tests.property.drawers import DRAWERS
from tests.property.draws import Draw
from tests.property.layouts import scattered
from tests.support.samples import OPERATORS, SAMPLES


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


@pytest.mark.once_per_device
@pytest.mark.parametrize("operator", SAMPLES)
def test_a_moved_call_is_still_judged(target, operator):
    """If nothing runs, the outputs keep their poison."""
    call = scattered(SAMPLES[operator](target.fp8_type), Dice(0))
    assert call.faults(Mirror(target.device))


@pytest.mark.once_per_device
def test_a_number_names_one_case(target):
    def drawn(number):
        draw = Draw("paged_attention", number, "small")
        memories = [storage_bytes(tensor).tolist() for tensor in draw.call(target).tensors().values()]
        return draw.story, memories

    assert drawn(1) == drawn(1) != drawn(2)
