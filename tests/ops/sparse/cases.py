"""The cases of the indexer and of sparse MLA for the shared tests."""

import math

import torch

from tenon._testing.memory import BF16, FP16, FP32, int32, normal
from tenon._testing.mla import FULL
from tenon._testing.sparse import (
    index_logits_call,
    select_keys_call,
    sparse_mla_call,
    top_keys_call,
    write_index_call,
    write_scaled_call,
)
from tests.ops.attention.cases import lse_form
from tests.ops.cache.cases import page_size, slot_settings
from tests.support.cases import FAR_ROWS, INT_MAX, Cases, round_up, strides
from tests.support.loudness import louden, with_settings


def _index_cache(draw):
    shuffled = draw.chance(0.3)
    return {
        "page": round_up(page_size(draw), 16 if shuffled else 1),
        "shuffled": shuffled,
        "other": draw.chance(0.2),
    }


def _write(draw):
    tokens = draw.count(draw.size(draw.limit(40, 500)))
    return {"tokens": tokens, "std": draw.sometimes(1e-5, 0.0, 300.0, otherwise=1.0)} | slot_settings(draw)


def draw_write_index(draw):
    return _write(draw) | _index_cache(draw) | {"dtype": draw.half()}


def draw_write_scaled(draw):
    return _write(draw) | {"page": page_size(draw), "other": draw.chance(0.2)}


def _batch(draw, tokens, keys):
    count, queries = draw.sizes(tokens, 40, 8)
    q_lens = draw.lengths(count, count * queries) if draw.chance() else queries
    return {"kv_lens": draw.lengths(count, keys / queries), "q_lens": q_lens}


def draw_index_logits(draw):
    settings = _batch(draw, draw.limit(6, 60), draw.limit(500, 30_000)) | _index_cache(draw)
    if draw.chance(0.3):
        settings |= {"page": None, "shuffled": False}
    return (
        settings
        | {"heads": draw.pick(32, 64, draw.size(64)), "window": draw.sometimes(0, 9, 70)}
        | draw.placement()
    )


def draw_select_keys(draw):
    return draw_index_logits(draw) | {"k": draw.size(draw.limit(100, 2048))}


def draw_top_keys(draw):
    count = draw.size(draw.limit(3, 200))
    return {
        "lens": draw.lengths(count, draw.limit(6000, 300_000)),
        "k": draw.size(draw.limit(300, 2048)),
        "values": draw.pick("normal", "crowded", "tied", "special"),
        "margin": draw.pick(None, 0, 3, 8),
        **draw.placement(),
    }


def draw_sparse_mla(draw):
    heads, k = draw.sizes(draw.limit(1500, 40_000), 130, draw.limit(150, 2048))
    settings = _batch(draw, draw.limit(4, 40), draw.limit(400, 6000)) | {
        "heads": heads,
        "k": k,
        "size": draw.pick(FULL, FULL, (draw.size(512), draw.sometimes(0, otherwise=draw.size(64)))),
        "dtype": draw.half(),
        "page": page_size(draw),
        "table": draw.chance(),
        "holes": draw.chance(0.4),
        "counts": draw.chance(0.3),
        "lse": lse_form(draw),
        "q_std": draw.sometimes(0.1, 20.0, otherwise=2.0),
    }
    if settings["dtype"] == BF16 and settings["size"] == FULL:
        settings["scaled"] = draw.fp8()
    return settings | draw.placement()


def loud_sparse_mla(build, _):
    call = build()
    call.arguments["scale"] /= louden(call, "q_latent q_rope") * louden(call, "cache", "out")
    return call


def cache_strides(call, name):
    tensor = call.tensors()[name]
    if tensor.itemsize == 1 and tensor.shape[-1] in (132, 656):
        return "aligned"
    return strides(free="lse")(call, name)


WRITES = {
    "outputs": "cache",
    "returned": "",
    "loud": with_settings(std=4000.0),
    "strides": cache_strides,
    "fp8": [({}, "cache")],
    "wild": [("slots", (2,), 48), ("slots", (0,), -2)],
}
SCORES = {
    "loud": with_settings(),
    "reported": {"keys.codes": "keys", "keys.scales": "key_scales"},
    "tokens": ("q weights ends starts keys.sequences out",),
    "token_inputs": "q weights",
    "strides": cache_strides,
    "fp8": [({}, "q")],
    "entangled": {"packed": {"page": None}},
    "bad_types": [("weights", BF16), ("keys.codes", torch.uint8), ("ends", torch.int64)],
    "refused": [
        ({"heads": 65}, {}, "q has shape"),
        ({"page": 8, "shuffled": False}, {"keys.shuffled": True}, "keys has shape"),
        ({}, {"keys.block_table": None}, "block_table is missing"),
        ({}, {"keys.scales": normal((3,), FP32)}, "block_table is given"),
        ({}, {"keys.block_table": int32([[1]] * 3)}, "block_table has shape"),
    ],
    "wild": [
        ("ends", (1,), INT_MAX),
        ("starts", (0,), -1),
        ("keys.sequences", (2,), 2),
        ("keys.block_table", (1, 1), 7),
    ],
}
SCORED = {"q_lens": [1, 2], "window": 30}
TABLE_SIZES = {("keys.codes", 0), ("keys.codes", 1), ("keys.block_table", 0), ("keys.block_table", 1)}

