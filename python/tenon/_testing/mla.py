"""Builds calls of the MLA operators. All that a call must not read holds NaN. `size` is (L, R)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import PageList, Rotation, Shard, reference
from tenon._testing.attention import (
    Q_STD,
    largest_norm,
    make_lse,
    scatter_pages,
    softmax_expectations,
    starts,
)
from tenon._testing.cache import make_slots
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Near, rounding_doubt, sum_roundoff
from tenon._testing.memory import (
    BF16,
    FP16,
    FP32,
    Fp8Type,
    amplify,
    int32,
    normal,
    placed,
    poisoned,
    scalar,
    stored_type,
)
from tenon._testing.rope import make_rotation, rotated
from tenon.reference._numbers import bits, narrow, wide

FULL = (512, 64)


def page_out(
    rows: Tensor, kv_lens: Sequence[int], page: int, spare_pages: int = 2, **placement: int
) -> tuple[Tensor, Tensor]:
    """Scatter packed rows over a new cache of their type, and return it with its block table."""
    blocks, table, slots = scatter_pages(kv_lens, page, spare_pages)
    cache = poisoned((blocks, page, rows.shape[1]), rows.dtype, **placement)
    bits(cache)[slots // page, slots % page] = bits(rows)
    return cache, table


def _in_form(
    form: str, table: Tensor, kv_lens: Sequence[int], page: int
) -> tuple[Tensor | PageList, Tensor | None]:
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


def owners(kv_lens: Sequence[int], ranks: int, interleave: int) -> list[Tensor]:
    """The rank that holds each key, for every sequence."""
    return [torch.arange(keys) // interleave % ranks for keys in kv_lens]


def mla_expectations(call: Call, longest: int, key_norm: float) -> Iterator[Near]:
    """V is the latent part of K. P is rounded to out's type, or to fp16 for an fp8 cache."""
    inputs = call.without("out", "lse")
    out, cache = call["out"], call["cache"]
    tokens, heads, latent = out.shape
    lse = torch.full((heads, tokens), math.nan, dtype=torch.float64)
    value = reference.mla_attention(**inputs, lse=lse)

    # With rows [|latent| | latent | rope] and no query for the first part, the result is sum(p |v|).
    q = torch.cat([call["q_latent"].double(), call["q_rope"].double()], -1)
    sizes = bits(cache)[..., :latent] & (0x7F if cache.itemsize == 1 else 0x7FFF)
    widened = torch.cat([sizes, bits(cache)], -1).view(cache.dtype)
    inputs |= {"q_latent": q.new_zeros(out.shape), "q_rope": q, "cache": widened}
    magnitude = reference.mla_attention(**inputs)

    dot = abs(call["scale"]) * q.norm(dim=-1).T * wide(inputs.get("q_scale"), 1.0) * key_norm
    logit_slack, p_dtype = sum_roundoff(q.shape[-1]) * dot, FP16 if cache.itemsize == 1 else out.dtype
    return softmax_expectations(call, value, lse, magnitude, logit_slack, longest, out.dtype, p_dtype)


def mla_call(
    fp8_type: Fp8Type,
    kv_lens: Sequence[int] = (5, 40),
    q_lens: int | Sequence[int] = 1,
    heads: int = 4,
    size: tuple[int, int] = FULL,
    dtype: torch.dtype = BF16,
    page: int = 16,
    table: str = "matrix",
    spare_pages: int = 2,
    fp8: bool | str = False,
    fp8_q: bool | str = False,
    scales: bool = True,
    shard: tuple[int, int, int] | None = None,
    global_lens: str | None = "each",
    joined: bool = False,
    lse: bool | str = True,
    spare_tokens: int = 0,
    q_std: float = Q_STD,
    q_gain: float = 1.0,
    pad: int = 0,
    offset: int = 0,
    cache_pad: int = 0,
    **options: Any,
) -> Call:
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
    q = narrow(q, stored_type(fp8_type, fp8_q, dtype))
    halves = (
        placed(q, q.dtype, **placement).split(size, -1)
        if joined
        else [placed(x, x.dtype, **placement) for x in q.split(size, -1)]
    )
    rows = torch.randn(sum(kv_lens), width)
    key_norm = 1.07 * largest_norm(rows)  # fp8 rounds up by 1/16 at most.
    rows = narrow(rows if kv_scale is None else rows / kv_scale, stored_type(fp8_type, fp8, dtype))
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
    return call.expect_later(lambda call: mla_expectations(call, max(kv_lens), key_norm))


def _blank(cache: Tensor) -> Tensor:
    """A cache in which the reference rounds nothing, and leaves NaN where nothing may change."""
    return torch.full(cache.shape, math.nan, dtype=torch.float64)


def _write_expectations(call: Call) -> Iterator[Near]:
    value = _blank(call["cache"])
    reference.write_mla_cache(**call.without("cache"), cache=value)
    yield Near(call["cache"], value, 4 * ROUNDOFF * value.abs())


def write_mla_call(
    fp8_type: Fp8Type,
    tokens: int = 5,
    size: tuple[int, int] = FULL,
    dtype: torch.dtype = BF16,
    page: int = 16,
    fp8: bool | str = False,
    scales: bool = True,
    skips: bool = False,
    spare_tokens: int = 0,
    joined: bool = False,
    pad: int = 0,
    offset: int = 0,
    cache_pad: int = 0,
) -> Call:
    """`spare_tokens` come after the end of the slots. `joined` rows are slices of one tensor."""
    total, placement = tokens + spare_tokens, {"pad": pad, "offset": offset}
    if joined:
        kv_latent, k_rope = normal((total, sum(size)), dtype, **placement).split(size, -1)
    else:
        kv_latent, k_rope = (normal((total, width), dtype, **placement) for width in size)
    blocks, slots = make_slots(tokens, skips, page)
    cache = poisoned(
        (blocks, page, sum(size)), stored_type(fp8_type, fp8, dtype), pad=cache_pad, offset=offset
    )
    kv_scale = scalar(0.0061) if fp8 and scales else None  # The largest elements saturate.
    call = Call(tenon.write_mla_cache, kv_latent, k_rope, cache, slots, kv_scale=kv_scale)
    return call.expect_later(_write_expectations)


