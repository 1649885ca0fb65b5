"""Draws the MLA operators."""

from tenon._testing.mla import FULL, merge_parts_call, mla_call, prepare_call, write_mla_call
from tests.property.drawers.attention import lse_form, query_bounds
from tests.property.drawers.rope import page_size, slot_settings, turn


def _cache_form(dice):
    odd = (dice.size(512), dice.sometimes(0, otherwise=dice.size(64)))
    return {
        "size": dice.pick(FULL, FULL, odd),
        "dtype": dice.half(),
        "page": page_size(dice),
        "fp8": dice.fp8(),
        "scales": dice.chance(0.8),
        "joined": dice.chance(),
        "cache_pad": dice.pad(),
    }


def mla_attention(dice):
    count = dice.size(dice.limit(3, dice.pick(2, 8, 150)))
    heads, queries = dice.sizes(dice.limit(72, 400) / count, 130, 8)
    keys = min(dice.limit(150, 3000), dice.limit(4000, 200_000) / (heads * queries))
    settings = _cache_form(dice) | {
        "kv_lens": dice.lengths(count, keys),
        "q_lens": queries,
        "heads": heads,
        "table": dice.pick("matrix", "matrix", "list", "last_page"),
        "spare_pages": dice.pick(1, 2, 300),
        "fp8_q": dice.sometimes(True, "other", otherwise=False),
        "causal": dice.chance(0.8),
        "q_std": dice.sometimes(0.1, 20.0, otherwise=2.0),
        "lse": lse_form(dice),
    }
    if dice.chance():
        settings["q_lens"] = dice.lengths(count, count * queries)
        settings["max_query_len"] = query_bounds(dice, settings["q_lens"])["max_query_len"]
        settings["spare_tokens"] = dice.pick(0, 0, 2)
    if dice.chance(0.25):
        ranks = dice.randint(1, 4)
        settings["shard"] = (dice.randrange(ranks), ranks, dice.pick(1, 3, 16))
        settings["global_lens"] = dice.pick("each", "summed", "each" if settings["causal"] else None)
    return mla_call, settings | dice.placement()


def write_mla_cache(dice):
    tokens = dice.count(dice.size(dice.limit(40, 500)))
    return write_mla_call, {"tokens": tokens} | _cache_form(dice) | slot_settings(dice)


def mla_prepare(dice):
    tokens, heads = dice.sizes(dice.limit(60, 600), 300, 130)
    settings = {"tokens": tokens, "heads": heads} | _cache_form(dice) | slot_settings(dice)
    rope_size = settings["size"][1]
    return prepare_call, settings | {
        "queries": dice.sometimes(dice.randint(0, tokens)),
        "fp8_q": dice.fp8(),
        "turn": turn(dice, tokens, rope_size) if rope_size >= 2 and dice.chance(0.8) else None,
        "rope_first": dice.chance(0.3),
        "all_queries": dice.chance(),
    }


def merge_parts(dice):
    parts, *shape = dice.sizes(dice.limit(20_000, 500_000), 70, dice.limit(20, 600), 40, 600)
    return merge_parts_call, {
        "shape": (dice.count(parts), *shape),
        "dtype": dice.floating(),
        "empties": dice.chance(),
        "lse": lse_form(dice),
        "lse_std": dice.pick(3.0, 3.0, 200.0),
        "by_token": dice.chance(0.3),
        **dice.placement(),
    }
