"""The norms' cases for the shared tests."""

import functools
import math

from tenon._testing.memory import FP16, FP32
from tenon._testing.norm import layer_norm_call, rms_norm_call
from tests.support.cases import FAR_ROWS, Cases, strides
from tests.support.loudness import with_settings


def matrix_shape(draw):
    rows, width = draw.sizes(draw.limit(12_000, 300_000), draw.limit(70, 5000), draw.limit(9000, 70_000))
    return draw.count(rows), width


def rows_shape(draw):
    rows, width = matrix_shape(draw)
    if draw.chance(0.6):
        return rows, width
    return (*draw.sizes(rows, *[rows] * draw.pick(0, 2, 2, 3)), width)


def _norm(draw, add):
    return {
        "dtype": draw.floating(),
        "add": add,
        "weight": draw.chance(0.8),
        "in_place": draw.pick(False, False, True, "crossed" if add else True),
        "std": draw.sometimes(1e-3, 300.0, otherwise=1.0),
        "eps": draw.pick(1e-6, 1e-5, 0.5),
        **draw.placement(),
    }


def rms_settings(draw, add):
    options = {"weight_offset": draw.sometimes(1.0, otherwise=0.0), "round_steps": draw.chance(0.3)}
    return _norm(draw, add) | options


def draw_rms_norm(draw, add):
    return {"shape": rows_shape(draw)} | rms_settings(draw, add)


def draw_layer_norm(draw, add):
    options = {"bias": draw.chance(0.7), "x_bias": draw.chance(0.3), "mean": draw.pick(0.0, 0.5, 100.0)}
    return {"shape": rows_shape(draw)} | _norm(draw, add) | options


def _cases(name, **more):
    add, core_name = name.startswith("add_"), name.removeprefix("add_")
    build, draw = (
        (rms_norm_call, draw_rms_norm) if core_name == "rms_norm" else (layer_norm_call, draw_layer_norm)
    )
    return Cases(
        name,
        functools.partial(build, add=add),
        draw=functools.partial(draw, add=add),
        loud=with_settings(std=2000.0),
        core_name=core_name,
        outputs="out residual_out",
        returned="out residual_out" if add else "out",
        tokens=("x residual out residual_out",),
        token_inputs="x residual" if add else "x",
        strides=strides(merged_rank=4),
        **more,
    )


LONG_ROWS = {"long rows": {"shape": (3, 9000), "dtype": FP32}}

CASES = [
    _cases(
        "rms_norm",
        sample={},
        entangled={"in place": {"in_place": True}},
        splits=LONG_ROWS,
        bad_values=[
            ("eps", -1.0, "eps is -1"),
            ("eps", math.nan, "eps is nan"),
            ("weight_offset", math.inf, "weight_offset is inf"),
        ],
        bad_types=[("weight", FP32)],
    ),
    _cases(
        "add_rms_norm",
        sample={},
        options={"dtype": FP16, "weight": False, "round_steps": True},
        entangled={"in place": {"in_place": True}},
        far_apart=({"shape": (FAR_ROWS, 64)}, "x residual out residual_out"),
        bad_values=[("residual", None, "residual_out is given")],
        bad_types=[("residual", FP16)],
    ),
    _cases(
        "layer_norm",
        sample={"x_bias": True},
        options={"bias": False},
        splits=LONG_ROWS,
        threaded={"many rows": {"shape": (70, 1000)}},
        bad_types=[("out", FP32)],
    ),
    _cases(
        "add_layer_norm",
        sample={"x_bias": True},
        entangled={"crossed": {"in_place": "crossed"}},
        bad_values=[("eps", math.inf, "eps is inf")],
    ),
]
