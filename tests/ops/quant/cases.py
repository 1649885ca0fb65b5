"""The quantisers' and recoders' cases for the shared tests."""

import torch

from tenon._testing.memory import BF16, FP16, FP32, amplify, filled
from tenon._testing.quant import (
    activation_quantize_call,
    convert_call,
    norm_quantize_call,
    quantize_call,
    shuffle_scales_call,
    uneven,
)
from tenon.reference._quant import E8M0, FP4
from tests.ops.activation.cases import activation_options
from tests.ops.norm.cases import matrix_shape, rms_settings
from tests.support.cases import Cases, round_up, strides
from tests.support.loudness import LARGEST


def _scheme(draw, *more_groups):
    codes, (rows, width) = draw.pick("fp8", "other", torch.int8, FP4), matrix_shape(draw)
    settings = {"shape": (rows, round_up(width, 2 if codes == FP4 else 1)), "codes": codes}
    if draw.chance(0.15):
        return settings | {"static": draw.pick(0.03, 0.5)}
    group = draw.pick("token", "token", "token", 8, 16, 32, 64, 128, 128, 256, *more_groups)
    rules = ["exact", "round_up", *(["round_down", "ceil", "even", "nearest"] if codes == FP4 else ["exact"])]
    rule = "exact" if group == "tensor" else draw.pick(*rules)
    return settings | {"group": group, "rule": rule, "by_column": draw.chance(0.3)}


def draw_quantize(draw):
    settings = _scheme(draw, "tensor", "tensor") | {"dtype": draw.floating()} | draw.placement()
    if draw.chance(0.25):
        factor = draw.integer(1, 3)
        settings["live"] = (draw.integer(-1, settings["shape"][0] // factor + 1), factor)
    return settings


def draw_rms_norm_quantize(draw):
    settings = _scheme(draw) | {"norm": rms_settings(draw, draw.chance()), "normed": draw.chance()}
    if draw.chance(0.1):
        settings = {"shape": settings["shape"], "norm": settings["norm"], "codes": None, "normed": True}
    if draw.chance(0.3):
        settings |= {"second": draw.size(2 * settings["shape"][1]), "sliced": draw.chance()}
    return settings


def draw_gated_activation_quantize(draw):
    settings = {"dtype": draw.floating(), "options": activation_options(draw)}
    return _scheme(draw) | settings | draw.placement()


def draw_convert_fp8(draw):
    dtype = draw.pick(torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    return {"dtype": dtype, "shape": matrix_shape(draw), "offset": draw.pad()}


def draw_shuffle_scales(draw):
    run = draw.sometimes(32, 64, 96, otherwise=0)
    rows, columns = round_up(draw.size(draw.limit(200, 3000)), run or 1), draw.size(draw.limit(30, 230))
    settings = {"shape": (rows, columns), "dtype": draw.pick(E8M0, torch.uint8), "pad": draw.pad()}
    if not run and draw.chance(0.3):
        settings["padded"] = (round_up(rows, 256), round_up(columns, 24))
    return settings | {"interleaved_rows": run}


def loud_quantize(build, settings):
    return build(values=(uneven(settings["shape"]) * 2.0**12).clamp(-LARGEST, LARGEST))


def loud_rms_norm_quantize(build, settings):
    only_codes = not settings.get("normed") and not settings.get("second")
    return build(norm=settings["norm"] | {"std": 2000.0} | ({"weight_offset": 6e4} if only_codes else {}))


def loud_gated_activation_quantize(build, _):
    call = build()
    amplify(call["x"], 2.0**12)
    return call


QUANTISER = {"strides": strides(free="out.scales"), "fp8": [({}, "codes")]}

CASES = [
    Cases(
        "quantize",
        quantize_call,
        sample={"group": 32, "live": (3, 1)},
        configurations={"fp8 blocks": {"shape": (5, 400), "group": 128, "codes": "fp8", "live": (4, 1)}},
        draw=draw_quantize,
        loud=loud_quantize,
        outputs="out.codes out.scales",
        tokens=("x out.codes out.scales",),
        **QUANTISER,
        entangled={
            "by a static scale": {"static": 0.5},
            "to fp4": {"codes": FP4, "group": 32, "rule": "even", "by_column": True},
        },
        splits={"by tensor": {"shape": (40, 520), "group": "tensor"}},
        threaded={"by tensor": {"shape": (70, 1000), "group": "tensor"}},
        bad_values=[
            ("scheme.group", "row", "group is 'row'"),
            ("scheme.group", 0, "group is 0"),
            ("scheme.group", 48, "group is 48"),
            ("scheme.group", 512, "group is 512"),
            ("scheme.group", 16, "scales has shape [3, 2]"),
            ("scheme.group", "token", "scales has shape [3, 2]"),
            ("scheme.group", "tensor", "scales has shape [3, 2]"),
            ("scheme.rule", "up", "rule is 'up'"),
            ("scheme.rule", "even", "rule is one for fp4"),
            ("scheme.rule", "round_up", "scales has type float32"),
            ("scheme.dtype", torch.int8, "codes has type"),
            ("live_rows_factor", 0, "live_rows_factor is 0"),
        ],
        refused=[({"codes": FP4}, {"x": filled((3, 65), 1)}, "x gives rows of 65")],
        bad_types=[("live_rows", torch.int64), ("out.scales", BF16)],
    ),
    Cases(
        "rms_norm_quantize",
        norm_quantize_call,
        sample={"norm": {"add": True}, "normed": True, "second": 32, "group": 32},
        options={"codes": torch.int8, "group": "token"},
        draw=draw_rms_norm_quantize,
        loud=loud_rms_norm_quantize,
        outputs="out.codes out.scales residual_out normed second.out",
        tokens=("x residual residual_out normed out.codes out.scales second.x second.out",),
        token_inputs="x residual",
        reported={f"second.{field}": f"second_{field}" for field in ("x", "weight", "out")},
        **QUANTISER,
        entangled={
            "in place": {"norm": {"add": True, "in_place": True}},
            "of slices": {"second": 32, "sliced": True},
        },
        bad_values=[
            ("scheme.group", "tensor", "group is per tensor"),
            ("scheme", None, "out is given"),
            ("residual", None, "residual_out is given"),
            ("second.eps", -1.0, "second_eps is -1"),
        ],
        bad_types=[("second.x", FP16)],
    ),
    Cases(
        "gated_activation_quantize",
        activation_quantize_call,
        sample={"group": 32},
        options={"options": {"limit": 1.0}},
        draw=draw_gated_activation_quantize,
        loud=loud_gated_activation_quantize,
        outputs="out.codes out.scales",
        tokens=("x out.codes out.scales",),
        **QUANTISER,
        bad_values=[("scheme.group", "tensor", "group is per tensor"), ("limit", -1.0, "limit is -1")],
    ),
    Cases(
        "convert_fp8",
        convert_call,
        sample={},
        draw=draw_convert_fp8,
        moves=("codes", "out"),
        tokens=("codes out",),
        strides=strides(contiguous="codes out"),
        scalars="codes",
        bad_types=[("out", torch.float8_e4m3fn)],
    ),
    Cases(
        "shuffle_scales",
        shuffle_scales_call,
        sample={},
        options={"shape": (40, 9), "dtype": torch.uint8},
        draw=draw_shuffle_scales,
        moves=("scales", "out"),
        tokens=("scales out",),
        strides=strides(contiguous="out"),
        bad_values=[
            ("interleaved_rows", 16, "interleaved_rows is 16"),
            ("interleaved_rows", 64, "interleaved_rows is 64"),
        ],
        bad_types=[("scales", FP32)],
    ),
]
