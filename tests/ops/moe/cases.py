"""The expert layer's cases for the shared tests."""

import torch

from tenon._testing.memory import BF16, FP16, FP32, poisoned, scalar
from tenon._testing.moe import moe_call
from tenon._testing.packed import packed_moe_call
from tests.ops.activation.cases import activation_options
from tests.ops.gemm.cases import packed_format, packed_names, packed_strides
from tests.ops.routing.cases import choices
from tests.support.cases import FAR_ROWS, INT_MAX, Cases, round_up
from tests.support.loudness import with_settings


def _layer_sizes(draw):
    """Return the most tokens, experts, choices of a token, D and I."""
    if draw.large:  # Long sums in either product, full tiles of rows, or many experts
        return draw.pick(
            (8, 4, 4, 7200, 130), (8, 4, 4, 260, 2000), (700, 6, 3, 600, 400), (200, 70, 8, 300, 140)
        )
    return draw.pick((4, 3, 2, 600, 40), (4, 2, 2, 140, 270), (70, 4, 3, 70, 40), (8, 20, 8, 64, 32))


def draw_moe(draw):
    scheme = draw.pick("none", "none", "tensor", "token", "block", "block", "mxfp4")
    tokens, experts, top_k, *size = _layer_sizes(draw)
    gated, shuffled = draw.chance(0.85), draw.chance(0.3)
    interleaved = gated and draw.chance(0.15)
    step = 32 if scheme == "mxfp4" else 16 if shuffled or interleaved else draw.pick(1, 16, 16)
    hidden, inner = (round_up(draw.size(high), step) for high in size)
    settings = choices(draw, draw.size(tokens), draw.size(experts), top_k) | {
        "size": (hidden, round_up(inner, 128) if scheme == "block" and draw.chance() else inner),
        "dtype": draw.half(),
        "scheme": scheme,
        "gated": gated,
        "shuffled": shuffled,
        "interleaved": interleaved,
        "bias": draw.sometimes(BF16, FP16, FP32),
        "weight_first": draw.chance(0.2),
        "in_place": draw.chance(0.2),
        "exact": draw.chance(0.7),
        "weight_pad": draw.pad(),
    }
    if scheme == "mxfp4":
        settings |= {"as_bytes": draw.chance(0.3), "shuffled_scales": draw.chance()}
        settings["paired_rows"] = gated and not (shuffled or interleaved) and draw.chance(0.3)
    elif scheme != "none":
        settings |= {
            "codes": draw.pick("fp8", "other", "fp8" if scheme == "block" else torch.int8),
            "row_scales": draw.chance(),
            "by_column": draw.chance(0.3),
            "quantised_x": not settings["in_place"] and draw.chance(0.3),
            "static": draw.pick("", "x", "h", "xh") if scheme == "tensor" else "",
        }
    if scheme != "mxfp4" and not settings["bias"] and not settings.get("among"):
        settings["shared"] = draw.chance(0.3)
    return settings | draw.placement() | activation_options(draw)


def draw_packed_moe(draw):
    form = packed_format(draw)
    tokens, experts, top_k, *size = _layer_sizes(draw)
    step = draw.pick(2 if form["format"].endswith("fp4") else 1, 16, 32)
    settings = choices(draw, draw.size(tokens), draw.size(experts), top_k) | {
        "size": tuple(round_up(draw.size(high), step) for high in size),
        "gated": draw.chance(0.85),
        "bias": draw.sometimes(BF16, FP16, FP32),
        "weight_first": draw.chance(0.2),
        "in_place": draw.chance(0.2),
    }
    return settings | form | draw.placement() | activation_options(draw)


def strides(call, name):
    if name.endswith(".weight") and call["layout"] == "shuffled":
        return "contiguous"
    if name.endswith(".scales") and call.arguments.get("shuffled_scales"):
        return "contiguous"
    return "any" if name.endswith(("_scale", ".scales")) and call.tensors()[name].dtype == FP32 else "rows"


def layer(tokens, experts, top_k, size, **settings):
    return {"tokens": tokens, "experts": experts, "top_k": top_k, "size": size} | settings


