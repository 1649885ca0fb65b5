"""The cache write's cases for the shared tests."""

import functools

import torch

from tenon._testing.cache import LAYOUTS, empty_cache, write_cache_call
from tenon._testing.memory import BF16, FP16, filled
from tests.support.cases import Cases, round_up, strides
from tests.support.loudness import louden, named


def head_size(draw):
    return draw.pick(64, 128, draw.size(512, 8), draw.size(512))


def page_size(draw):
    return draw.pick(1, 16, 16, 32, 64, 128, draw.size(draw.limit(70, 300)))


def cache_scales(draw, fp8):
    kinds = [None, "scalar", *(["token", "token_by_head"] if fp8 else [None])]
    return draw.sometimes((draw.pick(*kinds), draw.pick(*kinds)), otherwise=draw.pick(*kinds))


def cache_form(draw):
    """The settings of a cache, with sizes that its layout can hold."""
    layout, fp8, size, page = draw.pick(*LAYOUTS), draw.fp8(), head_size(draw), page_size(draw)
    run = 16 if fp8 else 8
    return {
        "dtype": draw.half(),
        "layout": layout,
        "fp8": fp8,
        "size": round_up(size, run if layout in ("classic", "shuffled") else 1),
        "v_size": draw.sometimes(head_size(draw)),
        "page": round_up(page, run if layout == "shuffled" else 1),
        "scales": cache_scales(draw, fp8),
    }


def tokens_and_heads(draw):
    tokens, heads = draw.sizes(draw.limit(120, 2000), draw.limit(70, 1000), 40)
    return draw.count(tokens), (heads, draw.size(min(heads, 8)))


def slot_settings(draw):
    return {"skips": draw.chance(0.4), "spare_tokens": draw.sometimes(1, 3, otherwise=0)} | draw.placement()


def draw_write_cache(draw):
    tokens, heads = tokens_and_heads(draw)
    settings = {"tokens": tokens, "heads": heads[1], "qkv": draw.chance(0.3), "cache_pad": draw.pad()}
    return settings | cache_form(draw) | slot_settings(draw)


def loud_write_cache(build, _):
    call = build()
    for side in "kv":
        match [scale.dim() for scale in named(call, f"cache.{side}_scale")]:
            case []:
                louden(call, side, f"cache.{side}")
            case [3]:
                louden(call, side, f"cache.{side}_scale")
            case _:
                louden(call, f"{side} cache.{side}_scale")
    return call


_cache = functools.partial(empty_cache, dtype=BF16, blocks=3, heads=2, size=64)

PAGED = {
    "strides": strides(free="cache.k_scale cache.v_scale lse"),
    "reported": {"cache.k": "cache.k", "cache.v": "cache.v"},
}

CASES = [
    Cases(
        "write_cache",
        write_cache_call,
        sample={"scales": "scalar"},
        options={"fp8": True},
        draw=draw_write_cache,
        loud=loud_write_cache,
        outputs="cache.k cache.v",
        returned="",
        tokens=("k v slots",),
        token_inputs="k v",
        free_sizes={("slots", 0)},
        **PAGED,
        fp8=[({"fp8": True}, "cache.k")],
        entangled={
            "packed": {"layout": "packed"},
            "token scales": {"layout": "shuffled", "fp8": True, "scales": "token"},
        },
        bad_values=[
            ("cache.layout", "NHD", "cache.layout is 'NHD'"),
            ("cache.layout", "hnd", "cache.k has shape [3, 16, 2, 64]"),
            ("cache.layout", "classic", "cache.k has shape [3, 16, 2, 64]"),
        ],
        refused=[
            ({"v_size": 513}, {}, "cache.v has shape"),
            ({}, dict.fromkeys("kv", filled((4, 2, 64), 1)), "slots has shape [5]"),
            ({}, {"cache": _cache("shuffled", page=12)}, "cache.k has shape"),
            ({}, {"cache": _cache("nhd", page=0)}, "cache.k has shape"),
            ({}, {"cache": _cache("nhd", page=16, scales="token")}, "k_scale has shape"),
            ({"size": 68}, {"cache": _cache("classic", page=16)}, "cache.k has shape"),
        ],
        bad_types=[
            ("slots", torch.int32),
            ("cache.k", torch.uint8),
            ("cache.k", FP16),
            ("cache.v", torch.float8_e4m3fn),
            ("cache.k_scale", BF16),
        ],
        wild=[("slots", (2,), 48), ("slots", (0,), -2)],
    )
]
