"""The gates' cases for the shared tests."""

import torch

from tenon._testing.gate import attention_residual_call, gated_rms_norm_call, output_gate_call
from tenon._testing.memory import BF16, FP16, FP32
from tests.support.cases import FAR_ROWS, Cases, strides
from tests.support.loudness import proportional, with_settings


def draw_output_gate(draw):
    *leading, width = draw.sizes(draw.limit(12_000, 400_000), 70, 12, 9000)
    return {
        "shape": (draw.count(leading[0]), *leading[1 : draw.pick(1, 2)], width),
        "dtype": draw.floating(),
        "function": draw.pick("silu", "sigmoid"),
        "in_place": draw.chance(0.3),
        **draw.placement(),
    }


def draw_gated_rms_norm(draw):
    return draw_output_gate(draw) | {"weight": draw.pick(BF16, FP16, FP32, None), "eps": draw.pick(1e-6, 0.5)}


def draw_attention_residual(draw):
    tokens, banked, width = draw.sizes(draw.limit(20_000, 2_000_000), draw.limit(6, 300), 13, 8192)
    return {
        "tokens": draw.count(tokens),
        "width": width,
        "banked": banked - 1,
        "dtype": draw.half(),
        "add": draw.chance(0.8),
        "norm": draw.chance(0.8),
        "keep": draw.pick(False, True, "next"),
        "in_place": draw.chance(),
        "logit_std": draw.sometimes(0.0, 60.0, otherwise=2.0),
        "out_eps": draw.sometimes(0.5),
        **draw.placement(),
    }


GATED = {
    "tokens": ("x gate out",),
    "token_inputs": "x gate",
    "may_hide": "infinity",
    "bad_types": [("gate", FP16)],
    "far_apart": ({"shape": (FAR_ROWS, 256)}, "x gate out"),
}
BAD_FUNCTION = ("function", "tanh", "function is 'tanh'")

CASES = [
    Cases(
        "output_gate",
        output_gate_call,
        sample={},
        options={"function": "silu"},
        draw=draw_output_gate,
        loud=proportional("x", "out"),
        entangled={"in place": {"in_place": True}},
        bad_values=[BAD_FUNCTION],
        **GATED,
    ),
    Cases(
        "gated_rms_norm",
        gated_rms_norm_call,
        sample={},
        options={"function": "sigmoid", "eps": 0.5},
        draw=draw_gated_rms_norm,
        loud=with_settings(std=10_000.0),
        bad_values=[BAD_FUNCTION, ("eps", -1.0, "eps is -1")],
        **GATED,
    ),
    Cases(
        "attention_residual",
        attention_residual_call,
        sample={"keep": True},
        options={"eps": 0.5, "out_eps": 0.25},
        draw=draw_attention_residual,
        loud=with_settings(std=5000.0),
        outputs="out residual_out bank_out",
        returned="out residual_out",
        tokens=("residual x bank out residual_out bank_out",),
        token_inputs="residual x",
        strides=strides(),
        free_sizes={("bank", 1)},
        entangled={"in place": {"in_place": True, "keep": "next"}},
        bad_values=[("eps", -1.0, "eps is -1"), ("out_eps", -1.0, "out_eps is -1")],
        bad_types=[("bank", FP16), ("query", torch.float32)],
        refused=[({"width": 8200}, {}, "residual has shape"), ({}, {"x": None}, "residual_out is given")],
        far_apart=({"tokens": FAR_ROWS, "width": 128}, "residual x bank out"),
    ),
]