CASES = [
    Cases(
        "write_index_cache",
        write_index_call,
        sample={},
        options={"shuffled": True},
        draw=draw_write_index,
        tokens=("k slots",),
        token_inputs="k",
        free_sizes={("k", 0), ("cache", 0), ("cache", 1)},
        bad_types=[("cache", torch.uint8), ("slots", torch.int32)],
        refused=[({"page": 8}, {"shuffled": True}, "cache has shape")],
        far_apart=({"tokens": FAR_ROWS}, "k"),
        **WRITES,
    ),
    Cases(
        "write_scaled_mla_cache",
        write_scaled_call,
        sample={},
        draw=draw_write_scaled,
        tokens=("kv_latent k_rope slots",),
        token_inputs="kv_latent k_rope",
        free_sizes={("cache", 0), ("cache", 1)},
        bad_types=[("kv_latent", FP16), ("k_rope", FP16), ("cache", BF16)],
        far_apart=({"tokens": FAR_ROWS}, "kv_latent k_rope"),
        **WRITES,
    ),
    Cases(
        "index_logits",
        index_logits_call,
        sample=SCORED,
        options={"shuffled": True},
        draw=draw_index_logits,
        free_sizes={*TABLE_SIZES, ("out", 1)},
        threaded={"long": {"kv_lens": [1500, 3]}},
        **SCORES,
    ),
    Cases(
        "select_keys",
        select_keys_call,
        sample=SCORED,
        options={"shuffled": True},
        draw=draw_select_keys,
        may_hide="all",
        free_sizes=TABLE_SIZES,
        size_options="k",
        **SCORES,
    ),
    Cases(
        "top_keys",
        top_keys_call,
        sample={},
        draw=draw_top_keys,
        loud=with_settings(),
        tokens=("logits ends starts out",),
        token_inputs="logits",
        may_hide="all",
        free_sizes={("logits", 1)},
        size_options="k",
        configurations={"long": {"lens": [17_000, 100], "k": 300}},
        splits={"ties": {"lens": [5000], "k": 300, "values": "tied"}},
        full_size={"ties": {"lens": [100_000] * 8, "k": 2048, "values": "tied"}},
        bad_values=[("k", -1, "k is -1"), ("k", 7, "out has shape [2, 8]")],
        bad_types=[("logits", BF16), ("out", torch.int64)],
        wild=[("ends", (1,), INT_MAX), ("ends", (1,), -4), ("starts", (0,), -1)],
    ),
    Cases(
        "sparse_mla_attention",
        sparse_mla_call,
        sample={"q_lens": [1, 2], "counts": True},
        draw=draw_sparse_mla,
        share=2,
        loud=loud_sparse_mla,
        outputs="out lse",
        tokens=("q_latent q_rope indices counts sequences out", "lse"),
        token_inputs="q_latent q_rope",
        may_hide="infinity",
        strides=cache_strides,
        free_sizes={("cache", 0), ("cache", 1), ("indices", 1), ("block_table", 0), ("block_table", 1)},
        fp8=[({"scaled": True}, "cache")],
        entangled={"scaled": {"scaled": True, "table": False}},
        configurations={"long": {"kv_lens": [700], "k": 400, "scaled": True}},
        splits={"decode": {"kv_lens": [400, 3], "k": 256, "heads": 2}},
        full_size={"decode": {"kv_lens": [5000] * 8, "k": 2048, "heads": 16, "scaled": True}},
        threaded={"many heads": {"heads": 130}},
        deepest={"many heads": {"heads": 64, "scaled": True}},
        bad_values=[("scale", math.nan, "scale is nan")],
        bad_types=[("cache", FP16), ("indices", torch.int64)],
        refused=[
            ({"k": 16385}, {}, "indices has shape"),
            ({"q_lens": [1, 1]}, {"block_table": None}, "block_table is missing"),
        ],
        wild=[
            ("indices", (1, 3), INT_MAX),
            ("indices", (0, 0), -2),
            ("sequences", (2,), -1),
            ("block_table", (0, 0), 99),
        ],
        far_apart=({"kv_lens": [90], "q_lens": FAR_ROWS, "heads": 1}, "q_latent q_rope out"),
    ),
]
