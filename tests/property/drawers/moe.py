"""Draws the router, the sort and the expert layer."""

import torch

from tenon._testing.memory import BF16, FP16, FP32
from tenon._testing.moe import moe_call
from tenon._testing.routing import route_call, sort_call
from tests.property.dice import round_up
from tests.property.drawers.rowwise import activation_options


def route(dice):
    tokens, experts = dice.sizes(dice.limit(3000, 100_000), dice.limit(20, 5000), 2048)
    groups = dice.size(min(experts, 70)) if dice.chance(0.4) else 1
    experts -= experts % groups
    kept = dice.size(groups)
    scoring, bias = dice.pick("softmax", "sigmoid"), dice.pick(None, None, BF16, FP16, FP32)
    # With a bias, the builder must find rows in which no two of the best keys are almost equal.
    top_k = dice.size(min(experts // groups * kept, 16 if bias else 64))
    return route_call, {
        "tokens": tokens,
        "experts": experts,
        "top_k": top_k,
        "dtype": dice.floating(),
        "scoring": scoring,
        "bias": bias,
        "values": dice.sometimes("ties", "wild" if tokens >= 6 else "ties", otherwise="normal"),
        "std": 2.0 if bias else dice.pick(2.0, 20.0),
        "groups": groups,
        "kept_groups": kept,
        "renormalize": dice.chance(),
        "scale": dice.pick(1.0, 2.5, -1.5),
        "shared": dice.sometimes(1, dice.size(64), otherwise=0),
        "source_rows": dice.chance(0.3),
        "padding": dice.sometimes(torch.uint8, otherwise=None),
        **dice.placement(),
    }


def _choices(dice, tokens, experts, most_top_k):
    among = dice.sometimes(min(experts + dice.size(2 * experts), 2048))
    return {
        "tokens": tokens,
        "experts": experts,
        "among": among,
        "top_k": dice.size(min(among or experts, most_top_k)),
        "routing": dice.pick("even", "even", "skewed", "repeated"),
        "skips": dice.chance(0.3),
        "live": dice.sometimes(dice.randint(-1, tokens + 1)),
    }


def sort_experts(dice):
    tokens, top_k = dice.sizes(dice.limit(1500, 30_000), 6000, 64)
    experts = dice.size(min(dice.limit(300, 2048), 1_000_000 / tokens))
    block = dice.pick(1, 16, 32, dice.size(130))
    return sort_call, _choices(dice, tokens, experts, top_k) | {"block": block, "pad": dice.pad()}


def _layer_sizes(dice):
    """Return the most tokens, experts, choices of a token, D and I."""
    if dice.large:  # Long sums in either product, full tiles of rows, or many experts
        return dice.pick(
            (8, 4, 4, 7200, 130), (8, 4, 4, 260, 2000), (700, 6, 3, 600, 400), (200, 70, 8, 300, 140)
        )
    return dice.pick((4, 3, 2, 600, 40), (4, 2, 2, 140, 270), (70, 4, 3, 70, 40), (8, 20, 8, 64, 32))


def moe(dice):
    scheme = dice.pick("none", "none", "tensor", "token", "block", "block", "mxfp4")
    tokens, experts, top_k, *size = _layer_sizes(dice)
    gated, shuffled = dice.chance(0.85), dice.chance(0.3)
    interleaved = gated and dice.chance(0.15)
    step = 32 if scheme == "mxfp4" else 16 if shuffled or interleaved else dice.pick(1, 16, 16)
    hidden, inner = (round_up(dice.size(high), step) for high in size)
    settings = _choices(dice, dice.size(tokens), dice.size(experts), top_k) | {
        "size": (hidden, round_up(inner, 128) if scheme == "block" and dice.chance() else inner),
        "dtype": dice.half(),
        "scheme": scheme,
        "gated": gated,
        "shuffled": shuffled,
        "interleaved": interleaved,
        "bias": dice.sometimes(BF16, FP16, FP32),
        "weight_first": dice.chance(0.2),
        "in_place": dice.chance(0.2),
        "exact": dice.chance(0.7),
        "weight_pad": dice.pad(),
    }
    if scheme == "mxfp4":
        settings |= {"as_bytes": dice.chance(0.3), "shuffled_scales": dice.chance()}
    elif scheme != "none":
        settings |= {
            "codes": dice.pick("fp8", "other", "fp8" if scheme == "block" else torch.int8),
            "row_scales": dice.chance(),
            "by_column": dice.chance(0.3),
            "quantised_x": not settings["in_place"] and dice.chance(0.3),
            "static": dice.pick("", "x", "h", "xh") if scheme == "tensor" else "",
        }
    return moe_call, settings | dice.placement() | activation_options(dice)
