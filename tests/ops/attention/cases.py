"""Attention's cases for the shared tests."""

import math

import torch

from tenon._testing.attention import merge_call, paged_call, varlen_call
from tenon._testing.memory import BF16, FP16, FP32, filled, int32, scalar
from tests.ops.cache.cases import PAGED, cache_form, cache_scales, head_size, page_size
from tests.support.cases import FAR_ROWS, INT_MAX, Cases, strides
from tests.support.loudness import louden_either, proportional


def lse_form(draw):
    return draw.pick(False, True, True, "transposed")


def mixed_lengths(draw, rows, logits):
    """A server's step, with about so many queries in its longest prompt and so many logits for each head."""

    def sequence():
        kind = draw.pick("decode", "decode", "drafts", "turn", "chunk", "prompt", "no queries", "empty")
        new = {"decode": 1, "drafts": draw.integer(2, 8), "no queries": 0, "empty": 0}.get(kind)
        if new is None:
            new = 16 + draw.size(min(240, rows / 2)) if kind == "turn" else draw.size(rows)
        context = 0 if kind in ("prompt", "empty") else draw.size(logits / count / max(new, 16))
        return new, new + context

    count = 2 + draw.size(draw.limit(4, draw.pick(6, 40)))
    rows /= max(count / 6, 1)
    q_lens, kv_lens = zip(*draw.many(count, sequence), strict=True)
    return {"q_lens": list(q_lens), "kv_lens": list(kv_lens)}


def _batch(draw, prefill):
    """Return the heads, and each sequence's queries and keys."""
    kv_heads = draw.size(draw.limit(2, 4))
    if prefill and draw.chance():
        heads = kv_heads * draw.size(draw.limit(4, 16) / kv_heads)
        lengths = mixed_lengths(draw, draw.limit(140, 3000) / heads, draw.limit(40_000, 3_000_000) / heads)
        return {"heads": (heads, kv_heads)} | lengths
    heads = kv_heads * draw.size(draw.limit(2, 4) if prefill else draw.limit(20, 40) / kv_heads)
    count = draw.size(draw.limit(4, draw.pick(3, 8, 80 if prefill else 300)))
    if prefill:
        q_lens = draw.lengths(count, draw.limit(260, 3000) / max(heads, 3))
        extra = draw.lengths(count, draw.limit(200, 900))
    else:
        q_lens = draw.many(count, lambda: draw.count(draw.pick(1, 1, draw.size(max(6 / count**0.5, 2)))))
        extra = draw.lengths(count, draw.limit(700, 9000) / kv_heads)
    kv_lens = extra
    if prefill:  # A sequence may also have fewer keys than queries.
        forms = draw.many(count, lambda: draw.below(4))
        kv_lens = [(q, q + e, q + e, e)[form] for q, e, form in zip(q_lens, extra, forms, strict=True)]
    return {"heads": (heads, kv_heads), "q_lens": q_lens, "kv_lens": kv_lens}


def query_bounds(draw, q_lens):
    """Usually none or the true one, and otherwise bounds that leave some sequences out or are hints."""
    if draw.chance(0.7):
        return {"max_query_len": draw.pick(0, max(q_lens))}
    return {
        "min_query_len": draw.pick(*q_lens),
        "max_query_len": draw.pick(*q_lens),
        "may_skip": draw.chance(),
    }


def _softmax(draw, kv_lens):
    def bound():
        return draw.size(max(kv_lens) + 1) - 1

    return {
        "causal": draw.chance(0.7),
        "window": (draw.sometimes(bound(), otherwise=-1), draw.sometimes(bound(), otherwise=-1)),
        "scale": draw.sometimes(0.3, 0.05, -0.1, 0.0),
        "soft_cap": draw.sometimes(3.0, 50.0, otherwise=0.0),
        "alibi": draw.sometimes(True, "batch", otherwise=False),
        "sinks": draw.chance(0.25),
        "q_std": draw.sometimes(0.1, 20.0, otherwise=2.0),
        "fp8_q": draw.sometimes(True, "other", otherwise=False),
        "q_scales": draw.pick("scalar", None, "kv_head", "row"),
        "lse": lse_form(draw),
    }


def draw_varlen_attention(draw):
    settings = _batch(draw, prefill=draw.chance(0.8))
    if draw.chance(0.2):
        settings |= {"kv_lens": settings["q_lens"], "qkv": True}
    settings |= {
        "size": head_size(draw),
        "v_size": draw.sometimes(128, head_size(draw)),
        "dtype": draw.half(),
        "page": draw.sometimes(page_size(draw)),
        "margin": draw.sometimes(1, 5, otherwise=0),
    }
    if fp8 := draw.sometimes(True, "other"):
        settings |= {"fp8": fp8, "scales": cache_scales(draw, fp8)}
    settings |= query_bounds(draw, settings["q_lens"])
    return settings | _softmax(draw, settings["kv_lens"]) | draw.placement()


