"""Gated activations against the reference."""

import pytest
import torch

import tenon
from tenon import reference
from tenon._testing.activation import activation_call, activation_slack
from tenon._testing.call import Call
from tenon._testing.judge import Near
from tenon._testing.memory import BF16, FP16, FP32, placed, poisoned
from tests.support.cases import case, check_each, in_types, large

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu", "situ")

CASES = [
    *(case(shape=(3, 520), activation=name) for name in ACTIVATIONS),
    *(case(shape=(3, 77), activation=name, limit=2.5) for name in ACTIVATIONS),
    case(shape=(3, 384), activation="situ", beta=4.0, linear_beta=25.0, std=10.0),
    case(shape=(3, 384), activation="situ", beta=4.0, linear_beta=25.0, std=0.01),
    case(shape=(3, 100), activation="situ", beta=0.5),
    case(shape=(3, 96), activation="swiglu", limit=7.0, std=6.0),
    case(shape=(1, 1)),
    case(shape=(40,)),
    case(shape=(67, 4)),
    case(shape=(2, 3, 5, 24)),
    case(shape=(2, 14336)),
    case(shape=(2, 4100)),
    case(shape=(3, 256), pad=8),
    case(shape=(3, 256), pad=1),
    case(shape=(3, 256), offset=3, activation="gelu"),
    large(shape=(4096, 12288), dtype=BF16),
    large(shape=(70001, 100), activation="gelu_tanh", dtype=FP16),
]

test_gated_activation = check_each(activation_call, in_types(CASES, (BF16, FP16, FP32)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gates_that_overflow_exp(target, activation):
    gates = torch.tensor([0.0, 1e-30, 20.0, 45.0, 87.0, 89.0, 104.0, 200.0, 1e4, 1e15])
    gates = torch.cat([gates, -gates])
    x = placed(torch.cat([gates, torch.full_like(gates, 0.5)]), BF16)
    out, value = poisoned(gates.shape, BF16), reference.gated_activation(x, activation)
    slack = activation_slack(x.clamp(-10, 10), value)
    target.check(Call(tenon.gated_activation, x, activation, out=out).expect(Near(out, value, slack)))


def test_some_rows_of_each_token(target):
    whole = activation_call(shape=(5, 6, 32))
    [all_rows] = whole.expectations
    target.check(whole.but(x=whole["x"][:, 1:4], out=whole["out"][:, 1:4]).expect(all_rows[:, 1:4]))
