"""The gated activation's cases for the shared tests."""

import math

import torch

from tenon._testing.activation import activation_call
from tenon._testing.memory import FP16, amplify
from tests.ops.norm.cases import rows_shape
from tests.support.cases import FAR_ROWS, Cases, strides


def activation_options(draw):
    options = {
        "activation": draw.pick("silu", "gelu", "gelu_tanh", "swiglu", "situ"),
        "limit": draw.sometimes(0.5, 7.0, otherwise=0.0),
    }
    if options["activation"] == "situ":
        options |= {"beta": draw.pick(0.5, 1.0, 4.0), "linear_beta": draw.pick(0.0, 25.0)}
    return options


def draw_gated_activation(draw):
    settings = {"shape": rows_shape(draw), "dtype": draw.floating(), "std": draw.pick(0.01, 3.0, 3.0, 10.0)}
    return settings | draw.placement() | activation_options(draw)


def loud_gated_activation(build, _):
    call = build()
    gate, up = call["x"].tensor_split(2, -1)
    amplify(gate, 2.0**14)
    up.copy_(-torch.rand(up.shape))
    return call


CASES = [
    Cases(
        "gated_activation",
        activation_call,
        sample={},
        options={"activation": "situ", "beta": 4.0, "linear_beta": 25.0},
        draw=draw_gated_activation,
        loud=loud_gated_activation,
        strides=strides(merged_rank=4),
        far_apart=({"shape": (FAR_ROWS, 64)}, "x out"),
        bad_values=[
            ("activation", "relu", "activation is 'relu'"),
            ("limit", -1.0, "limit is -1"),
            ("beta", 0.0, "beta is 0"),
            ("beta", math.nan, "beta is nan"),
            ("linear_beta", -2.0, "linear_beta is -2"),
        ],
        bad_types=[("out", FP16)],
    )
]
