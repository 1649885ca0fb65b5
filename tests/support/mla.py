"""Builds calls of the MLA operators. All that a call must not read holds NaN.

`size` is (L, R). `fp8_type` is `Target.fp8_type`, and an fp8 setting is True, or "other" for the other
flavour where both run.
"""

import math

import torch

import tenon
from tenon import PageList, Shard, reference
from tenon.reference._numbers import bits, narrow, wide
from tests.support.attention import HEADROOM, Q_STD, largest_by_head, make_lse, starts
from tests.support.calls import Call
from tests.support.cases import BF16, FP16, FP32
from tests.support.judge import ROUNDOFF, Near, rounding_doubt, sum_roundoff
from tests.support.memory import amplify, int32, normal, placed, poisoned, scalar
from tests.support.rope import make_rotation, make_slots, rotated

FULL = (512, 64)


def _stored_type(fp8_type, fp8, dtype):
    return fp8_type(fp8 == "other") if fp8 else dtype


def page_out(rows, kv_lens, page, spare_pages=2, **placement):
    """Scatter packed rows over a new cache of their type, and return it with its block table.

    Entries past a sequence's end are -1. The first and last blocks, to which a wild entry is clamped, hold
    only NaN.
    """
    counts = [-(-keys // page) for keys in kv_lens]
    needed = torch.arange(max(counts) + spare_pages) < torch.tensor(counts)[:, None]
    table = torch.full(needed.shape, -1)
    table[needed] = torch.randperm(sum(counts) + 1)[1:] + 1
    sequence = torch.repeat_interleave(torch.tensor(kv_lens))
    j = torch.arange(len(sequence)) - starts(kv_lens)[sequence]
    cache = poisoned((sum(counts) + 3, page, rows.shape[1]), rows.dtype, **placement)
    bits(cache)[table[sequence, j // page], j % page] = bits(rows)
    return cache, placed(table, torch.int32, pad=3)


def _in_form(form, table, kv_lens, page):
    """Return the table and the lengths as a "matrix", as a "list", or as a list with "last_page" lengths."""
    if form == "matrix":
        return table, int32(kv_lens)
    counts = [-(-keys // page) + (form == "list") for keys in kv_lens]
    spare = table.new_full((2,), -1)
    pages = placed(torch.cat([spare, *(row[:n] for row, n in zip(table, counts, strict=True)), spare]))
    if form == "list":
        return PageList(pages, starts(counts, len(spare))), int32(kv_lens)
    return PageList(
        pages, starts(counts, len(spare)), int32([(keys - 1) % page + 1 for keys in kv_lens])
    ), None


def owners(kv_lens, ranks, interleave):
    """The rank that holds each key, for every sequence."""
    return [torch.arange(keys) // interleave % ranks for keys in kv_lens]


def expect_mla(call, longest, key_norm):
    """Add the oracle's result. The slack is that of `expect_attention`, where V is the latent part of K.

    The weights are rounded to out's type, or to fp16 for an fp8 cache.
    """
    inputs = {name: value for name, value in call.arguments.items() if name not in ("out", "lse")}
    out, cache = call["out"], call["cache"]
    tokens, heads, latent = out.shape
    lse = torch.full((heads, tokens), math.nan, dtype=torch.float64)
    value = reference.mla_attention(**inputs, lse=lse)

    # With rows [|latent| | latent | rope] and no query for the first part, the result is sum(p |v|).
    q = torch.cat([call["q_latent"].double(), call["q_rope"].double()], -1)
    sizes = bits(cache)[..., :latent] & (0x7F if cache.itemsize == 1 else 0x7FFF)
    widened = torch.cat([sizes, bits(cache)], -1).view(cache.dtype)
    magnitude = reference.mla_attention(
        **inputs | {"q_latent": q.new_zeros(out.shape), "q_rope": q, "cache": widened}
    )

    dot = abs(call["scale"]) * q.norm(dim=-1).T * wide(inputs.get("q_scale"), 1.0) * key_norm
    logit_slack = sum_roundoff(q.shape[-1]) * dot + 8 * ROUNDOFF * (lse.abs().nan_to_num(posinf=0) + 1)
    logit_slack += sum_roundoff(longest)
    slack = (torch.finfo(out.dtype).eps / 2 + 2 * logit_slack.T[..., None]) * magnitude
    info = torch.finfo(FP16 if cache.itemsize == 1 else out.dtype)
    slack += 4 * longest**0.5 * info.tiny * info.eps / HEADROOM * largest_by_head(magnitude)
    call.expect(Near(out, value, slack))
    return call if call["lse"] is None else call.expect(Near(call["lse"], lse, logit_slack))


def mla_call(
    fp8_type,
    kv_lens=(5, 40),
    q_lens=1,
    heads=4,
    size=FULL,
    dtype=BF16,
    page=16,
    table="matrix",
    spare_pages=2,
    fp8=False,
    fp8_q=False,
    scales=True,
    shard=None,
    global_lens="each",
    joined=False,
    lse=True,
    spare_tokens=0,
    q_std=Q_STD,
    q_gain=1.0,
    pad=0,
    offset=0,
    cache_pad=0,
    **options,
):
    """An integer `q_lens` leaves out cu_seqlens_q. `joined` queries are slices of one tensor.

    With `shard`, (rank, ranks, interleave), `kv_lens` are global; the call gets them as `global_lens` says:
    "each", "summed" or None. `q_gain` multiplies the queries and divides the softmax scale.
    """
    placement, width = {"pad": pad, "offset": offset}, sum(size)
    if isinstance(q_lens, int):
        q_lens = [q_lens] * len(kv_lens)
    else:
        options["cu_seqlens_q"] = starts(q_lens)
    if shard:
        rank, ranks, interleave = shard
        lens = {"each": int32(kv_lens), "summed": starts(kv_lens), None: None}[global_lens]
        options["shard"] = Shard(rank, ranks, lens, interleave)
        kv_lens = [int((owner == rank).sum()) for owner in owners(kv_lens, ranks, interleave)]
    q_scale = scalar(0.053) if fp8_q and scales else None
    kv_scale = scalar(0.037) if fp8 and scales else None

    tokens = sum(q_lens) + spare_tokens
    q = torch.randn(tokens, heads, width) * (q_std * q_gain) / wide(q_scale, 1.0)
    q[sum(q_lens) :] = math.nan
    q = narrow(q, _stored_type(fp8_type, fp8_q, dtype))
    halves = (
        placed(q, **placement).split(size, -1)
        if joined
        else [placed(x, **placement) for x in q.split(size, -1)]
    )
    rows = torch.randn(sum(kv_lens), width)
    key_norm = 1.07 * rows.norm(dim=-1).max().item() if len(rows) else 0.0  # fp8 rounds up by 1/16 at most.
    rows = narrow(rows if kv_scale is None else rows / kv_scale, _stored_type(fp8_type, fp8, dtype))
    cache, pages = page_out(rows, kv_lens, page, spare_pages, pad=cache_pad, offset=offset)
    del rows

    call = Call(
        tenon.mla_attention,
        *(*halves, cache, *_in_form(table, pages, kv_lens, page)),
        q_scale=q_scale,
        kv_scale=kv_scale,
        out=poisoned((tokens, heads, size[0]), dtype, **placement),
        lse=make_lse(lse, heads, tokens),
        **{"scale": width**-0.5 / q_gain} | options,
    )
    return expect_mla(call, max(kv_lens), key_norm)


def _new_rows(
    fp8_type, tokens, size, dtype, page, fp8, scales, skips, spare_tokens, joined, cache_pad, placement
):
    """The arguments of a cache write. `spare_tokens` come after the end of the slots."""
    total = tokens + spare_tokens
    if joined:
        kv_latent, k_rope = normal((total, sum(size)), dtype, **placement).split(size, -1)
    else:
        kv_latent, k_rope = (normal((total, width), dtype, **placement) for width in size)
    blocks, slots = make_slots(tokens, skips, page)
    stored = _stored_type(fp8_type, fp8, dtype)
    cache = poisoned((blocks, page, sum(size)), stored, pad=cache_pad, offset=placement["offset"])
    kv_scale = scalar(0.0061) if fp8 and scales else None  # The largest elements saturate.
    return {"kv_latent": kv_latent, "k_rope": k_rope, "cache": cache, "slots": slots, "kv_scale": kv_scale}


def _blank(cache):
    """A cache in which the reference rounds nothing, and leaves NaN where nothing may change."""
    return torch.full(cache.shape, math.nan, dtype=torch.float64)


def write_mla_call(
    fp8_type,
    tokens=5,
    size=FULL,
    dtype=BF16,
    page=16,
    fp8=False,
    scales=True,
    skips=False,
    spare_tokens=0,
    joined=False,
    pad=0,
    offset=0,
    cache_pad=0,
):
    form = (page, fp8, scales, skips, spare_tokens, joined, cache_pad, {"pad": pad, "offset": offset})
    write = _new_rows(fp8_type, tokens, size, dtype, *form)
    value = _blank(write["cache"])
    reference.write_mla_cache(**write | {"cache": value})
    return Call(tenon.write_mla_cache, **write).expect(
        Near(write["cache"], value, 4 * ROUNDOFF * value.abs())
    )


def _rotation_doubt(x, rotation):
    """How far apart two correct roundings of x [T or fewer, H, R], rotated, can be."""
    if rotation is None:
        return torch.zeros(x.shape, dtype=torch.float64)
    offsets = None if rotation.offsets is None else rotation.offsets[: len(x)]
    return rounding_doubt(
        *rotated(x, rotation._replace(positions=rotation.positions[: len(x)], offsets=offsets)), x.dtype
    )


def prepare_call(
    fp8_type,
    tokens=5,
    queries=None,
    heads=4,
    size=FULL,
    dtype=BF16,
    page=16,
    fp8=False,
    fp8_q=False,
    scales=True,
    skips=False,
    spare_tokens=0,
    joined=False,
    turn=(),
    gain=1.0,
    pad=0,
    offset=0,
    cache_pad=0,
    **options,
):
    """`turn` holds settings of `make_rotation`, or is None. The first `queries` tokens have queries.

    `gain` multiplies the rows and the scales.
    """
    placement, total = {"pad": pad, "offset": offset}, tokens + spare_tokens
    form = (page, fp8, scales, skips, spare_tokens, joined, cache_pad, placement)
    inputs = _new_rows(fp8_type, tokens, size, dtype, *form) | options
    shape = (total if queries is None else queries, heads)
    if joined:  # As in vLLM: q_latent comes from a product for each head, and q_rope ends a wider head.
        q_latent = normal((heads, shape[0], size[0]), dtype, **placement).transpose(0, 1)
        q_rope = normal((*shape, 128 + size[1]), dtype, **placement)[..., 128:]
    else:
        q_latent, q_rope = (normal((*shape, width), dtype, **placement) for width in size)
    rotation = None if turn is None else make_rotation(total, size[1], **{"table": dtype} | dict(turn))
    inputs |= {"q_latent": q_latent, "q_rope": q_rope, "rotation": rotation}
    inputs["q_scale"] = scalar(0.0083) if fp8_q and scales else None
    for name in ("q_latent", "q_rope", "kv_latent", "k_rope", "q_scale", "kv_scale"):
        if inputs[name] is not None:
            amplify(inputs[name], gain)

    rows, row_doubt = _blank(inputs["cache"]), _blank(inputs["cache"])
    q = reference.mla_prepare(**inputs | {"cache": rows})
    doubts = {
        "q_latent": torch.zeros(q_latent.shape, dtype=torch.float64),
        "q_rope": _rotation_doubt(q_rope, rotation),
        "kv_latent": torch.zeros(total, size[0], dtype=torch.float64),
        "k_rope": _rotation_doubt(inputs["k_rope"][:, None], rotation)[:, 0],
    }
    q_doubt = reference.mla_prepare(**inputs | doubts | {"rotation": None, "cache": row_doubt})
    q_out = poisoned(q.shape, _stored_type(fp8_type, fp8_q, dtype), **placement)
    return Call(tenon.mla_prepare, **inputs, q_out=q_out).expect(
        Near(q_out, q, q_doubt + 4 * ROUNDOFF * q.abs()),
        Near(inputs["cache"], rows, row_doubt + 4 * ROUNDOFF * rows.abs()),
    )


def merge_parts_call(
    shape=(3, 9, 3, 64), dtype=BF16, empties=False, lse=True, lse_std=3.0, by_token=False, pad=0, offset=0
):
    """`shape` is (P, T, H, D). With `empties`, a third of the parts are empty, and all of the first token's.

    `by_token` stores the parts as [T, P, H, D] and their LSEs as [T, H, P].
    """
    count, tokens, heads, size = shape
    if by_token:
        parts = normal((tokens, count, heads, size), dtype, pad=pad, offset=offset).transpose(0, 1)
        part_lse = normal((tokens, heads, count), FP32, std=lse_std, pad=1).permute(2, 1, 0)
    else:
        parts = normal(shape, dtype, pad=pad, offset=offset)
        part_lse = normal((count, heads, tokens), FP32, std=lse_std)
    if empties:
        kinds = torch.randint(6, part_lse.shape)
        kinds[..., 0] %= 2
        part_lse[kinds == 0], part_lse[kinds == 1] = -math.inf, math.inf
        parts[part_lse.mT.isinf()] = math.nan

    total = torch.empty(heads, tokens, dtype=torch.float64)
    value = reference.merge_parts(parts, part_lse, lse=total)
    sizes = torch.cat([part_lse.double(), total[None]]).abs().nan_to_num(posinf=0).amax(0)
    exponent_slack = sum_roundoff(count) + 8 * ROUNDOFF * sizes
    out = poisoned(shape[1:], dtype, pad=2 * pad, offset=offset)
    call = Call(tenon.merge_parts, parts, part_lse, out=out, lse=make_lse(lse, heads, tokens))
    call.expect(Near(out, value, exponent_slack.T[..., None] * reference.merge_parts(parts.abs(), part_lse)))
    return call.expect(Near(call["lse"], total, exponent_slack)) if lse else call
