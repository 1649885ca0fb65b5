"""Draws attention and its merge."""

from tenon._testing.attention import merge_call, paged_call, varlen_call
from tests.property.drawers.rope import cache_form, head_size, page_size


def lse_form(dice):
    return dice.pick(False, True, True, "transposed")


def _batch(dice, prefill):
    """Return the heads, and each sequence's queries and keys."""
    kv_heads = dice.size(dice.limit(2, 4))
    heads = kv_heads * dice.size(dice.limit(2, 4) if prefill else dice.limit(20, 40) / kv_heads)
    count = dice.size(dice.limit(4, dice.pick(3, 8, 80 if prefill else 300)))
    if prefill:
        q_lens = dice.lengths(count, dice.limit(260, 3000) / max(heads, 3))
        extra = dice.lengths(count, dice.limit(200, 900))
    else:
        q_lens = [dice.count(dice.pick(1, 1, dice.size(max(6 / count**0.5, 2)))) for _ in range(count)]
        extra = dice.lengths(count, dice.limit(700, 9000) / kv_heads)
    # A sequence may also have fewer keys than queries.
    kv_lens = [dice.pick(q, q + e, q + e, e) if prefill else e for q, e in zip(q_lens, extra, strict=True)]
    return {"heads": (heads, kv_heads), "q_lens": q_lens, "kv_lens": kv_lens}


def query_bounds(dice, q_lens):
    """Usually none or the true one, and otherwise bounds that leave some sequences out."""
    if dice.chance(0.8):
        return {"max_query_len": dice.pick(0, max(q_lens))}
    return {"min_query_len": dice.choice(q_lens), "max_query_len": dice.choice(q_lens)}


def _softmax(dice, kv_lens):
    def bound():
        return dice.size(max(kv_lens) + 1) - 1

    return {
        "causal": dice.chance(0.7),
        "window": (dice.sometimes(bound(), otherwise=-1), dice.sometimes(bound(), otherwise=-1)),
        "scale": dice.sometimes(0.3, 0.05, -0.1, 0.0),
        "soft_cap": dice.sometimes(3.0, 50.0, otherwise=0.0),
        "alibi": dice.sometimes(True, "batch", otherwise=False),
        "sinks": dice.chance(0.25),
        "q_std": dice.sometimes(0.1, 20.0, otherwise=2.0),
        "lse": lse_form(dice),
    }


def varlen_attention(dice):
    settings = _batch(dice, prefill=dice.chance(0.8))
    if dice.chance(0.2):
        settings |= {"kv_lens": settings["q_lens"], "qkv": True}
    settings |= {
        "size": head_size(dice),
        "v_size": dice.sometimes(128, head_size(dice)),
        "dtype": dice.half(),
        "page": dice.sometimes(page_size(dice)),
        "margin": dice.sometimes(1, 5, otherwise=0),
    }
    settings |= query_bounds(dice, settings["q_lens"])
    return varlen_call, settings | _softmax(dice, settings["kv_lens"]) | dice.placement()


def _output(dice):
    fp8 = dice.pick(True, "other") if dice.chance(0.15) else False
    return {"fp8_out": fp8, "out_scale": dice.pick(None, 0.004) if fp8 else dice.sometimes(0.3)}


def paged_attention(dice):
    prefill = dice.chance(0.35)
    settings = _batch(dice, prefill) | cache_form(dice) | _output(dice)
    if not prefill and dice.chance():
        settings["q_lens"] = settings["q_lens"][0]
    else:
        settings |= query_bounds(dice, settings["q_lens"]) | {"spare_tokens": dice.pick(0, 0, 3)}
    settings["spare_pages"] = dice.pick(0, 2, 2, 300)
    return paged_call, settings | _softmax(dice, settings["kv_lens"]) | dice.placement()


def merge_attention(dice):
    tokens, heads, size = dice.sizes(dice.limit(12_000, 300_000), dice.limit(40, 3000), 40, 1100)
    settings = {
        "shape": (tokens, heads, size),
        "dtype": dice.floating(),
        "empties": tokens >= 9 and dice.chance(),
        "tokens_with_a": dice.sometimes(dice.randint(0, tokens + 1)),
        "lse": lse_form(dice),
        "lse_std": dice.pick(3.0, 3.0, 200.0),
        "in_place": dice.sometimes("a", "b"),
    }
    return merge_call, settings | dice.placement() | ({} if settings["in_place"] else _output(dice))
