"""Builds calls of RoPE, alone and fused with the cache write."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import Rotation, reference
from tenon._testing.cache import Scales, empty_cache, expect_written, make_heads, make_slots
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Near, rounding_doubt, sum_roundoff
from tenon._testing.memory import BF16, TIMING, Fp8Type, amplify, normal, placed, poisoned, stored_type
from tenon.reference._numbers import rounded

TABLE_ROWS = 50


def make_rotation(
    tokens: int,
    size: int,
    table: torch.dtype,
    width: int = 0,
    per_element: bool = False,
    offsets: bool = False,
    wild: bool = False,
    rows: int = TABLE_ROWS,
    axes: int = 0,
    **options: Any,
) -> Rotation:
    """In tests cos and sin are halves of one table, as in vLLM. `wild` positions run off both its ends.

    With `axes`, a token has so many positions, and each pair takes one of them at random.
    """
    entries = (width or size) // (1 if per_element else 2)
    angles = torch.rand(rows, entries) * (2 * math.pi)
    cos, sin = placed(torch.cat([angles.cos(), angles.sin()], -1), table).chunk(2, -1)
    if TIMING.get():
        cos, sin = cos.contiguous(), sin.contiguous()
    positions = torch.randint(10, rows - 10, (axes, tokens) if axes else (tokens,))
    if axes:
        options["axes"] = placed(torch.randint(axes, ((width or size) // 2,), dtype=torch.int32))
    if wild:
        positions[..., :4] = torch.tensor([-1, rows, 2**40 + 1, -(2**40) + 1])
    shifts = placed(torch.randint(-10, 10, (tokens,))) if offsets else None
    return Rotation(
        placed(positions, pad=int(axes > 0)),
        cos,
        sin,
        width=entries if per_element else width,
        offsets=shifts,
        **options,
    )


def _reach(x: Tensor, rotation: Rotation) -> Tensor:
    """|a cos| + |b sin|: how much of an error in x, or in one of the products, reaches each output."""
    zero = torch.zeros_like(rotation.cos)
    tables = rotation._replace(sin=zero), rotation._replace(cos=zero)
    by_cos, by_sin = (reference.rope(x, None, table)[0].abs() for table in tables)
    return by_cos + by_sin


def rotated(
    x: Tensor, rotation: Rotation, weight: Tensor | None = None, eps: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return x, normalised if there is a weight and rotated, and its slack."""
    slack: Tensor | float = 0.0
    if weight is not None:
        exact = reference.rms_norm(x, weight, eps)
        slack = _reach(rounding_doubt(exact, sum_roundoff(x.shape[-1]) * exact.abs(), x.dtype), rotation)
        x = rounded(exact, x.dtype)
    return reference.rope(x, None, rotation)[0], slack + 2 * ROUNDOFF * _reach(x, rotation)


def rope_call(
    tokens: int = 5,
    heads: Sequence[int] = (4, 2),
    size: int = 64,
    dtype: torch.dtype = BF16,
    table: torch.dtype | None = None,
    norm: str = "",
    norm_eps: float = 1e-6,
    in_place: bool = False,
    qkv: bool = False,
    pad: int = 0,
    offset: int = 0,
    **turn: Any,
) -> Call:
    """`heads` has one entry for a call with no k. `norm` is "q", "k" or "qk"; `turn` sets the rotation."""
    inputs = make_heads(tokens, heads, [size] * len(heads), dtype, qkv, pad=pad, offset=offset)
    outputs = inputs if in_place else [poisoned(x.shape, dtype, pad=pad, offset=offset) for x in inputs]
    rotation = make_rotation(tokens, size, table or dtype, **turn)
    k, k_out = (inputs[1], outputs[1]) if len(heads) == 2 else (None, None)
    weights = [normal((size,), dtype, offset=offset) if side in norm else None for side in "qk"]
    norms = {"q_norm_weight": weights[0], "k_norm_weight": weights[1], "norm_eps": norm_eps}
    return Call(tenon.rope, inputs[0], k, rotation, **norms, q_out=outputs[0], k_out=k_out).expect_later(
        lambda _: (
            Near(out, *rotated(x, rotation, weight, norm_eps))
            for x, weight, out in zip(inputs, weights, outputs, strict=False)
        )
    )


def rope_and_cache_call(
    fp8_type: Fp8Type,
    tokens: int = 5,
    heads: Sequence[int] = (4, 2),
    size: int = 64,
    v_size: int | None = None,
    dtype: torch.dtype = BF16,
    table: torch.dtype | None = None,
    layout: str = "nhd",
    page: int = 16,
    fp8: bool | str = False,
    scales: Scales = None,
    skips: bool = False,
    spare_tokens: int = 0,
    norm: str = "",
    norm_eps: float = 1e-6,
    k_gain: float = 1.0,
    k_out: bool = True,
    zeros: bool = False,
    in_place: bool = False,
    qkv: bool = False,
    pad: int = 0,
    offset: int = 0,
    **turn: Any,
) -> Call:
    """`norm` is "q", "k" or "qk". `spare_tokens` come after the end of the slots.

    `k_gain` multiplies k, its norm's weight and a scalar scale of its cache.
    """
    total, placement = tokens + spare_tokens, {"pad": pad, "offset": offset}
    q, k, v = make_heads(total, [*heads, heads[1]], [size, size, v_size or size], dtype, qkv, **placement)
    rotation = make_rotation(total, size, table or dtype, **turn)
    blocks, slots = make_slots(tokens, skips, page)
    stored = stored_type(fp8_type, fp8, dtype)
    cache = empty_cache(layout, stored, blocks, page, heads[1], size, v_size, scales, offset=offset)
    q_weight, k_weight = (normal((size,), dtype, offset=offset) if side in norm else None for side in "qk")
    for tensor in (k, k_weight, cache.k_scale):
        if tensor is not None:
            amplify(tensor, k_gain)

    def expectations(call: Call) -> Iterator[Near]:
        yield Near(call["q_out"], *rotated(q, rotation, q_weight, norm_eps))
        key, slack = rotated(k, rotation, k_weight, norm_eps)
        yield from expect_written(cache, slots, rounded(key, dtype), v, rounding_doubt(key, slack, dtype))
        if k_out:
            key[tokens:] = math.nan
            if skips:
                key[1::2] = math.nan
            yield Near(call["k_out"], key, slack)
        if zeros:
            yield Near(call["zeros"], 0.0)

    return Call(
        tenon.rope_and_cache,
        *(q, k, v, rotation, cache, slots),
        q_norm_weight=q_weight,
        k_norm_weight=k_weight,
        norm_eps=norm_eps,
        q_out=q if in_place else poisoned(q.shape, dtype, **placement),
        k_out=(k if in_place else poisoned(k.shape, dtype, **placement)) if k_out else None,
        zeros=poisoned(q.shape, dtype, **placement) if zeros else None,
    ).expect_later(expectations)
