"""MLA's cases for the shared tests."""

import math

import torch

from tenon._testing.memory import BF16, FP16, FP32, int32, scalar
from tenon._testing.mla import FULL, merge_parts_call, mla_call, prepare_call, write_mla_call
from tests.ops.attention.cases import FULL_STEP, WILD_BATCH, lse_form, mixed_lengths, query_bounds
from tests.ops.cache.cases import page_size, slot_settings
from tests.ops.rope.cases import turn
from tests.support.cases import FAR_ROWS, Cases, strides
from tests.support.loudness import louden, louden_either, named, proportional, with_settings


def _cache_form(draw):
    odd = (draw.size(512), draw.sometimes(0, otherwise=draw.size(64)))
    return {
        "size": draw.pick(FULL, FULL, odd),
        "dtype": draw.half(),
        "page": page_size(draw),
        "fp8": draw.fp8(),
        "scales": draw.chance(0.8),
        "joined": draw.chance(),
        "cache_pad": draw.pad(),
    }


def draw_mla_attention(draw):
    count = draw.size(draw.limit(3, draw.pick(2, 8, 150)))
    heads, queries = draw.sizes(draw.limit(72, 400) / count, 130, 8)
    keys = min(draw.limit(150, 3000), draw.limit(4000, 200_000) / (heads * queries))
    settings = _cache_form(draw) | {
        "kv_lens": draw.lengths(count, keys),
        "q_lens": queries,
        "heads": heads,
        "table": draw.pick("matrix", "matrix", "list", "last_page"),
        "spare_pages": draw.pick(1, 2, 300),
        "fp8_q": draw.sometimes(True, "other", otherwise=False),
        "causal": draw.chance(0.8),
        "q_std": draw.sometimes(0.1, 20.0, otherwise=2.0),
        "lse": lse_form(draw),
    }
    if draw.chance():
        settings["q_lens"] = draw.lengths(count, count * queries)
        if draw.chance():
            heads = settings["heads"] = draw.size(draw.limit(3, 24))
            settings |= mixed_lengths(draw, draw.limit(50, 600) / heads, draw.limit(6000, 400_000) / heads)
        settings |= query_bounds(draw, settings["q_lens"])
        settings.pop("min_query_len", None)
        settings["spare_tokens"] = draw.pick(0, 0, 2)
    if draw.chance(0.25):
        ranks = draw.integer(1, 4)
        settings["shard"] = (draw.below(ranks), ranks, draw.pick(1, 3, 16))
        settings["global_lens"] = draw.pick("each", "summed", "each" if settings["causal"] else None)
    return settings | draw.placement()


def draw_write_mla_cache(draw):
    tokens = draw.count(draw.size(draw.limit(40, 500)))
    return {"tokens": tokens} | _cache_form(draw) | slot_settings(draw)


def draw_mla_prepare(draw):
    tokens, heads = draw.sizes(draw.limit(60, 600), 300, 130)
    settings = {"tokens": tokens, "heads": heads} | _cache_form(draw) | slot_settings(draw)
    rope_size = settings["size"][1]
    return settings | {
        "queries": draw.sometimes(draw.integer(0, tokens)),
        "fp8_q": draw.fp8(),
        "turn": turn(draw, tokens, rope_size) if rope_size >= 2 and draw.chance(0.8) else None,
        "rope_first": draw.chance(0.3),
        "all_queries": draw.chance(),
    }


def draw_merge_parts(draw):
    parts, *shape = draw.sizes(draw.limit(20_000, 500_000), 70, draw.limit(20, 600), 40, 600)
    return {
        "shape": (draw.count(parts), *shape),
        "dtype": draw.floating(),
        "empties": draw.chance(),
        "lse": lse_form(draw),
        "lse_std": draw.pick(3.0, 3.0, 200.0),
        "by_token": draw.chance(0.3),
        **draw.placement(),
    }


def loud_mla_attention(build, _):
    call = build()
    queries = louden_either(call, "q_scale", "q_latent q_rope")
    call.arguments["scale"] /= queries * louden_either(call, "kv_scale", "cache", "out")
    return call


def loud_write_mla_cache(build, _):
    call = build()
    louden(call, "kv_latent k_rope kv_scale", "" if named(call, "kv_scale") else "cache")
    return call


FREE_SIZES = {("cache", 0), ("cache", 1), ("slots", 0), ("block_table", 1)}
IGNORED_SCALES = [({}, {name: scalar(1)}, f"{name} is given") for name in ("q_scale", "kv_scale")]

