"""Drawn fp16 calls are right when their inputs, intermediates and results are as large as can be."""

import inspect

import pytest
import torch

from tenon._testing.memory import FP16
from tests.property.dice import Dice
from tests.property.drawers import DRAWERS
from tests.property.loudness import MOVERS, RECIPES


class HalfDice(Dice):
    def half(self):
        return FP16

    floating = half


def test_every_operator_has_a_recipe():
    assert sorted([*RECIPES, *MOVERS]) == sorted(DRAWERS)


@pytest.mark.parametrize("operator", RECIPES)
def test_loud_calls(target, operator, draws):
    def check(draw):
        builder, settings = DRAWERS[operator](HalfDice(draw.dice.getrandbits(32), draw.dice.large))

        def build(**changes):
            draw.story.append(f"made loud: {builder.__name__}(**{settings | changes})")
            takes_fp8 = "fp8_type" in inspect.signature(builder).parameters
            return builder(*[target.fp8_type] * takes_fp8, **settings | changes)

        torch.default_generator.manual_seed(draw.dice.getrandbits(32))
        call = RECIPES[operator](build, settings)
        if target.plan(call).kernel:
            target.check(call)

    draws.check(check, 400 if target.is_gpu else 39 if target.runs_gpu_code else 78)
