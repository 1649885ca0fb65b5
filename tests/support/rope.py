"""Builds calls of RoPE, the cache write and the two fused."""

import math

import torch

import tenon
from tenon import Rotation, reference
from tenon.reference._numbers import rounded
from tests.support.caches import empty_cache, expect_written
from tests.support.calls import Call
from tests.support.cases import BF16
from tests.support.judge import ROUNDOFF, Near, rounding_doubt, sum_roundoff
from tests.support.memory import amplify, normal, placed, poisoned

TABLE_ROWS = 50


def make_rotation(tokens, size, table, width=0, per_element=False, offsets=False, wild=False, **options):
    """cos and sin are the halves of one table, as in vLLM. `wild` positions run off both of its ends."""
    entries = (width or size) // (1 if per_element else 2)
    angles = torch.rand(TABLE_ROWS, entries) * (2 * math.pi)
    cos, sin = placed(torch.cat([angles.cos(), angles.sin()], -1), table).chunk(2, -1)
    positions = torch.randint(10, TABLE_ROWS - 10, (tokens,))
    if wild:
        positions[:4] = torch.tensor([-1, TABLE_ROWS, 2**40 + 1, -(2**40) + 1])
    shifts = placed(torch.randint(-10, 10, (tokens,))) if offsets else None
    return Rotation(
        placed(positions), cos, sin, width=entries if per_element else width, offsets=shifts, **options
    )


def _heads(tokens, heads, sizes, dtype, qkv, placement):
    """Return a tensor [tokens, heads[i], sizes[i]] for each i; with `qkv`, column slices of one matrix."""
    if not qkv:
        return [normal((tokens, h, d), dtype, **placement) for h, d in zip(heads, sizes, strict=True)]
    widths = [h * d for h, d in zip(heads, sizes, strict=True)]
    parts = normal((tokens, sum(widths)), dtype, **placement).split(widths, -1)
    return [part.unflatten(-1, (h, d)) for part, h, d in zip(parts, heads, sizes, strict=True)]


def _reach(x, rotation):
    """|a cos| + |b sin|: how much of an error in x, or in one of the products, reaches each output."""
    zero = torch.zeros_like(rotation.cos)
    tables = rotation._replace(sin=zero), rotation._replace(cos=zero)
    return sum(reference.rope(x, None, table)[0].abs() for table in tables)


def rotated(x, rotation, weight=None, eps=0.0):
    """Return x, normalised if there is a weight and rotated, and its slack."""
    slack = 0.0
    if weight is not None:
        exact = reference.rms_norm(x, weight, eps)
        slack = _reach(rounding_doubt(exact, sum_roundoff(x.shape[-1]) * exact.abs(), x.dtype), rotation)
        x = rounded(exact, x.dtype)
    return reference.rope(x, None, rotation)[0], slack + 2 * ROUNDOFF * _reach(x, rotation)


def rope_call(
    tokens=5,
    heads=(4, 2),
    size=64,
    dtype=BF16,
    table=None,
    in_place=False,
    qkv=False,
    pad=0,
    offset=0,
    **turn,
):
    """`heads` has one entry for a call with no k."""
    placement = {"pad": pad, "offset": offset}
    inputs = _heads(tokens, heads, [size] * len(heads), dtype, qkv, placement)
    outputs = inputs if in_place else [poisoned(x.shape, dtype, **placement) for x in inputs]
    rotation = make_rotation(tokens, size, table or dtype, **turn)
    k, k_out = (inputs[1], outputs[1]) if len(heads) == 2 else (None, None)
    call = Call(tenon.rope, inputs[0], k, rotation, q_out=outputs[0], k_out=k_out)
    return call.expect(*(Near(out, *rotated(x, rotation)) for x, out in zip(inputs, outputs, strict=True)))