CASES = [
    Cases(
        "mla_attention",
        mla_call,
        sample={
            "kv_lens": [10, 80],
            "q_lens": [1, 2],
            "fp8": True,
            "fp8_q": True,
            "shard": (1, 2, 1),
            "global_lens": "summed",
        },
        configurations={"long": {"kv_lens": [700, 40]}},
        draw=draw_mla_attention,
        share=3,
        loud=loud_mla_attention,
        outputs="out lse",
        tokens=("q_latent q_rope out", "lse"),
        token_inputs="q_latent q_rope",
        may_hide="infinity",
        strides=strides(free="lse"),
        free_sizes=FREE_SIZES,
        fp8=[({"fp8": True}, "cache"), ({"fp8_q": True}, "q_latent")],
        entangled={"by a list of pages": {"table": "last_page", "joined": True}},
        splits={"decode": {"kv_lens": [400, 3, 70], "heads": 2}},
        full_size={
            "decode": {"kv_lens": [8192, 3, 5000], "q_lens": 2, "heads": 16, "fp8": True},
            "mixed": FULL_STEP | {"heads": 16},
        },
        threaded={
            "split and streamed": {"kv_lens": [1500, 0, 600, 9], "heads": 3, "fp8": True},
            "split jobs of two panels": {"kv_lens": [800, 2], "q_lens": 3, "heads": 67},
            "every partial result in use": {"kv_lens": [48 * 256], "heads": 9, "size": (24, 8)},
            "parts that see no key": {"kv_lens": [520], "q_lens": 520, "heads": 1, "size": (24, 8)},
        },
        deepest={
            "tiled": {"heads": 128, "dtype": FP16, "fp8": True},
            "streamed": {"heads": 1, "dtype": FP16, "fp8": True, "fp8_q": True},
        },
        far_apart=(
            {"kv_lens": [30] * (FAR_ROWS // 4), "q_lens": 4, "heads": 1, "lse": False},
            "q_latent q_rope out",
        ),
        bad_values=[
            ("scale", math.inf, "scale is inf"),
            ("max_query_len", -1, "max_query_len is -1"),
            ("cu_seqlens_q", None, "q_latent has shape [3, 4, 512]"),
            ("kv_lens", None, "kv_lens is missing"),
            ("shard.rank", 2, "rank is 2"),
            ("shard.rank", -1, "rank is -1"),
            ("shard.ranks", 0, "ranks is 0"),
            ("shard.interleave", 0, "interleave is 0"),
            ("shard.interleave", 2**29, "interleave is 536870912"),
            ("shard.global_lens", None, "global_lens is missing"),
        ],
        refused=[
            *IGNORED_SCALES,
            ({"size": (520, 8)}, {}, "q_latent has shape [2, 4, 520]"),
            ({"size": (8, 72)}, {}, "q_rope has shape [2, 4, 72]"),
            ({"table": "last_page"}, {"kv_lens": int32([5, 40])}, "last_page_lens is"),
        ],
        bad_types=[
            ("q_latent", FP32),
            ("q_rope", BF16),
            ("cache", FP16),
            ("cache", torch.uint8),
            ("out", FP32),
            ("shard.global_lens", torch.int64),
        ],
        wild=WILD_BATCH,
    ),
    Cases(
        "write_mla_cache",
        write_mla_call,
        sample={"fp8": True},
        draw=draw_write_mla_cache,
        loud=loud_write_mla_cache,
        outputs="cache",
        returned="",
        tokens=("kv_latent k_rope slots",),
        token_inputs="kv_latent k_rope",
        free_sizes=FREE_SIZES,
        fp8=[({"fp8": True}, "cache")],
        refused=[({"size": (520, 8)}, {}, "kv_latent has shape [5, 520]")],
        bad_types=[("k_rope", FP16), ("slots", torch.int32)],
        wild=[("slots", (2,), 48)],
    ),
    Cases(
        "mla_prepare",
        prepare_call,
        sample={"fp8": True, "fp8_q": True, "turn": {"offsets": True}},
        draw=draw_mla_prepare,
        loud=with_settings(gain=2.0**15, fp8=True, fp8_q=True, scales=True),
        outputs="q_out cache",
        returned="q_out",
        tokens=("q_latent q_rope kv_latent k_rope slots q_out rotation.positions rotation.offsets",),
        token_inputs="q_latent q_rope kv_latent k_rope",
        free_sizes=FREE_SIZES,
        fp8=[({"fp8": True}, "cache"), ({"fp8_q": True}, "q_out")],
        entangled={"of slices": {"joined": True, "turn": None}},
        threaded={"many rows": {"tokens": 90, "queries": 20, "fp8": True, "fp8_q": True, "skips": True}},
        far_apart=({"tokens": FAR_ROWS, "heads": 1, "size": (64, 64)}, "q_latent q_rope kv_latent q_out"),
        bad_values=[("rotation.width", 66, "width is 66"), ("rotation.style", "llama", "style is 'llama'")],
        refused=IGNORED_SCALES,
        bad_types=[("q_latent", FP16), ("q_out", FP16)],
        wild=[("slots", (4,), 2**32 + 1), ("rotation.positions", (1,), 100)],
    ),
    Cases(
        "merge_parts",
        merge_parts_call,
        sample={},
        draw=draw_merge_parts,
        loud=proportional("parts", "out"),
        outputs="out lse",
        tokens=("out", "parts lse", "part_lse"),
        token_inputs="parts",
        strides=strides(free="part_lse lse"),
        threaded={"wide heads": {"shape": (5, 9, 3, 600), "empties": True}},
        bad_types=[("out", FP32), ("part_lse", BF16)],
    ),
]
