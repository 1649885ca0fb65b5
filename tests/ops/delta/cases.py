"""The delta rule's cases for the shared tests."""

import math

import torch

from tenon import Checkpoints, Decay, GatedNorm, ShortConv
from tenon._testing.delta import delta_call
from tenon._testing.memory import BF16, FP16, FP32, int32, normal
from tests.support.cases import FAR_ROWS, INT_MAX, Cases, strides
from tests.support.loudness import with_settings


def _batch(draw, most_heads):
    """Decodes, drafts, or sequences of any length."""
    count = draw.size(draw.limit(6, 200) / most_heads)
    settings = {"slots": draw.chance(0.9), "spare_tokens": draw.sometimes(2, otherwise=0)}
    match draw.pick("decode", "draft", "prefill", "prefill"):
        case "decode":
            return settings | {"lens": [1] * count, "ragged": draw.chance(0.2)}
        case "draft":
            drafts = draw.integer(1, 5)
            lens = draw.pick([drafts] * count, draw.many(count, lambda: draw.integer(0, drafts)))
            return settings | {"slots": True, "drafts": drafts, "lens": lens}
    lens = draw.lengths(count, draw.limit(90, 2500) / most_heads)
    return settings | {"lens": lens, "checkpoints": settings["slots"] and draw.chance(0.4)}


def draw_delta(draw):
    key_heads, group = draw.sizes(draw.limit(3, 12), 4, 4)
    settings = _batch(draw, key_heads * group) | {
        "heads": (key_heads, key_heads * group),
        "size": draw.pick(
            (128, 128), (draw.size(128, 8), draw.size(128, 8)), (draw.size(128), draw.size(128))
        ),
        "dtype": draw.half(),
        "state_dtype": draw.pick(FP32, draw.floating()),
        "gates": draw.pick("gdn", "kda", "bounded", "head", "column"),
        "weights": draw.pick(FP32, BF16, FP16),
        "conv": draw.pick(True, False, "transposed"),
        "norm": draw.pick("silu", "sigmoid", None),
        "padding": draw.chance(0.3),
        "fresh": draw.chance(0.4),
        "qkv": draw.chance(),
        "state_pad": draw.pad(),
        "scale": draw.sometimes(1.0, -0.3),
        "sigmoid_beta": draw.chance(0.8),
        "beta_scale": draw.sometimes(2.0, otherwise=1.0),
    }
    return settings | {"l2_norm": bool(settings["conv"]) or draw.chance(0.7)} | draw.placement()


def _strides(call, name):
    if name == "slots" and call["slots"].dim() == 1:
        return "any"
    return strides(free="conv.state", contiguous="conv.weight decay.dt_bias")(call, name)


SMALL = {"size": (16, 24), "qkv": False}
PARTS = {"conv": ShortConv, "decay": Decay, "norm": GatedNorm, "checkpoints": Checkpoints}
FIELDS = [f"{name}.{field}" for name, part in PARTS.items() for field in part._fields]

CASES = [
    Cases(
        "gated_delta_rule",
        delta_call,
        sample={**SMALL, "lens": [3, 35], "fresh": True, "checkpoints": True},
        options={"scale": 0.5, "sigmoid_beta": False, "beta_scale": 2.0, "gates": "bounded"},
        draw=draw_delta,
        share=3,
        loud=with_settings(std=4000.0, scale=0.125),
        reported={name: name for name in FIELDS},
        outputs="out state conv.state",
        tokens=("q k v a b out norm.gate",),
        token_inputs="norm.gate",
        may_hide="infinity",
        strides=_strides,
        free_sizes={("conv.state", 1), ("state", 0)},
        any_rank="a slots decay.dt_bias",
        masks="has_state",
        entangled={"drafts": {**SMALL, "lens": [2, 3], "drafts": 3, "qkv": True, "conv": "transposed"}},
        configurations={"wide": {"lens": [40, 2], "heads": (1, 1), "gates": "bounded"}},
        splits={"shared history": {**SMALL, "heads": (1, 4)}},
        full_size={"prefill": {"lens": [900, 1, 1, 200], "heads": (4, 8), "fresh": "all"}},
        threaded={"prefill": {**SMALL, "lens": [40, 1, 17], "heads": (2, 4)}},
        deepest={"prefill": {"lens": [20]}},
        bad_values=[
            ("scale", math.inf, "scale is inf"),
            ("beta_scale", -1.0, "beta_scale is -1"),
            ("decay.lower_bound", 1.0, "decay.lower_bound is 1"),
            ("norm.function", "tanh", "norm.function is 'tanh'"),
        ],
        bad_types=[("k", FP16), ("conv.state", FP32), ("slots", torch.int64), ("has_state", torch.int32)],
        refused=[
            ({"size": (136, 8)}, {}, "q has shape"),
            ({"size": (8, 136)}, {}, "v has shape"),
            ({"heads": (2, 3)}, {}, "v has shape"),
            ({}, {"accepted": int32([1, 1])}, "accepted is given"),
            ({}, {"slots": int32([1, 2, 3])}, "q has shape"),
            ({"lens": [3, 3], "drafts": 2}, {}, "q has shape"),
            ({"drafts": 1}, {"slots": int32([[1, 2], [3, 0]])}, "conv.state has shape"),
            ({"drafts": 2, "checkpoints": True}, {}, "checkpoints.offsets is given"),
            ({"gates": "kda"}, {"a": normal((2, 2))}, "decay.dt_bias has shape"),
        ],
        wild=[
            ("slots", (0,), 6),
            ("slots", (1,), -2),
            ("cu_seqlens", (1,), INT_MAX),
            ("cu_seqlens", (2,), -5),
            ("checkpoints.offsets", (1,), 64),
            ("checkpoints.offsets", (1,), 5),
            ("checkpoints.slots", (1,), INT_MAX),
        ],
        far_apart=(
            {"lens": [FAR_ROWS], "size": (32, 32), "qkv": False, "fresh": "all", "conv": False},
            "q k v out",
        ),
    )
]