def _rotation_doubt(x: Tensor, rotation: Rotation | None) -> Tensor:
    """How far apart two correct roundings of x [T or fewer, H, R], rotated, can be."""
    if rotation is None:
        return torch.zeros(x.shape, dtype=torch.float64)
    offsets = None if rotation.offsets is None else rotation.offsets[: len(x)]
    return rounding_doubt(
        *rotated(x, rotation._replace(positions=rotation.positions[..., : len(x)], offsets=offsets)), x.dtype
    )


def _prepare_expectations(call: Call) -> Iterator[Near]:
    inputs, rotation = call.without("q_out", "cache"), call["rotation"]
    rows, row_doubt = _blank(call["cache"]), _blank(call["cache"])
    q = reference.mla_prepare(**inputs, cache=rows)
    inputs |= {
        "rotation": None,
        "q_latent": torch.zeros(call["q_latent"].shape, dtype=torch.float64),
        "q_rope": _rotation_doubt(call["q_rope"], rotation),
        "kv_latent": torch.zeros(call["kv_latent"].shape, dtype=torch.float64),
        "k_rope": _rotation_doubt(call["k_rope"][:, None], rotation)[:, 0],
    }
    q_doubt = reference.mla_prepare(**inputs, cache=row_doubt)
    yield Near(call["q_out"], q, q_doubt + 4 * ROUNDOFF * q.abs())
    yield Near(call["cache"], rows, row_doubt + 4 * ROUNDOFF * rows.abs())


def prepare_call(
    fp8_type: Fp8Type,
    tokens: int = 5,
    queries: int | None = None,
    heads: int = 4,
    size: tuple[int, int] = FULL,
    dtype: torch.dtype = BF16,
    page: int = 16,
    fp8: bool | str = False,
    fp8_q: bool | str = False,
    scales: bool = True,
    skips: bool = False,
    spare_tokens: int = 0,
    joined: bool = False,
    turn: dict[str, Any] | tuple[()] | None = (),
    gain: float = 1.0,
    pad: int = 0,
    offset: int = 0,
    cache_pad: int = 0,
    **options: Any,
) -> Call:
    """`turn` holds settings of `make_rotation`, or is None. The first `queries` tokens have queries.

    `gain` multiplies the rows and the scales.
    """
    placement, total = {"pad": pad, "offset": offset}, tokens + spare_tokens
    form = (page, fp8, scales, skips, spare_tokens, joined, pad, offset, cache_pad)
    inputs = write_mla_call(fp8_type, tokens, size, dtype, *form).arguments | options
    shape = (total if queries is None else queries, heads)
    if joined:  # As in vLLM: q_latent comes from a product for each head, and q_rope ends a wider head.
        q_latent = normal((heads, shape[0], size[0]), dtype, **placement).transpose(0, 1)
        q_rope = normal((*shape, 128 + size[1]), dtype, **placement)[..., 128:]
    else:
        q_latent, q_rope = (normal((*shape, width), dtype, **placement) for width in size)
    rotation = (
        None if turn is None else make_rotation(total, size[1], **dict[str, Any](table=dtype) | dict(turn))
    )
    inputs |= {"q_latent": q_latent, "q_rope": q_rope, "rotation": rotation}
    inputs["q_scale"] = scalar(0.0083) if fp8_q and scales else None
    for name in ("q_latent", "q_rope", "kv_latent", "k_rope", "q_scale", "kv_scale"):
        if inputs[name] is not None:
            amplify(inputs[name], gain)

    q_out = poisoned((*shape, sum(size)), stored_type(fp8_type, fp8_q, dtype), **placement)
    call = Call(tenon.mla_prepare, **inputs, q_out=q_out)
    return call.expect_later(_prepare_expectations)


def _merge_parts_expectations(call: Call) -> Iterator[Near]:
    parts, part_lse = call["parts"], call["part_lse"]
    total = torch.empty(part_lse.shape[1:], dtype=torch.float64)
    value = reference.merge_parts(parts, part_lse, lse=total)
    sizes = torch.cat([part_lse.double(), total[None]]).abs().nan_to_num(posinf=0).amax(0)
    exponent_slack = sum_roundoff(len(parts)) + 8 * ROUNDOFF * sizes
    yield Near(call["out"], value, exponent_slack.T[..., None] * reference.merge_parts(parts.abs(), part_lse))
    if call["lse"] is not None:
        yield Near(call["lse"], total, exponent_slack)


def merge_parts_call(
    shape: Sequence[int] = (3, 9, 3, 64),
    dtype: torch.dtype = BF16,
    empties: bool = False,
    lse: bool | str = True,
    lse_std: float = 3.0,
    by_token: bool = False,
    pad: int = 0,
    offset: int = 0,
) -> Call:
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

    out = poisoned(shape[1:], dtype, pad=2 * pad, offset=offset)
    call = Call(tenon.merge_parts, parts, part_lse, out=out, lse=make_lse(lse, heads, tokens))
    return call.expect_later(_merge_parts_expectations)
