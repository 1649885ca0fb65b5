"""RMSNorm and LayerNorm against the reference."""

import math

import pytest

from tenon._testing.judge import Anything
from tenon._testing.memory import BF16, FP16, FP32
from tenon._testing.norm import layer_norm_call, rms_norm_call
from tests.support.cases import case, check_each, in_types, large

SHAPES = [
    case(shape=(1, 1)),
    case(shape=(64,)),
    case(shape=(3, 7), add=True),
    case(shape=(5, 128)),
    case(shape=(37, 64), add=True),
    case(shape=(3, 576), add=True),
    case(shape=(2, 1001)),
    case(shape=(2, 4096), in_place=True),
    case(shape=(2, 7168), add=True, in_place=True),
    case(shape=(2, 8200), add=True, in_place="crossed"),
    case(shape=(2, 16387), add=True, in_place=True),
    case(shape=(1, 70000), add=True, in_place=True),
    case(shape=(2, 3, 5, 40), add=True),
    case(shape=(3, 512), pad=8, add=True),
    case(shape=(3, 512), pad=3, add=True, in_place="crossed"),
    case(shape=(3, 512), offset=1, add=True),
    case(shape=(3, 13), pad=3, weight=False),
    case(shape=(3, 256), std=1e-3, eps=1e-4),
    case(shape=(3, 256), std=500.0, add=True),
    large(shape=(8192, 7168), add=True, in_place=True, dtype=BF16),
    large(shape=(70001, 128), dtype=FP16),
    large(shape=(3000, 4099), add=True, dtype=FP32),
]

RMS_OPTIONS = [
    case(shape=(3, 200), weight_offset=1.0),
    case(shape=(3, 200), weight_offset=1.0, weight=False, add=True),
    case(shape=(3, 1024), round_steps=True),
    case(shape=(3, 1024), round_steps=True, add=True),
    case(shape=(2, 20001), round_steps=True, add=True, weight_offset=1.0, in_place=True),
    case(shape=(2, 64), std=0.0),
    case(shape=(2, 64), eps=0.0),
]

LAYER_OPTIONS = [
    case(shape=(3, 200), bias=False),
    case(shape=(3, 200), weight=False, bias=False),
    case(shape=(3, 200), x_bias=True),
    case(shape=(3, 1027), x_bias=True, add=True, offset=1),
    case(shape=(2, 20000), x_bias=True, add=True, in_place=True),
    # E[s^2] - E[s]^2 would lose the variance of these rows.
    case(shape=(3, 1024), mean=1000.0),
    case(shape=(2, 64), mean=0.0, std=0.0),
]

test_rms_norm = check_each(rms_norm_call, in_types(SHAPES + RMS_OPTIONS, (BF16, FP16, FP32)))
test_layer_norm = check_each(layer_norm_call, in_types(SHAPES + LAYER_OPTIONS, (BF16, FP16, FP32)))


@pytest.mark.parametrize("build", [rms_norm_call, layer_norm_call])
def test_some_heads_of_each_token(target, build):
    """The rows of q inside a QKV matrix have two strides."""
    whole = build(shape=(5, 6, 128))
    [all_heads] = whole.expectations
    target.check(whole.but(x=whole["x"][:, 1:4], out=whole["out"][:, 1:4]).expect(all_heads[:, 1:4]))


@pytest.mark.parametrize("build", [rms_norm_call, layer_norm_call])
def test_nan_stays_in_its_row(target, build):
    call = build(shape=(9, 24))
    [clean] = call.expectations
    call["x"][1::2] = math.nan
    target.check(call.but().expect(clean[::2], Anything(call["out"][1::2])))
