"""RoPE's cases for the shared tests."""

from functools import partial

import torch

from tenon._testing.memory import FP16, FP32
from tenon._testing.rope import rope_and_cache_call, rope_call
from tests.ops.cache.cases import PAGED, cache_form, head_size, slot_settings, tokens_and_heads
from tests.support.cases import FAR_ROWS, Cases
from tests.support.loudness import proportional


def turn(draw, tokens, size):
    """The settings of a rotation, for heads of at least two elements."""
    return {
        "width": draw.size(size, 2) if size % 2 or draw.chance(0.4) else 0,
        "style": draw.pick("neox", "gptj"),
        "tail": draw.chance(0.3),
        "per_element": draw.chance(0.2),
        "offsets": draw.chance(0.3),
        "axes": draw.pick(0, 0, 0, 1, 3),
        "wild": tokens >= 4 and draw.chance(0.2),
    } | ({"table": FP32} if draw.chance() else {})


def draw_rope(draw):
    (tokens, heads), size = tokens_and_heads(draw), max(head_size(draw), 2)
    settings = {"tokens": tokens, "heads": heads[: draw.pick(1, 2, 2)], "size": size, "dtype": draw.half()}
    views = {"in_place": draw.chance(), "qkv": draw.chance(0.3)} | draw.placement()
    norms = {"norm": draw.pick("", "", "qk", "q", "k"), "norm_eps": draw.pick(1e-6, 0.1)}
    return settings | views | norms | turn(draw, tokens, size)


def draw_rope_and_cache(draw):
    (tokens, heads), form = tokens_and_heads(draw), cache_form(draw)
    form["size"] = max(form["size"], 2)
    settings = {
        "tokens": tokens,
        "heads": heads,
        "norm": draw.pick("", "", "qk", "qk", "q", "k"),
        "norm_eps": draw.pick(1e-6, 0.1),
        "k_out": draw.chance(),
        "zeros": draw.chance(0.3),
        "in_place": draw.chance(),
        "qkv": draw.chance(0.3),
    }
    return settings | form | slot_settings(draw) | turn(draw, tokens, form["size"])


def loud_rope_and_cache(build, settings):
    scales = settings["scales"] if settings["scales"] in ("token", "token_by_head") else "scalar"
    return build(k_gain=2.0**15, k_out=False, scales=scales)


CASES = [
    Cases(
        "rope",
        rope_call,
        sample={"offsets": True, "norm": "qk"},
        options={"heads": (4,), "style": "gptj", "width": 16, "tail": True},
        draw=draw_rope,
        loud=lambda build, settings: proportional("q k", "q_out k_out")(partial(build, norm=""), settings),
        outputs="q_out k_out",
        returned="q_out k_out",
        tokens=("q k q_out k_out rotation.positions rotation.offsets",),
        token_inputs="q k",
        entangled={"in a QKV matrix": {"qkv": True, "in_place": True}},
        far_apart=({"tokens": FAR_ROWS}, "q k q_out k_out"),
        bad_values=[
            ("k", None, "k_out is given"),
            ("norm_eps", -1.0, "norm_eps is -1"),
            ("rotation.style", "llama", "style is 'llama'"),
            ("rotation.width", 31, "width is 31"),
            ("rotation.width", -2, "width is -2"),
            ("rotation.width", 66, "width is 66"),
            ("rotation.width", 48, "cos has shape [50, 32]"),
        ],
        refused=[
            ({"size": 514}, {}, "q has shape [5, 4, 514]"),
            ({"axes": 257}, {}, "positions has shape [257, 5]"),
        ],
        bad_types=[
            ("q", FP32),
            ("k_norm_weight", FP32),
            ("rotation.positions", torch.int32),
            ("rotation.cos", FP16),
            ("rotation.sin", FP32),
        ],
        wild=[("rotation.positions", (3,), -(2**63)), ("rotation.offsets", (3,), 2**63 - 1)],
    ),
    Cases(
        "rope_and_cache",
        rope_and_cache_call,
        sample={"norm": "qk", "zeros": True, "offsets": True, "scales": "scalar"},
        options={"fp8": True, "norm_eps": 0.1},
        draw=draw_rope_and_cache,
        loud=loud_rope_and_cache,
        outputs="q_out k_out zeros cache.k cache.v",
        returned="q_out",
        tokens=("q k v slots q_out k_out zeros rotation.positions rotation.offsets",),
        token_inputs="q k v",
        free_sizes={("slots", 0)},
        **PAGED,
        fp8=[({"fp8": True}, "cache.k")],
        entangled={"packed": {"layout": "packed", "qkv": True, "in_place": True}},
        bad_values=[("norm_eps", -1.0, "norm_eps is -1")],
        bad_types=[("q_norm_weight", FP32)],
        wild=[("slots", (4,), 2**32 + 1), ("rotation.positions", (1,), 100)],
    ),
]
