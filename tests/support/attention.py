"""Builds calls of attention and of the merge. All that a call must not read holds NaN."""

import itertools
import math

import torch

import tenon
from tenon import reference
from tests.support.caches import empty_cache
from tests.support.calls import Call
from tests.support.cases import BF16, FP32
from tests.support.judge import ROUNDOFF, Near, sum_roundoff
from tests.support.memory import int32, normal, placed, poisoned, scalar

# Logits with a deviation of 2 give a few keys most of the weight, so that outputs stay well above the slack.
Q_STD = 2.0
HEADROOM = 2**11  # The least that a row's heaviest key weighs in fp16


def starts(lengths, first=0):
    return int32(list(itertools.accumulate(lengths, initial=first)))


def make_lse(form, heads, tokens):
    """`form` is False, True or "transposed"."""
    if form == "transposed":
        return poisoned((tokens, heads), FP32, pad=1).T
    return poisoned((heads, tokens), FP32) if form else None


def page_out(k, v, q_lens, kv_lens, window_left, layout, dtype, page, spare_pages=2, **cache_options):
    """Scatter packed keys over a new cache, and return it with its block table.

    Pages wholly before a window are left out, as an engine frees them. Their entries, and those past a
    sequence's end, are -1. The first and last blocks, to which a wild entry is clamped, hold only NaN.
    """
    spans = [
        range(max(keys - queries - window_left, 0) // page if window_left >= 0 else 0, -(-keys // page))
        for queries, keys in zip(q_lens, kv_lens, strict=True)
    ]
    used = sum(map(len, spans))
    free = iter((torch.randperm(used + 1) + 1).tolist())
    width = max(span.stop for span in spans) + spare_pages
    table = torch.tensor([[next(free) if i in span else -1 for i in range(width)] for span in spans]).long()

    sequence = torch.repeat_interleave(torch.tensor(kv_lens))
    j = torch.arange(len(sequence)) - starts(kv_lens)[sequence]
    slots = table[sequence, j // page] * page + j % page
    shape = {"heads": k.shape[1], "size": k.shape[2], "v_size": v.shape[2]}
    cache = empty_cache(layout, dtype, blocks=used + 3, page=page, **shape, **cache_options)
    reference.write_cache(k, v, cache, slots)
    return cache, placed(table, torch.int32, pad=3)


def largest_by_head(magnitude):
    return magnitude.nan_to_num().amax((0, 2), keepdim=True) if magnitude.numel() else 0.0


def expect_attention(call, longest, key_norm):
    """Add the oracle's result, given the most keys in a sequence and the largest norm of one.

    P is rounded to 16 bits before it meets V, which moves an output by up to that roundoff times
    sum(p |v|). An error in the logits does the same, twice over. The LSE is all fp32.
    """
    inputs = {name: value for name, value in call.arguments.items() if name not in ("out", "lse")}
    oracle, q = getattr(reference, call.operator.__name__), call["q"]
    lse = torch.full((q.shape[1], len(q)), math.nan, dtype=torch.float64)
    value = oracle(**inputs, lse=lse)
    if "cache" in inputs:
        magnitude = oracle(
            **inputs
            | {"cache": call["cache"]._replace(v=call["cache"].v.float().abs().to(call["cache"].v.dtype))}
        )
    else:
        magnitude = oracle(**inputs | {"v": call["v"].abs()})

    scale = q.shape[-1] ** -0.5 if inputs.get("scale") is None else abs(inputs["scale"])
    dot = scale * q.double().norm(dim=-1).T * key_norm
    logit_slack = sum_roundoff(q.shape[-1]) * dot + 8 * ROUNDOFF * (lse.abs().nan_to_num(posinf=0) + 1)
    logit_slack += 8 * ROUNDOFF * inputs.get("soft_cap", 0.0) + sum_roundoff(longest)
    info = torch.finfo(q.dtype)
    slack = (info.eps / 2 + 2 * logit_slack.T[..., None]) * magnitude
    # Below fp16's normal range a weight is rounded absolutely. Such errors add up as a random walk.
    slack += 4 * longest**0.5 * info.tiny * info.eps / HEADROOM * largest_by_head(magnitude)
    call.expect(Near(call["out"], value, slack))
    return call if call["lse"] is None else call.expect(Near(call["lse"], lse, logit_slack))


def _softmax_options(batch, heads, alibi, sinks):
    """`alibi` is True, or "batch" for slopes that differ between sequences."""
    options = {}
    if alibi:
        shape = (batch, heads) if alibi == "batch" else (heads,)
        options["alibi_slopes"] = placed(2.0 ** (-1 - 6 * torch.rand(shape)), pad=1)
    if sinks:
        options["sinks"] = normal((heads,), FP32, mean=3.0, std=2.0)
    return options


def _key_norm(k):
    return k.double().norm(dim=-1).max().item() if k.numel() else 0.0


def varlen_call(
    q_lens=(5, 9),
    kv_lens=None,
    heads=(4, 2),
    size=64,
    v_size=None,
    dtype=BF16,
    page=None,
    alibi=False,
    sinks=False,
    lse=True,
    margin=0,
    qkv=False,
    q_std=Q_STD,
    pad=0,
    offset=0,
    **options,
):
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
    if page:
        left = options.get("window", (-1, -1))[0]
        cache, options["block_table"] = page_out(
            *live[1:], q_lens, kv_lens, left, "nhd", dtype, page, **placement
        )
        k, v = cache.k, cache.v

    call = Call(
        tenon.varlen_attention,
        *(q, k, v, starts(q_lens, margin), starts(kv_lens, margin)),
        out=poisoned((tokens, heads[0], v_size), dtype, **placement),
        lse=make_lse(lse, heads[0], tokens),
        **_softmax_options(len(q_lens), heads[0], alibi, sinks),
        **options,
    )
    return expect_attention(call, max(kv_lens), _key_norm(live[1]))


def paged_call(
    fp8_type,
    kv_lens=(5, 40),
    q_lens=1,
    heads=(4, 2),
    size=64,
    v_size=None,
    dtype=BF16,
    layout="nhd",
    page=16,
    spare_pages=2,
    fp8=False,
    scales=None,
    fp8_out=False,
    out_scale=None,
    alibi=False,
    sinks=False,
    lse=True,
    spare_tokens=0,
    q_std=Q_STD,
    v_std=1.0,
    pad=0,
    offset=0,
    **options,
):
    """An integer `q_lens` leaves out cu_seqlens_q. For `fp8_type` and `fp8`, see `write_cache_call`."""
    v_size, placement = v_size or size, {"pad": pad, "offset": offset}
    if isinstance(q_lens, int):
        q_lens = [q_lens] * len(kv_lens)
    else:
        options["cu_seqlens_q"] = starts(q_lens)
    tokens = sum(q_lens) + spare_tokens
    q = normal((tokens, heads[0], size), dtype, std=q_std, **placement)
    q[sum(q_lens) :] = math.nan
    k, v = torch.randn(sum(kv_lens), heads[1], size), torch.randn(sum(kv_lens), heads[1], v_size) * v_std
    stored = fp8_type(fp8 == "other") if fp8 else dtype
    left = options.get("window", (-1, -1))[0]
    cache_placement = placement if layout in ("nhd", "hnd", "packed") else {"offset": offset}
    cache, table = page_out(
        k, v, q_lens, kv_lens, left, layout, stored, page, spare_pages, scales=scales, **cache_placement
    )

    out_type = fp8_type(fp8_out == "other") if fp8_out else dtype
    call = Call(
        tenon.paged_attention,
        *(q, cache, table, int32(kv_lens)),
        out_scale=scalar(out_scale) if out_scale else None,
        out=poisoned((tokens, heads[0], v_size), out_type, **placement),
        lse=make_lse(lse, heads[0], tokens),
        **_softmax_options(len(kv_lens), heads[0], alibi, sinks),
        **options,
    )
    return expect_attention(call, max(kv_lens), _key_norm(k))


def merge_call(
    fp8_type,
    shape=(9, 3, 64),
    dtype=BF16,
    empties=False,
    tokens_with_a=None,
    fp8_out=False,
    out_scale=None,
    lse=True,
    in_place=None,
    lse_std=3.0,
    pad=0,
    offset=0,
):
    """`empties` gives the first 9 tokens each pairing of finite and infinite LSEs. `in_place` is a side."""
    tokens, heads, _ = shape
    a, b = normal(shape, dtype, pad=pad, offset=offset), normal(shape, dtype, pad=2 * pad)
    lse_a, lse_b = (make_lse(form, heads, tokens) for form in (lse or True, True))
    for side in (lse_a, lse_b):
        side.copy_(torch.randn(heads, tokens) * lse_std)
    if empties:
        for t, pairing in enumerate(itertools.product((None, -math.inf, math.inf), repeat=2)):
            for values, side, infinity in zip((a, b), (lse_a, lse_b), pairing, strict=True):
                if infinity is not None:
                    values[t], side[:, t] = math.nan, infinity
    if tokens_with_a is not None:
        a[tokens_with_a:], lse_a[:, tokens_with_a:] = math.nan, math.nan
    if in_place:
        out, lse_out = {"a": (a, lse_a), "b": (b, lse_b)}[in_place]
    else:
        out = poisoned(shape, fp8_type(fp8_out == "other") if fp8_out else dtype, pad=pad, offset=offset)
        lse_out = make_lse(lse, heads, tokens)

    options = {"tokens_with_a": tokens_with_a, "out_scale": scalar(out_scale) if out_scale else None}
    total = torch.empty(heads, tokens, dtype=torch.float64)
    value = reference.merge_attention(a, lse_a, b, lse_b, **options, lse=total)
    magnitude = reference.merge_attention(a.abs(), lse_a, b.abs(), lse_b, **options)
    sizes = sum(side.double().abs().nan_to_num(posinf=0) for side in (lse_a, lse_b))
    exponent_slack = ROUNDOFF * (16 + 4 * sizes)
    call = Call(tenon.merge_attention, a, lse_a, b, lse_b, out=out, lse=lse_out, **options)
    call.expect(Near(out, value, exponent_slack.T[..., None] * magnitude))
    return call if lse_out is None else call.expect(Near(lse_out, total, exponent_slack))
