"""Draws RoPE and the writers of the KV cache."""

from tenon._testing.cache import LAYOUTS, write_cache_call
from tenon._testing.memory import FP32
from tenon._testing.rope import rope_and_cache_call, rope_call
from tests.property.dice import round_up


def head_size(dice):
    return dice.pick(64, 128, dice.size(256, 8), dice.size(256))


def page_size(dice):
    return dice.pick(1, 16, 16, 32, 64, 128, dice.size(dice.limit(70, 300)))


def cache_form(dice):
    """The settings of a cache, with sizes that its layout can hold."""
    layout, fp8, size, page = dice.choice(LAYOUTS), dice.fp8(), head_size(dice), page_size(dice)
    run = 16 if fp8 else 8
    kinds = [None, "scalar", *(["token", "token_by_head"] if fp8 else [None])]
    return {
        "dtype": dice.half(),
        "layout": layout,
        "fp8": fp8,
        "size": round_up(size, run if layout in ("classic", "shuffled") else 1),
        "v_size": dice.sometimes(head_size(dice)),
        "page": round_up(page, run if layout == "shuffled" else 1),
        "scales": dice.sometimes((dice.choice(kinds), dice.choice(kinds)), otherwise=dice.choice(kinds)),
    }


def turn(dice, tokens, size):
    """The settings of a rotation, for heads of at least two elements."""
    return {
        "width": dice.size(size, 2) if size % 2 or dice.chance(0.4) else 0,
        "style": dice.pick("neox", "gptj"),
        "tail": dice.chance(0.3),
        "per_element": dice.chance(0.2),
        "offsets": dice.chance(0.3),
        "wild": tokens >= 4 and dice.chance(0.2),
    } | ({"table": FP32} if dice.chance() else {})


def _tokens_and_heads(dice):
    tokens, heads = dice.sizes(dice.limit(120, 2000), dice.limit(70, 1000), 40)
    return dice.count(tokens), (heads, dice.size(min(heads, 8)))


def slot_settings(dice):
    return {"skips": dice.chance(0.4), "spare_tokens": dice.sometimes(1, 3, otherwise=0)} | dice.placement()


def rope(dice):
    (tokens, heads), size = _tokens_and_heads(dice), max(head_size(dice), 2)
    settings = {"tokens": tokens, "heads": heads[: dice.pick(1, 2, 2)], "size": size, "dtype": dice.half()}
    views = {"in_place": dice.chance(), "qkv": dice.chance(0.3)} | dice.placement()
    return rope_call, settings | views | turn(dice, tokens, size)


def write_cache(dice):
    tokens, heads = _tokens_and_heads(dice)
    settings = {"tokens": tokens, "heads": heads[1], "qkv": dice.chance(0.3), "cache_pad": dice.pad()}
    return write_cache_call, settings | cache_form(dice) | slot_settings(dice)


def rope_and_cache(dice):
    (tokens, heads), form = _tokens_and_heads(dice), cache_form(dice)
    form["size"] = max(form["size"], 2)
    settings = {
        "tokens": tokens,
        "heads": heads,
        "norm": dice.pick("", "", "qk", "qk", "q", "k"),
        "norm_eps": dice.pick(1e-6, 0.1),
        "k_out": dice.chance(),
        "zeros": dice.chance(0.3),
        "in_place": dice.chance(),
        "qkv": dice.chance(0.3),
    }
    return rope_and_cache_call, settings | form | slot_settings(dice) | turn(dice, tokens, form["size"])
