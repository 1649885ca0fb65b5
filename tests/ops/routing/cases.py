"""The router's and the sort's cases for the shared tests."""

import math

import torch

from tenon._testing.memory import BF16, FP16, FP32
from tenon._testing.routing import route_call, sort_call
from tests.support.cases import FAR_ROWS, Cases
from tests.support.loudness import with_settings


def draw_route(draw):
    tokens, experts = draw.sizes(draw.limit(3000, 100_000), draw.limit(20, 5000), 2048)
    groups = draw.size(min(experts, 70)) if draw.chance(0.4) else 1
    experts -= experts % groups
    kept = draw.size(groups)
    scoring, bias = draw.pick("softmax", "sigmoid"), draw.pick(None, None, BF16, FP16, FP32)
    # With a bias, the builder must find rows in which no two of the best keys are almost equal.
    top_k = draw.size(min(experts // groups * kept, 16 if bias else 64))
    return {
        "tokens": tokens,
        "experts": experts,
        "top_k": top_k,
        "dtype": draw.floating(),
        "scoring": scoring,
        "bias": bias,
        "values": draw.sometimes("ties", "wild" if tokens >= 6 else "ties", otherwise="normal"),
        "std": 2.0 if bias else draw.pick(2.0, 20.0),
        "groups": groups,
        "kept_groups": kept,
        "renormalize": draw.chance(),
        "scale": draw.pick(1.0, 2.5, -1.5),
        "shared": draw.sometimes(1, draw.size(64), otherwise=0),
        "source_rows": draw.chance(0.3),
        "padding": draw.sometimes(torch.uint8, otherwise=None),
        **draw.placement(),
    }


def choices(draw, tokens, experts, most_top_k):
    among = draw.sometimes(min(experts + draw.size(2 * experts), 2048))
    return {
        "tokens": tokens,
        "experts": experts,
        "among": among,
        "top_k": draw.size(min(among or experts, most_top_k)),
        "routing": draw.pick("even", "even", "skewed", "repeated"),
        "skips": draw.chance(0.3),
        "live": draw.sometimes(draw.integer(-1, tokens + 1)),
    }


def draw_sort_experts(draw):
    tokens, top_k = draw.sizes(draw.limit(1500, 30_000), 6000, 64)
    experts = draw.size(min(draw.limit(300, 2048), 1_000_000 / tokens))
    block = draw.pick(1, 16, 32, draw.size(130))
    return choices(draw, tokens, experts, top_k) | {"block": block, "pad": draw.pad()}


CASES = [
    Cases(
        "route",
        route_call,
        sample={"bias": FP32, "source_rows": True},
        options={"scoring": "sigmoid", "renormalize": True, "scale": 2.5},
        draw=draw_route,
        loud=with_settings(std=12_000.0, bias=None),
        outputs="weights ids source_rows",
        returned="weights ids",
        tokens=("logits weights ids source_rows",),
        token_inputs="logits",
        may_hide="all",
        masks="padding",
        size_options="top_k shared groups kept_groups",
        threaded={"groups": {"tokens": 70, "experts": 96, "bias": FP32, "groups": 8, "kept_groups": 3}},
        deepest={"most experts": {"tokens": 2, "experts": 2048}},
        far_apart=({"tokens": FAR_ROWS}, "logits"),
        bad_values=[
            ("top_k", 0, "ids has shape [5, 4]"),
            ("scoring", "tanh", "scoring is 'tanh'"),
            ("scale", math.nan, "scale is nan"),
            ("groups", 0, "groups is 0"),
            ("groups", 3, "groups is 3"),
            ("groups", 16, "ids has shape [5, 4]"),
            ("kept_groups", 0, "kept_groups is 0"),
            ("kept_groups", 5, "kept_groups is 5"),
            ("shared", -1, "shared is -1"),
            ("shared", 16, "logits has shape [5, 16]"),
        ],
        refused=[
            ({"experts": 2049}, {}, "logits has shape [5, 2049]"),
            ({"experts": 70, "top_k": 65}, {}, "ids has shape [5, 65]"),
        ],
        bad_types=[("ids", torch.int64), ("weights", BF16)],
    ),
    Cases(
        "sort_experts",
        sort_call,
        sample={"among": 8, "live": 8},
        draw=draw_sort_experts,
        moves=("weights", "out.weights"),
        outputs="out.pairs out.weights out.block_experts out.totals",
        tokens=(),  # With no tokens it still writes its totals.
        free_sizes={("out.pairs", 0), ("out.weights", 0), ("out.block_experts", 0)},
        size_options="experts block",
        reported={"out.weights": "pair_weights"},
        splits={"many pairs": {"tokens": 300, "top_k": 4, "among": 9}},
        threaded={"several shares": {"tokens": 7001, "top_k": 4, "experts": 50, "among": 60, "skips": True}},
        deepest={"most experts": {"experts": 2048}},
        bad_values=[
            ("experts", 0, "experts is 0"),
            ("experts", 2049, "experts is 2049"),
            ("block", 0, "block is 0"),
            ("block", 5, "pairs has shape [42]"),
        ],
        bad_types=[("expert_mask", torch.int64)],
        wild=[("ids", (7, 1), 8)],
    ),
]
