"""Builds paged caches in every layout and calls that write to them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import KvCache, reference
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Near
from tenon._testing.memory import (
    BF16,
    FP32,
    TIMING,
    Fp8Type,
    Mirror,
    normal,
    placed,
    poisoned,
    scalar,
    stored_type,
)
from tenon.reference._cache import by_token

# "packed" is vLLM's cache: K and V are the two parts of one tensor's last axis.
LAYOUTS = ("nhd", "hnd", "packed", "classic", "shuffled")
_TIMED_SLOTS = 512  # The least that a timed write is scattered over

Scales = str | tuple[str | None, str | None] | None
"""None, "scalar", "token" or "token_by_head", or one of those for K and one for V."""


def empty_cache(
    layout: Any,
    dtype: torch.dtype,
    blocks: int,
    page: int,
    heads: int,
    size: int,
    v_size: int | None = None,
    scales: Scales = None,
    **placement: int,
) -> KvCache:
    """Return a cache full of NaN, in one of `LAYOUTS`."""
    v_size, x = v_size or size, 16 // dtype.itemsize
    if layout == "packed":
        layout = "hnd"
        k, v = poisoned((blocks, heads, page, size + v_size), dtype, **placement).split([size, v_size], -1)
    else:
        shapes: dict[str, list[Sequence[int]]] = {
            "nhd": [(page, heads, size), (page, heads, v_size)],
            "hnd": [(heads, page, size), (heads, page, v_size)],
            "classic": [(heads, size // x, page, x), (heads, v_size, page)],
            "shuffled": [(heads, size // x, page, x), (heads, page // x, v_size, x)],
        }
        k, v = (poisoned((blocks, *shape), dtype, **placement) for shape in shapes[layout])

    def scale(kind: str | None, value: float) -> Tensor | None:
        match kind:
            case "scalar":
                return scalar(value)
            case "token":
                return poisoned((blocks, heads, page), FP32)
            case "token_by_head":
                return poisoned((heads, blocks, page), FP32).transpose(0, 1)
        assert kind is None
        return None

    k_kind, v_kind = scales if isinstance(scales, tuple) else (scales, scales)
    return KvCache(k, v, layout, scale(k_kind, 0.037), scale(v_kind, 0.021))


def make_slots(count: int, skips: bool, page: int) -> tuple[int, Tensor]:
    """Return a number of blocks, and distinct, scattered slots. With `skips`, the odd ones are outside."""
    blocks = max(count // page + 1, _TIMED_SLOTS // page) if TIMING.get() else 2 * count // page + 3
    slots = torch.randperm(blocks * page)[:count]
    if skips:
        outside = torch.tensor([-1, blocks * page, 2**32 + 1, -(2**32) + 1, -2, 2**31, 2**63 - 1])
        slots[1::2] = outside[torch.arange(count // 2) % len(outside)]
    return blocks, placed(slots)


def make_heads(
    tokens: int, heads: Sequence[int], sizes: Sequence[int], dtype: torch.dtype, qkv: bool, **placement: int
) -> list[Tensor]:
    """Return a tensor [tokens, heads[i], sizes[i]] for each i; with `qkv`, column slices of one matrix."""
    if not qkv:
        return [normal((tokens, h, d), dtype, **placement) for h, d in zip(heads, sizes, strict=True)]
    widths = [h * d for h, d in zip(heads, sizes, strict=True)]
    parts = normal((tokens, sum(widths)), dtype, **placement).split(widths, -1)
    return [part.unflatten(-1, (h, d)) for part, h, d in zip(parts, heads, sizes, strict=True)]


def _expect_side(
    side: Tensor,
    page: int,
    slots: Tensor,
    rows: Tensor,
    slack: Tensor | float,
    scale: Tensor | None,
    computed_scale: Tensor,
) -> Iterator[Near]:
    """`side` is k or v from `by_token`, and `computed_scale` is the reference's copy of `scale`."""
    blocks = len(side)
    [live] = torch.where((slots >= 0) & (slots < blocks * page))

    def spread(values: Tensor) -> Tensor:
        """Put values [T, heads, D] at their slots, and NaN at the rest."""
        result = torch.full((blocks * page, *values.shape[1:]), math.nan, dtype=torch.float64)
        result[slots[live]] = values[live].double()
        return result

    value, slack = spread(rows), spread(torch.zeros(rows.shape) + slack)
    if scale is not None and scale.dim() == 3:
        divisor = computed_scale.transpose(1, 2).flatten(0, 1)[..., None].double()
        # A doubtful element may be the largest, and then it moves the scale.
        drift = 4 * ROUNDOFF + slack.amax(-1, keepdim=True) / torch.finfo(side.dtype).max / divisor
        shape = (blocks, page, -1)
        yield Near(scale.transpose(1, 2), divisor.view(shape), (divisor * drift).view(shape))
        value, slack = value / divisor, (slack + (drift + 4 * ROUNDOFF) * value.abs()) / divisor
    elif scale is not None:
        value, slack = value / scale, (slack + 4 * ROUNDOFF * value.abs()) / scale
    yield Near(side, value.view(side.shape), slack.view(side.shape))


def expect_written(
    cache: KvCache, slots: Tensor, k: Tensor, v: Tensor, k_slack: Tensor | float = 0.0
) -> Iterator[Near]:
    """Expectations for a cache that gets k (known to within `k_slack`) and v. Other slots must not change."""
    written = Mirror(cache.k.device)(cache)
    reference.write_cache(k, v, written, slots)
    k_side, v_side = by_token(cache)
    page = k_side.shape[1]
    yield from _expect_side(k_side, page, slots, k, k_slack, cache.k_scale, written.k_scale)
    yield from _expect_side(v_side, page, slots, v, 0.0, cache.v_scale, written.v_scale)


def write_cache_call(
    fp8_type: Fp8Type,
    tokens: int = 5,
    heads: int = 2,
    size: int = 64,
    v_size: int | None = None,
    dtype: torch.dtype = BF16,
    layout: str = "nhd",
    page: int = 16,
    fp8: bool | str = False,
    scales: Scales = None,
    skips: bool = False,
    spare_tokens: int = 0,
    qkv: bool = False,
    pad: int = 0,
    offset: int = 0,
    cache_pad: int = 0,
) -> Call:
    """`spare_tokens` come after the end of the slots."""
    sizes = [size, v_size or size]
    k, v = make_heads(tokens + spare_tokens, [heads] * 2, sizes, dtype, qkv, pad=pad, offset=offset)
    blocks, slots = make_slots(tokens, skips, page)
    stored = stored_type(fp8_type, fp8, dtype)
    cache = empty_cache(
        layout, stored, blocks, page, heads, size, v_size, scales, pad=cache_pad, offset=offset
    )
    call = Call(tenon.write_cache, k, v, cache, slots)
    return call.expect_later(lambda _: expect_written(cache, slots, k, v))