def _output(draw):
    fp8 = draw.pick(True, "other") if draw.chance(0.15) else False
    return {"fp8_out": fp8, "out_scale": draw.pick(None, 0.004) if fp8 else draw.sometimes(0.3)}


def draw_paged_attention(draw):
    prefill = draw.chance(0.5)
    settings = _batch(draw, prefill) | cache_form(draw) | _output(draw)
    if not prefill and draw.chance():
        settings["q_lens"] = settings["q_lens"][0]
    else:
        settings |= query_bounds(draw, settings["q_lens"]) | {"spare_tokens": draw.pick(0, 0, 3)}
    settings["spare_pages"] = draw.pick(0, 2, 2, 300)
    return settings | _softmax(draw, settings["kv_lens"]) | draw.placement()


def draw_merge_attention(draw):
    tokens, heads, size = draw.sizes(draw.limit(12_000, 300_000), draw.limit(40, 3000), 40, 1100)
    settings = {
        "shape": (tokens, heads, size),
        "dtype": draw.floating(),
        "empties": tokens >= 9 and draw.chance(),
        "tokens_with_a": draw.sometimes(draw.integer(0, tokens + 1)),
        "lse": lse_form(draw),
        "lse_std": draw.pick(3.0, 3.0, 200.0),
        "in_place": draw.sometimes("a", "b"),
    }
    return settings | draw.placement() | ({} if settings["in_place"] else _output(draw))


def loud_attention(build, settings):
    call = build(scale=settings["size"] ** -0.5 if settings["scale"] is None else settings["scale"])
    queries = louden_either(call, "q_scale", "q")
    call.arguments["scale"] /= queries * louden_either(call, "k_scale cache.k_scale", "k cache.k")
    louden_either(call, "v_scale cache.v_scale", "v cache.v", "out")
    return call


ATTENTION = {
    "share": 3,
    "loud": loud_attention,
    "core_name": "attention",
    "outputs": "out lse",
    "token_inputs": "q",
    "may_hide": "infinity",
    "any_rank": "alibi_slopes q_scale",
}

# For a sample whose second sequence has three pages of 16 keys
WILD_BATCH = [
    ("block_table", (1, 2), 7),
    ("block_table", (1, 0), -1),
    ("block_table", (0, 0), INT_MAX),
    ("kv_lens", (1,), 81),
    ("kv_lens", (0,), INT_MAX),
    ("kv_lens", (0,), -INT_MAX - 1),
    ("cu_seqlens_q", (2,), 4),
    ("cu_seqlens_q", (0,), -5),
]

# Decodes, drafts, a turn on a longer context, a chunk, a prompt, and sequences with no queries
MIXED_STEP = {"q_lens": [1, 4, 0, 20, 1, 70, 33, 0], "kv_lens": [900, 300, 0, 600, 7, 130, 33, 50]}
FULL_STEP = {
    "q_lens": [1, 4, 0, 100, 1, 700, 333, 0, 8, 17, *[1] * 20],
    "kv_lens": [20_000, 3000, 0, 16_000, 7, 2500, 333, 50, 9000, 5000, *range(100, 4100, 200)],
}