CASES = [
    Cases(
        "moe",
        moe_call,
        sample={
            "size": (64, 32),
            "scheme": "tensor",
            "codes": torch.int8,
            "static": "xh",
            "bias": BF16,
            "among": 6,
            "live": 5,
        },
        configurations={
            "long rows": layer(5, 3, 2, (768, 400)),
            "blocks": layer(5, 2, 2, (1536, 128), scheme="block", shared=True),
        },
        draw=draw_moe,
        share=3,
        loud=with_settings(loud=True),
        tokens=("x weights ids out",),
        strides=strides,
        free_sizes={("expert_mask", 0)},
        reported={
            f"{w}.{field}": f"{w}.{field}"
            for w in ("w1", "w2", "shared_w1", "shared_w2")
            for field in ("weight", "scales", "bias")
        },
        fp8=[({"scheme": "token"}, "w1.weight"), ({"scheme": "block"}, "w1.weight")],
        entangled={
            "in place": {"in_place": True},
            "with a shared expert": {"scheme": "block", "shared": True},
            "in mxfp4": {"scheme": "mxfp4", "shuffled": True, "shuffled_scales": True},
        },
        splits={
            "all experts": layer(4, 8, 8, (64, 32), skips=True),
            "by tensor": layer(5, 4, 2, (512, 32), scheme="tensor", skips=True, live=4, exact=False),
            "by blocks": layer(5, 2, 2, (160, 144), scheme="block", exact=False),
        },
        full_size={
            f"{scheme} {tokens}": layer(tokens, 16, 8, (3584, 384), scheme=scheme, exact=False)
            for scheme in ("none", "tensor", "token", "block", "mxfp4")
            for tokens in (8, 300)
        },
        threaded={
            "several waves of each kind": layer(
                1000, 81, 1, (64, 32), routing=[1] * 70 + [9] * 9 + [257, 592], scheme="tensor", exact=True
            ),
            "several pieces of a row": layer(20, 2, 2, (1040, 1040), bias=FP32),
            "mxfp4": layer(
                24, 3, 1, (288, 96), routing=[1, 3, 20], scheme="mxfp4", shuffled=True, interleaved=True
            ),
        },
        deepest={
            "tiled": layer(40, 2, 2, (64, 32), bias=BF16),
            "tiled in blocks": layer(40, 2, 2, (128, 128), scheme="block"),
            "tiled in mxfp4": layer(40, 2, 2, (64, 32), scheme="mxfp4"),
            "streamed": layer(1, 2, 2, (64, 32), scheme="token", codes=torch.int8),
        },
        far_apart=({"tokens": FAR_ROWS, "size": (64, 32)}, "x out"),
        bad_values=[
            ("scheme", "fp8", "scheme is 'fp8'"),
            ("scheme", "none", "w1.weight has type int8"),
            ("scheme", "block", "w1.weight has type int8"),
            ("scheme", "mxfp4", "w1.weight has type int8"),
            ("scheme", "token", "h_scale is given"),
            ("layout", "Shuffled", "layout is 'Shuffled'"),
            ("shuffled_scales", True, "shuffled_scales is set"),
            ("activation", "relu", "activation is 'relu'"),
            ("limit", -1.0, "limit is -1"),
            ("beta", 0.0, "beta is 0"),
            ("w2.scales", None, "w2.scales is missing"),
        ],
        refused=[
            *(({}, {name: scalar(1)}, f"{name} is given") for name in ("w1.scales", "x_scale", "h_scale")),
            ({"scheme": "token", "quantised_x": True}, {"x_scale": None}, "x_scale is missing"),
            ({"size": (64, 20)}, {"layout": "shuffled"}, "w1.weight has shape [4, 40, 64]"),
            ({"size": (64, 20)}, {"interleaved": True}, "w1.weight has shape [4, 40, 64]"),
            ({"gated": False}, {"interleaved": True}, "w1.weight has shape"),
            ({}, {"paired_rows": True}, "paired_rows is set"),
            ({"scheme": "mxfp4", "gated": False}, {"paired_rows": True}, "paired_rows is set"),
            ({"scheme": "mxfp4", "shuffled": True}, {"paired_rows": True}, "paired_rows is set"),
            ({"scheme": "mxfp4", "interleaved": True}, {"paired_rows": True}, "paired_rows is set"),
            ({"weight_pad": 8}, {"layout": "shuffled"}, "w1.weight has strides"),
            ({"experts": 70, "top_k": 65}, {}, "ids has shape [5, 65]"),
            ({"shared": True}, {"shared_w2": None}, "shared_w2.weight is missing"),
            ({"shared": True}, {"shared_w1": None}, "shared_w1.weight is missing"),
            (
                {"shared": True},
                {"shared_w2.weight": poisoned((2, 128, 64), BF16)},
                "shared_w2.weight has shape",
            ),
            ({"shared": True}, {"shared_w1.bias": poisoned((1, 128), BF16)}, "shared_w1.bias is given"),
            (
                {"shared": True},
                {"w2.bias": poisoned((4, 128), BF16)},
                "shared_w2.weight is given with a bias",
            ),
            ({"shared": True, "among": 6}, {}, "shared_w1.weight is given"),
        ],
        bad_types=[
            ("x", FP32),
            ("x", torch.float8_e4m3fn),
            ("out", FP16),
            ("ids", torch.int64),
            ("weights", BF16),
            ("w2.weight", BF16),
            ("w1.scales", BF16),
        ],
        wild=[("ids", (0, 1), 6), ("ids", (3, 0), -INT_MAX - 1)],
    ),
    Cases(
        "packed_moe",
        packed_moe_call,
        sample={"size": (64, 32), "group": 32, "zeros": True, "bias": BF16, "among": 6, "live": 5},
        configurations={"long rows": layer(5, 2, 2, (3072, 32), format="mxfp4")},
        draw=draw_packed_moe,
        share=2,
        loud=with_settings(loud=True),
        tokens=("x weights ids out",),
        strides=packed_strides,
        free_sizes={("expert_mask", 0)},
        reported=packed_names("w1", "w2"),
        fp8=[({"format": "fp8"}, "w1.codes")],
        entangled={"in place": {"in_place": True}},
        splits={"long rows": layer(4, 2, 2, (1024, 32), skips=True)},
        full_size={
            f"{kind} {tokens}": layer(tokens, 16, 8, (3584, 384), format=kind)
            for kind in ("int4", "mxfp4")
            for tokens in (8, 300)
        },
        threaded={"streamed and tiled": layer(24, 3, 1, (288, 96), routing=[1, 3, 20], zeros=True)},
        deepest={"tiled": layer(40, 2, 2, (64, 32))},
        far_apart=({"tokens": FAR_ROWS, "size": (64, 32)}, "x out"),
        bad_values=[
            ("w1.n", 63, "w1.row_scales has shape"),
            ("w1.k", 63, "x has shape [5, 64]"),
            ("w2.k", 31, "w1.n is 64"),
            ("w2.group", 48, "w2.group is 48"),
            ("w2.scales", None, "w2.scales is missing"),
            ("activation", "relu", "activation is 'relu'"),
        ],
        bad_types=[("x", FP32), ("out", FP16), ("ids", torch.int64), ("w2.scales", FP16)],
        wild=[("ids", (0, 1), 6), ("ids", (3, 0), -INT_MAX - 1)],
    ),
]
