"""Builds calls of attention and of the merge. All that a call must not read holds NaN."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import KvCache, reference
from tenon._testing.cache import Scales, empty_cache
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Near, sum_roundoff
from tenon._testing.memory import (
    BF16,
    FP32,
    TIMING,
    Fp8Type,
    int32,
    normal,
    placed,
    poisoned,
    scalar,
    stored_type,
)
from tenon.reference._numbers import narrow

# Logits with a deviation of 2 give a few keys most of the weight, so that outputs stay well above the slack.
Q_STD = 2.0
HEADROOM = 2**11  # The least that a row's heaviest key weighs in fp16
_Q_SCALE = 0.053


def starts(lengths: Sequence[int], first: int = 0) -> Tensor:
    return int32(list(itertools.accumulate(lengths, initial=first)))


def make_lse(form: bool | str, heads: int, tokens: int) -> Tensor | None:
    """`form` is False, True or "transposed"."""
    if form == "transposed":
        return poisoned((tokens, heads), FP32, pad=1).T
    return poisoned((heads, tokens), FP32) if form else None


def scatter_pages(
    kv_lens: Sequence[int], page: int, spare_pages: int, oldest: Sequence[int] = (0,)
) -> tuple[int, Tensor, Tensor]:
    """Return a number of blocks, a block table that scatters the sequences over them, and each key's slot.

    Pages wholly before a sequence's `oldest` key are left out, as an engine frees them. Their entries, and
    those past a sequence's end, are -1. The first and last blocks, to which a wild entry is clamped, are not
    used. For timing all blocks are used, and those entries name any of them.
    """
    lengths, columns = torch.tensor(kv_lens), torch.arange(-(-max(kv_lens) // page) + spare_pages)
    needed = (columns >= torch.tensor(oldest)[:, None] // page) & (columns * page < lengths[:, None])
    used = int(needed.sum())
    if TIMING.get():
        blocks, table, pages = used, torch.randint(used, needed.shape), torch.randperm(used)
    else:
        blocks, table, pages = used + 3, torch.full(needed.shape, -1), torch.randperm(used + 1)[:used] + 1
    table[needed] = pages
    sequence = torch.repeat_interleave(lengths)
    j = torch.arange(len(sequence)) - starts(kv_lens)[sequence]
    slots = (table[sequence, j // page] * page + j % page).where(needed[sequence, j // page], -1)
    return blocks, placed(table, torch.int32, pad=3), slots


def page_out(
    k: Tensor,
    v: Tensor,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    window_left: int,
    layout: str,
    dtype: torch.dtype,
    page: int,
    spare_pages: int = 2,
    **cache_options: Any,
) -> tuple[KvCache, Tensor]:
    """Scatter packed keys over a new cache, and return it with its block table."""
    oldest = [keys - new - window_left for new, keys in zip(q_lens, kv_lens, strict=True)]
    blocks, table, slots = scatter_pages(kv_lens, page, spare_pages, oldest if window_left >= 0 else (0,))
    cache = empty_cache(layout, dtype, blocks, page, k.shape[1], k.shape[2], v.shape[2], **cache_options)
    reference.write_cache(k, v, cache, slots)
    return cache, table


def softmax_expectations(
    call: Call,
    value: Tensor,
    lse: Tensor,
    magnitude: Tensor,
    logit_slack: Tensor,
    longest: int,
    dtype: torch.dtype,
    p_dtype: torch.dtype,
) -> Iterator[Near]:
    """Judge attention in `dtype`, given sum(p |v|), the slack of a row's logits and the most keys in a row.

    P is rounded to 16 bits before it meets V, which moves an output by up to that roundoff times
    sum(p |v|). An error in the logits does the same, twice over. The LSE is all fp32.
    """
    logit_slack = logit_slack + 8 * ROUNDOFF * (lse.abs().nan_to_num(posinf=0) + 1) + sum_roundoff(longest)
    slack = (torch.finfo(dtype).eps / 2 + 2 * logit_slack.T[..., None]) * magnitude
    if magnitude.numel():
        # Below fp16's normal range P is rounded absolutely. Such errors add up as a random walk.
        step = torch.finfo(p_dtype).tiny * torch.finfo(p_dtype).eps / HEADROOM
        slack += 4 * longest**0.5 * step * magnitude.nan_to_num().amax((0, 2), keepdim=True)
    yield Near(call["out"], value, slack)
    if call["lse"] is not None:
        yield Near(call["lse"], lse, logit_slack)


def _attention_expectations(call: Call, longest: int, key_norm: float) -> Iterator[Near]:
    inputs, q = call.without("out", "lse"), call["q"]
    oracle = getattr(reference, call.operator.__name__)
    lse = torch.full((q.shape[1], len(q)), math.nan, dtype=torch.float64)
    value = oracle(**inputs, lse=lse)
    cache = inputs.get("cache")
    v = cache.v if cache else call["v"]
    sizes = v.float().abs().to(v.dtype)
    magnitude = oracle(**inputs | ({"cache": cache._replace(v=sizes)} if cache else {"v": sizes}))
    scale = q.shape[-1] ** -0.5 if inputs.get("scale") is None else abs(inputs["scale"])
    if (q_scale := inputs.get("q_scale")) is not None and q_scale.numel():
        scale *= float(q_scale.nan_to_num().max())
    dot = scale * q.double().norm(dim=-1).T * key_norm
    logit_slack = sum_roundoff(q.shape[-1]) * dot + 8 * ROUNDOFF * inputs.get("soft_cap", 0.0)
    dtype = next((x.dtype for x in (q, v, call["out"]) if x.itemsize == 2), BF16)
    return softmax_expectations(call, value, lse, magnitude, logit_slack, longest, dtype, dtype)


def _fp8_queries(
    q: Tensor, dtype: torch.dtype, scales: str | None, sequences: int, kv_heads: int, **placement: int
) -> tuple[Tensor, Tensor | None]:
    """Return codes of q and their `scales`: None, "scalar", "kv_head" or "row"."""
    codes = placed(narrow(q.float() / (_Q_SCALE if scales else 1), dtype), dtype, **placement)
    if scales in (None, "scalar"):
        return codes, scalar(_Q_SCALE) if scales else None
    gains = 0.25 + torch.rand({"kv_head": (sequences, kv_heads), "row": (*q.shape[:2], 1)}[scales])
    if scales == "row":
        gains[q[..., :1].isnan()] = math.nan
    return codes, placed(_Q_SCALE * gains, pad=1)


def _softmax_options(batch: int, heads: int, alibi: bool | str, sinks: bool) -> dict[str, Tensor]:
    """`alibi` is True, or "batch" for slopes that differ between sequences."""
    options = {}
    if alibi:
        shape = (batch, heads) if alibi == "batch" else (heads,)
        options["alibi_slopes"] = placed(2.0 ** (-1 - 6 * torch.rand(shape)), pad=1)
    if sinks:
        options["sinks"] = normal((heads,), FP32, mean=3.0, std=2.0)
    return options


def largest_norm(rows: Tensor) -> float:
    return float(rows.float().norm(dim=-1).max()) if rows.numel() else 0.0


def varlen_call(
    q_lens: Sequence[int] = (5, 9),
    kv_lens: Sequence[int] | None = None,
    heads: Sequence[int] = (4, 2),
    size: int = 64,
    v_size: int | None = None,
    dtype: torch.dtype = BF16,
    page: int | None = None,
    fp8: bool | str = False,
    scales: Scales = None,
    fp8_q: bool | str = False,
    q_scales: str | None = "scalar",
    alibi: bool | str = False,
    sinks: bool = False,
    lse: bool | str = True,
    margin: int = 0,
    qkv: bool = False,
    q_std: float = Q_STD,
    pad: int = 0,
    offset: int = 0,
    fp8_type: Fp8Type = lambda _: torch.float8_e4m3fn,
    **options: Any,
) -> Call:
    """`margin` tokens before and after the batch belong to no sequence. `qkv` slices one matrix."""
    kv_lens, v_size, placement = kv_lens or q_lens, v_size or size, {"pad": pad, "offset": offset}
    tokens, keys = sum(q_lens) + 2 * margin, sum(kv_lens) + 2 * margin
    shapes = [(tokens, heads[0], size), (keys, heads[1], size), (keys, heads[1], v_size)]
    if qkv:
        widths = [h * d for _, h, d in shapes]
        parts = poisoned((tokens, sum(widths)), dtype, **placement).split(widths, -1)
        q, k, v = (part.view(shape) for part, shape in zip(parts, shapes, strict=True))
    else:
        q, k, v = (poisoned(shape, dtype, **placement) for shape in shapes)
    live = [x[margin : len(x) - margin] for x in (q, k, v)]
    for x, std in zip(live, (q_std, 1.0, 1.0), strict=True):
        x.copy_(torch.randn(x.shape) * std)
    stored = stored_type(fp8_type, fp8, dtype)
    if fp8_q:
        q_type = stored_type(fp8_type, fp8_q, dtype)
        q, options["q_scale"] = _fp8_queries(q, q_type, q_scales, len(q_lens), heads[1], **placement)
    if page:
        left = options.get("window", (-1, -1))[0]
        cache, options["block_table"] = page_out(
            live[1], live[2], q_lens, kv_lens, left, "nhd", stored, page, scales=scales, **placement
        )
        k, v, _, options["k_scale"], options["v_scale"] = cache
    elif fp8 or scales:
        cache = empty_cache("nhd", stored, 1, keys, heads[1], size, v_size, scales, **placement)
        reference.write_cache(live[1], live[2], cache, torch.arange(margin, keys - margin))
        k, v, options["k_scale"], options["v_scale"] = cache.k[0], cache.v[0], cache.k_scale, cache.v_scale

    call = Call(
        tenon.varlen_attention,
        *(q, k, v, starts(q_lens, margin), starts(kv_lens, margin)),
        out=poisoned((tokens, heads[0], v_size), dtype, **placement),
        lse=make_lse(lse, heads[0], tokens),
        **_softmax_options(len(q_lens), heads[0], alibi, sinks),
        **options,
    )
    key_norm = largest_norm(live[1])
    return call.expect_later(lambda call: _attention_expectations(call, max(kv_lens), key_norm))


def paged_call(
    fp8_type: Fp8Type,
    kv_lens: Sequence[int] = (5, 40),
    q_lens: int | Sequence[int] = 1,
    heads: Sequence[int] = (4, 2),
    size: int = 64,
    v_size: int | None = None,
    dtype: torch.dtype = BF16,
    layout: str = "nhd",
    page: int = 16,
    spare_pages: int = 2,
    fp8: bool | str = False,
    scales: Scales = None,
    fp8_q: bool | str = False,
    q_scales: str | None = "scalar",
    fp8_out: bool | str = False,
    out_scale: float | None = None,
    alibi: bool | str = False,
    sinks: bool = False,
    lse: bool | str = True,
    spare_tokens: int = 0,
    qkv: bool = False,
    q_std: float = Q_STD,
    v_std: float = 1.0,
    pad: int = 0,
    offset: int = 0,
    **options: Any,
) -> Call:
    """An integer `q_lens` leaves out cu_seqlens_q. With `qkv`, q is the first columns of a wider matrix."""
    v_size, placement = v_size or size, {"pad": pad, "offset": offset}
    if isinstance(q_lens, int):
        q_lens = [q_lens] * len(kv_lens)
    else:
        options["cu_seqlens_q"] = starts(q_lens)
    tokens = sum(q_lens) + spare_tokens
    q = normal((tokens, heads[0] + 2 * heads[1] * qkv, size), dtype, std=q_std, **placement)[:, : heads[0]]
    q[sum(q_lens) :] = math.nan
    if fp8_q:
        q_type = stored_type(fp8_type, fp8_q, dtype)
        q, options["q_scale"] = _fp8_queries(q, q_type, q_scales, len(kv_lens), heads[1], **placement)
    k, v = torch.randn(sum(kv_lens), heads[1], size), torch.randn(sum(kv_lens), heads[1], v_size) * v_std
    stored = stored_type(fp8_type, fp8, dtype)
    left = options.get("window", (-1, -1))[0]
    cache_placement = placement if layout in ("nhd", "hnd", "packed") else {"offset": offset}
    cache, table = page_out(
        k, v, q_lens, kv_lens, left, layout, stored, page, spare_pages, scales=scales, **cache_placement
    )

    call = Call(
        tenon.paged_attention,
        *(q, cache, table, int32(kv_lens)),
        out_scale=scalar(out_scale) if out_scale else None,
        out=poisoned((tokens, heads[0], v_size), stored_type(fp8_type, fp8_out, dtype), **placement),
        lse=make_lse(lse, heads[0], tokens),
        **_softmax_options(len(kv_lens), heads[0], alibi, sinks),
        **options,
    )
    key_norm = largest_norm(k)
    return call.expect_later(lambda call: _attention_expectations(call, max(kv_lens), key_norm))


def _merge_expectations(call: Call) -> Iterator[Near]:
    inputs = call.without("out", "lse")
    total = torch.empty(call["lse_a"].shape, dtype=torch.float64)
    value = reference.merge_attention(**inputs, lse=total)
    magnitude = reference.merge_attention(**inputs | {side: call[side].abs() for side in "ab"})
    size_a, size_b = (call[side].double().abs().nan_to_num(posinf=0) for side in ("lse_a", "lse_b"))
    exponent_slack = ROUNDOFF * (16 + 4 * (size_a + size_b))
    yield Near(call["out"], value, exponent_slack.T[..., None] * magnitude)
    if call["lse"] is not None:
        yield Near(call["lse"], total, exponent_slack)


def merge_call(
    fp8_type: Fp8Type,
    shape: Sequence[int] = (9, 3, 64),
    dtype: torch.dtype = BF16,
    empties: bool = False,
    tokens_with_a: int | None = None,
    fp8_out: bool | str = False,
    out_scale: float | None = None,
    lse: bool | str = True,
    in_place: str | None = None,
    lse_std: float = 3.0,
    pad: int = 0,
    offset: int = 0,
) -> Call:
    """`empties` gives the first 9 tokens each pairing of finite and infinite LSEs. `in_place` is a side."""
    tokens, heads, _ = shape
    a, b = normal(shape, dtype, pad=pad, offset=offset), normal(shape, dtype, pad=2 * pad)
    lse_a, lse_b = make_lse(lse or True, heads, tokens), poisoned((heads, tokens), FP32)
    assert lse_a is not None
    for side in (lse_a, lse_b):
        side.copy_(torch.randn(heads, tokens) * lse_std)
    if empties:
        for t, pairing in enumerate(itertools.product((None, -math.inf, math.inf), repeat=2)):
            for values, side, infinity in zip((a, b), (lse_a, lse_b), pairing, strict=True):
                if infinity is not None:
                    values[t], side[:, t] = math.nan, infinity
    if tokens_with_a is not None:
        a[tokens_with_a:], lse_a[:, tokens_with_a:] = math.nan, math.nan
    lse_out: Tensor | None
    if in_place:
        out, lse_out = {"a": (a, lse_a), "b": (b, lse_b)}[in_place]
    else:
        out = poisoned(shape, stored_type(fp8_type, fp8_out, dtype), pad=pad, offset=offset)
        lse_out = make_lse(lse, heads, tokens)

    options = {"tokens_with_a": tokens_with_a, "out_scale": scalar(out_scale) if out_scale else None}
    call = Call(tenon.merge_attention, a, lse_a, b, lse_b, out=out, lse=lse_out, **options)
    return call.expect_later(_merge_expectations)