CASES = [
    Cases(
        "varlen_attention",
        varlen_call,
        sample={"alibi": True, "sinks": True},
        options={"causal": True, "scale": 0.25, "window": (1, 0), "soft_cap": 3.0},
        draw=draw_varlen_attention,
        tokens=("q k v out", "lse"),
        strides=strides(free="lse q_scale k_scale v_scale"),
        **ATTENTION,
        fp8=[({"fp8_q": True}, "q"), ({"fp8": True}, "k")],
        entangled={"fp8": {"fp8_q": True, "q_scales": "row", "fp8": True, "scales": "token"}},
        splits={"prefill": {"q_lens": [70, 9], "kv_lens": [200, 9], "heads": (2, 1), "causal": True}},
        full_size={"prefill": {"q_lens": [1500, 700], "heads": (16, 4), "size": 128, "causal": True}},
        threaded={"prefill": {"q_lens": [150, 1, 40], "kv_lens": [300, 90, 40], "causal": True}},
        deepest={"prefill": {"q_lens": [40], "size": 512, "dtype": FP16, "fp8_q": True}},
        far_apart=({"q_lens": [40, FAR_ROWS - 40], "lse": False}, "q k v out"),
        bad_values=[
            ("window", (0, -2), "window_right is -2"),
            ("window", (2**32, 0), "window_left is 4294967296"),
            ("min_query_len", -1, "min_query_len is -1"),
            ("max_query_len", -1, "max_query_len is -1"),
        ],
        refused=[
            ({"size": 520, "v_size": 64}, {}, "q has shape [14, 4, 520]"),
            ({"v_size": 520}, {}, "v has shape [14, 2, 520]"),
            ({}, {"q_scale": scalar(1)}, "q_scale is given"),
            ({"fp8_q": True}, {"q_scale": filled((1,), 1)}, "q_scale has type"),
            *(
                ({"fp8_q": True}, {"q_scale": filled(shape, 1, FP32)}, "q_scale has shape")
                for shape in [(4,), (2, 4), (14, 4), (14, 2, 1), (14, 4, 64)]
            ),
            ({"fp8_q": True}, {"out": filled((14, 4, 64), 1, FP16)}, "out has type"),
            # Query heads must be a multiple of KV heads.
            *(
                ({}, dict.fromkeys("kv", filled((14, n, 64), 1)), "q has shape [14, 4, 64]")
                for n in (0, 3, 8)
            ),
            ({}, {"cu_seqlens_q": int32([]), "cu_seqlens_k": int32([])}, "cu_seqlens_k has shape"),
        ],
        bad_types=[("q", FP32), ("k", FP16), ("cu_seqlens_q", torch.int64), ("sinks", BF16)],
        wild=[
            ("cu_seqlens_q", (2,), INT_MAX),
            ("cu_seqlens_q", (2,), 3),
            ("cu_seqlens_k", (2,), 15),
            ("cu_seqlens_k", (1,), INT_MAX),
            ("cu_seqlens_k", (1,), -INT_MAX - 1),
        ],
    ),
    Cases(
        "paged_attention",
        paged_call,
        sample={"q_lens": [1, 2], "scales": "scalar", "out_scale": 0.5, "alibi": True, "sinks": True},
        configurations={"a prompt among decodes": {"kv_lens": [700, 40], "q_lens": [1, 35]}},
        draw=draw_paged_attention,
        tokens=("q out", "lse"),
        free_sizes={("block_table", 1)},
        **ATTENTION,
        **PAGED | {"strides": strides(free="cache.k_scale cache.v_scale lse q_scale")},
        fp8=[({"fp8": True}, "cache.k"), ({"fp8_q": True}, "q"), ({"fp8_out": True}, "out")],
        entangled={"packed fp8": {"layout": "packed", "fp8": True, "scales": "scalar"}},
        splits={
            "decode": {"kv_lens": [2000, 3, 500], "heads": (4, 1)},
            "mixed": MIXED_STEP | {"heads": (2, 1), "size": 32},
        },
        full_size={
            "decode": {"kv_lens": [8192, 3, 5000], "heads": (32, 8), "size": 128},
            "mixed": FULL_STEP | {"heads": (32, 8), "size": 128},
            "mixed fp8": FULL_STEP
            | {"heads": (8, 1), "size": 256, "fp8": True, "scales": "token", "fp8_q": True},
        },
        threaded={
            "split decode": {"kv_lens": [1500, 0, 600], "heads": (3, 1), "sinks": True},
            "split panel": {"kv_lens": [1100], "q_lens": 5, "heads": (8, 1), "window": (900, -1)},
        },
        deepest={"decode": {"size": 512, "dtype": FP16, "layout": "classic", "fp8": True}},
        bad_values=[
            ("cache.layout", "shuffled", "cache.k has shape"),
            ("cu_seqlens_q", None, "q has shape [3, 4, 64]"),
            ("scale", math.nan, "scale is nan"),
            ("scale", 1e39, "scale is inf"),
            ("soft_cap", -1.0, "soft_cap is -1"),
            ("window", (-2, 0), "window_left is -2"),
        ],
        bad_types=[("block_table", torch.int64), ("kv_lens", torch.int64), ("out", FP16), ("lse", BF16)],
        wild=WILD_BATCH,
    ),
    Cases(
        "merge_attention",
        merge_call,
        sample={"out_scale": 0.5},
        options={"tokens_with_a": 3},
        draw=draw_merge_attention,
        loud=proportional("a b", "out"),
        outputs="out lse",
        tokens=("a b out", "lse_a lse_b lse"),
        token_inputs="a b",
        may_hide="infinity",
        strides=strides(free="lse_a lse_b lse"),
        fp8=[({"fp8_out": True}, "out")],
        entangled={"in place": {"in_place": "a"}},
        far_apart=({"shape": (FAR_ROWS, 3, 64), "lse": False}, "a b out"),
        bad_values=[("tokens_with_a", -2, "tokens_with_a is -2")],
        bad_types=[("b", FP16)],
    ),
]