def make_slots(count, skips, page):
    """Return a number of blocks, and distinct, scattered slots. With `skips`, the odd ones are outside."""
    blocks = 2 * count // page + 3
    slots = torch.randperm(blocks * page)[:count]
    if skips:
        outside = torch.tensor([-1, blocks * page, 2**32 + 1, -(2**32) + 1, -2, 2**31, 2**63 - 1])
        slots[1::2] = outside[torch.arange(count // 2) % len(outside)]
    return blocks, placed(slots)


def _cache_and_slots(count, skips, layout, dtype, page, **cache_options):
    blocks, slots = make_slots(count, skips, page)
    return empty_cache(layout, dtype, blocks=blocks, page=page, **cache_options), slots


def write_cache_call(
    fp8_type,
    tokens=5,
    heads=2,
    size=64,
    v_size=None,
    dtype=BF16,
    layout="nhd",
    page=16,
    fp8=False,
    scales=None,
    skips=False,
    spare_tokens=0,
    qkv=False,
    pad=0,
    offset=0,
    cache_pad=0,
):
    """`fp8_type` is `Target.fp8_type`. `fp8` is True, or "other" for the other flavour where both run."""
    sizes = [size, v_size or size]
    k, v = _heads(tokens + spare_tokens, [heads] * 2, sizes, dtype, qkv, {"pad": pad, "offset": offset})
    stored = fp8_type(fp8 == "other") if fp8 else dtype
    shape = {"heads": heads, "size": size, "v_size": v_size, "pad": cache_pad, "offset": offset}
    cache, slots = _cache_and_slots(tokens, skips, layout, stored, page, scales=scales, **shape)
    return Call(tenon.write_cache, k, v, cache, slots).expect(*expect_written(cache, slots, k, v))


def rope_and_cache_call(
    fp8_type,
    tokens=5,
    heads=(4, 2),
    size=64,
    v_size=None,
    dtype=BF16,
    table=None,
    layout="nhd",
    page=16,
    fp8=False,
    scales=None,
    skips=False,
    spare_tokens=0,
    norm="",
    norm_eps=1e-6,
    k_gain=1.0,
    k_out=True,
    zeros=False,
    in_place=False,
    qkv=False,
    pad=0,
    offset=0,
    **turn,
):
    """`norm` is "q", "k" or "qk". `spare_tokens` come after the end of the slots.

    `k_gain` multiplies k, its norm's weight and a scalar scale of its cache.
    """
    total, placement = tokens + spare_tokens, {"pad": pad, "offset": offset}
    q, k, v = _heads(total, [*heads, heads[1]], [size, size, v_size or size], dtype, qkv, placement)
    rotation = make_rotation(total, size, table or dtype, **turn)
    stored = fp8_type(fp8 == "other") if fp8 else dtype
    shape = {"heads": heads[1], "size": size, "v_size": v_size, "offset": offset}
    cache, slots = _cache_and_slots(tokens, skips, layout, stored, page, scales=scales, **shape)
    q_weight, k_weight = (normal((size,), dtype, offset=offset) if side in norm else None for side in "qk")
    for tensor in (k, k_weight, cache.k_scale):
        if tensor is not None:
            amplify(tensor, k_gain)
    call = Call(
        tenon.rope_and_cache,
        *(q, k, v, rotation, cache, slots),
        q_norm_weight=q_weight,
        k_norm_weight=k_weight,
        norm_eps=norm_eps,
        q_out=q if in_place else poisoned(q.shape, dtype, **placement),
        k_out=(k if in_place else poisoned(k.shape, dtype, **placement)) if k_out else None,
        zeros=poisoned(q.shape, dtype, **placement) if zeros else None,
    )

    call.expect(Near(call["q_out"], *rotated(q, rotation, q_weight, norm_eps)))
    key, slack = rotated(k, rotation, k_weight, norm_eps)
    call.expect(*expect_written(cache, slots, rounded(key, dtype), v, rounding_doubt(key, slack, dtype)))
    if k_out:
        key[tokens:] = math.nan
        if skips:
            key[1::2] = math.nan
        call.expect(Near(call["k_out"], key, slack))
    if zeros:
        call.expect(Near(call["zeros"], 0.0))
    return call
