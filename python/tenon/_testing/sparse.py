"""Builds calls of the indexer and of sparse MLA. All that a call must not read holds NaN."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import IndexKeys, reference
from tenon._testing.attention import Q_STD, largest_norm, make_lse, scatter_pages, softmax_expectations
from tenon._testing.cache import make_slots
from tenon._testing.call import Call
from tenon._testing.judge import Near, Same, sum_roundoff
from tenon._testing.memory import BF16, FP32, Fp8Type, Mirror, normal, placed, poisoned
from tenon._testing.mla import FULL, page_out
from tenon.reference._numbers import narrow
from tenon.reference._sparse import read_index_cache, read_latent_cache


def _varied(rows: int, width: int, dtype: torch.dtype, std: float = 1.0, **placement: int) -> Tensor:
    """Each 128 elements have a magnitude of their own, so that another's scale is far off."""
    sizes = 2.0 ** torch.randint(-2, 2, (rows, width // 128, 1))
    return placed((torch.randn(rows, width // 128, 128) * sizes * std).flatten(1), dtype, **placement)


def _write_expectations(call: Call) -> Iterator[Same]:
    written = Mirror(call["cache"].device)(call["cache"])
    getattr(reference, call.operator.__name__)(**call.without("cache"), cache=written)
    yield Same(call["cache"], written)


def write_index_call(
    fp8_type: Fp8Type,
    tokens: int = 5,
    dtype: torch.dtype = BF16,
    other: bool = False,
    page: int = 16,
    shuffled: bool = False,
    std: float = 1.0,
    skips: bool = False,
    spare_tokens: int = 0,
    **placement: int,
) -> Call:
    """`other` asks for the other flavour of fp8."""
    blocks, slots = make_slots(tokens, skips, page)
    k, cache = (
        _varied(tokens + spare_tokens, 128, dtype, std, **placement),
        poisoned((blocks, page, 132), fp8_type(other)),
    )
    return Call(tenon.write_index_cache, k, cache, slots, shuffled=shuffled).expect_later(_write_expectations)


def write_scaled_call(
    fp8_type: Fp8Type,
    tokens: int = 5,
    other: bool = False,
    page: int = 16,
    std: float = 1.0,
    skips: bool = False,
    spare_tokens: int = 0,
    **placement: int,
) -> Call:
    blocks, slots = make_slots(tokens, skips, page)
    rows, cache = tokens + spare_tokens, poisoned((blocks, page, 656), fp8_type(other))
    latent, rope = _varied(rows, 512, BF16, std, **placement), normal((rows, 64), BF16, **placement)
    return Call(tenon.write_scaled_mla_cache, latent, rope, cache, slots).expect_later(_write_expectations)


def _causal(kv_lens: Sequence[int], q_lens: int | Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return each token's sequence, and the keys that it sees."""
    counts = torch.tensor([q_lens] * len(kv_lens) if isinstance(q_lens, int) else q_lens)
    sequences = torch.repeat_interleave(counts)
    to_go = counts.cumsum(0)[sequences] - torch.arange(len(sequences)) - 1
    return sequences, (torch.tensor(kv_lens)[sequences] - to_go).clamp(min=0)


def _logit_slack(call: Call) -> Tensor:
    """Bound the terms of a logit by the longest key."""
    keys = call["keys"]
    if keys.scales is None:
        rows = read_index_cache(keys.codes, torch.arange(keys.codes[..., 0].numel()), keys.shuffled)
    else:
        rows = keys.codes.float() * keys.scales[:, None]
    terms = (call["q"].double().norm(dim=-1) * call["weights"].abs()).sum(1, keepdim=True)
    return torch.as_tensor(terms) * sum_roundoff(128 * call["q"].shape[1]) * largest_norm(rows.nan_to_num())


def _logits_expectations(call: Call) -> Iterator[Near]:
    yield Near(call["out"], reference.index_logits(**call.without("out")), _logit_slack(call))


def index_logits_call(
    fp8_type: Fp8Type,
    kv_lens: Sequence[int] = (5, 40),
    q_lens: int | Sequence[int] = 1,
    heads: int = 4,
    page: int | None = 16,
    shuffled: bool = False,
    other: bool = False,
    window: int | None = None,
    spare_pages: int = 1,
    **placement: int,
) -> Call:
    """With no `page` the keys are packed. A token scores the last `window` keys that it sees."""
    dtype, (sequences, ends) = fp8_type(other), _causal(kv_lens, q_lens)
    begins = None if window is None else (ends - window).clamp(min=0)
    if page is None:
        codes = placed(narrow(torch.randn(sum(kv_lens), 128) * 64, dtype), dtype, **placement)
        keys = IndexKeys(codes, scales=placed(2.0 ** torch.randint(-8, -4, (len(codes),)), FP32))
        origins = torch.tensor([0, *kv_lens]).cumsum(0)[sequences]
        begins, ends, width = origins + (0 if begins is None else begins), origins + ends, len(codes)
    else:
        blocks, table, slots = scatter_pages(kv_lens, page, spare_pages)
        cache = poisoned((blocks, page, 132), dtype)
        reference.write_index_cache(_varied(len(slots), 128, BF16), cache, slots, shuffled=shuffled)
        rows = None if isinstance(q_lens, int) else placed(sequences.int())
        keys, width = IndexKeys(cache, table, rows, shuffled=shuffled), table.shape[1] * page
    call = Call(
        tenon.index_logits,
        placed(narrow(torch.randn(len(ends), heads, 128) * 64, dtype), dtype, **placement),
        normal((len(ends), heads), FP32, std=2**-9, **placement),
        keys,
        placed(ends.int()),
        starts=None if begins is None else placed(begins.int()),
        out=poisoned((len(ends), width), FP32, **placement),
    )
    return call.expect_later(_logits_expectations)


@dataclasses.dataclass
class Winners:
    """`tensor` must be `top_keys` of logits within `slack` of `value`, which is NaN outside the ranges."""

    tensor: Tensor
    value: Tensor
    slack: Tensor

    def fault(self, result: Tensor) -> str:
        for token, (row, listed) in enumerate(zip(self.value, result.long(), strict=True)):
            logits = row[~row.isnan()]
            chosen, rest = listed.tensor_split([min(len(logits), len(listed))])
            edges = torch.cat([chosen.new_full((1,), -1), chosen, chosen.new_full((1,), len(logits))])
            if (rest != -1).any() or (edges.diff() <= 0).any():
                return f"row {token} is not {len(chosen)} rising places and then -1s"
            best_left = logits.index_fill(0, chosen, -math.inf).max() if len(chosen) else -math.inf
            if (logits[chosen] < best_left - 2 * self.slack[token]).any():
                return f"row {token} leaves out a logit of {best_left}"
        return ""


def _select_expectations(call: Call) -> Iterator[Winners]:
    yield Winners(call["out"], reference.index_logits(**call.without("out", "k")), _logit_slack(call))


def select_keys_call(fp8_type: Fp8Type, k: int = 8, **settings: Any) -> Call:
    """The settings are those of `index_logits_call`."""
    scores = index_logits_call(fp8_type, **settings).without("out")
    out = poisoned((len(scores["q"]), k), torch.int32, pad=settings.get("pad", 0))
    return Call(tenon.select_keys, **scores, k=k, out=out).expect_later(_select_expectations)


def top_keys_call(
    lens: Sequence[int] = (5, 40),
    k: int = 8,
    values: str = "normal",
    margin: int | None = 3,
    **placement: int,
) -> Call:
    """`values` is "normal", "crowded", "tied" or "special". Row t starts at t * `margin`, if there is one."""
    begins = torch.arange(len(lens)) * (margin or 0)
    ends = begins + torch.tensor(lens, dtype=torch.int64)
    logits = torch.randn(len(lens), max(ends.tolist(), default=0) + (margin or 0))
    if values == "crowded":
        logits = 1 + logits.mul(100).round() * 2**-23
    elif values == "tied":
        logits = logits.round()
    elif values == "special":
        numbers = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, -1e-45, 1.0])
        logits = numbers[torch.randint(len(numbers), logits.shape)]
    columns = torch.arange(logits.shape[1])
    logits[(columns < begins[:, None]) | (columns >= ends[:, None])] = math.inf
    call = Call(
        tenon.top_keys,
        placed(logits, FP32, **placement),
        placed(ends.int()),
        k,
        starts=None if margin is None else placed(begins.int()),
        out=poisoned((len(lens), k), torch.int32, **placement),
    )
    return call.expect_later(lambda call: [Same(call["out"], reference.top_keys(**call.without("out")))])


def _attention_expectations(call: Call, key_norm: float) -> Iterator[Near]:
    inputs, out = call.without("out", "lse"), call["out"]
    lse = torch.empty(out.shape[1::-1], dtype=torch.float64)
    value = reference.sparse_mla_attention(**inputs, lse=lse)

    # With rows [|latent| | latent | rope] and no query for the first part, the result is sum(p |v|).
    q, (blocks, page, _) = torch.cat([call["q_latent"], call["q_rope"]], -1), call["cache"].shape
    rows = read_latent_cache(call["cache"], torch.arange(blocks * page)).to(q.dtype)
    widened = torch.cat([rows[:, : out.shape[2]].abs(), rows], 1).unflatten(0, (blocks, page))
    inputs |= {"q_latent": q.new_zeros(out.shape), "q_rope": q, "cache": widened}
    magnitude = reference.sparse_mla_attention(**inputs)
    logit_slack = sum_roundoff(q.shape[-1]) * abs(call["scale"]) * q.double().norm(dim=-1).T * key_norm
    return softmax_expectations(
        call, value, lse, magnitude, logit_slack, call["indices"].shape[1], out.dtype, out.dtype
    )


def _choose(seen: Tensor, k: int, holes: bool) -> Tensor:
    """Return k of the keys that each token sees, in rising order and then -1s."""
    indices = torch.full((len(seen), k), -1)
    for row, count in zip(indices, seen.tolist(), strict=True):
        row[: min(count, k)] = torch.randperm(count)[:k].sort().values
    if holes:
        wild = torch.tensor([-1, -2, -(2**31), 2**31 - 1])[torch.randint(4, indices.shape)]
        indices = indices.where(torch.rand(indices.shape) < torch.rand(len(seen), 1), wild)
    return indices


def sparse_mla_call(
    fp8_type: Fp8Type,
    kv_lens: Sequence[int] = (5, 90),
    q_lens: int | Sequence[int] = 1,
    k: int = 40,
    heads: int = 4,
    size: tuple[int, int] = FULL,
    dtype: torch.dtype = BF16,
    page: int = 16,
    scaled: bool | str = False,
    table: bool = True,
    holes: bool = False,
    counts: bool = False,
    lse: bool | str = True,
    q_std: float = Q_STD,
    **placement: int,
) -> Call:
    """`scaled` is as a builder's fp8 setting. With `holes`, some indices anywhere in a row name no key."""
    rows = torch.cat(
        [_varied(sum(kv_lens), 512, dtype)[:, : size[0]], torch.randn(sum(kv_lens), size[1]).to(dtype)], 1
    )
    if scaled:
        blocks, pages, slots = scatter_pages(kv_lens, page, 1)
        cache = poisoned((blocks, page, 656), fp8_type(scaled == "other"))
        reference.write_scaled_mla_cache(rows[:, :512], rows[:, 512:], cache, slots)
    else:
        cache, pages = page_out(rows, kv_lens, page, 1, **placement)
    sequences, seen = _causal(kv_lens, q_lens)
    indices = _choose(seen, k, holes)
    live = (indices >= 0) & (indices < seen[:, None])
    if not table:
        indices = (pages[sequences[:, None], indices.where(live, 0) // page] * page + indices % page).where(
            live, indices
        )
    if counts:  # What follows would name a row of NaN.
        indices[torch.arange(k) >= seen[:, None]] = pages.shape[1] * page - 1 if table else 0

    q = torch.randn(len(seen), heads, sum(size)) * q_std
    call = Call(
        tenon.sparse_mla_attention,
        *(placed(part, dtype, **placement) for part in q.split(size, -1)),
        cache,
        placed(indices, torch.int32, **placement),
        scale=sum(size) ** -0.5,
        counts=placed(seen.int()) if counts else None,
        block_table=pages if table else None,
        sequences=placed(sequences.int()) if table and not isinstance(q_lens, int) else None,
        out=poisoned((len(seen), heads, size[0]), dtype, **placement),
        lse=make_lse(lse, heads, len(seen)),
    )
    key_norm = 1.07 * largest_norm(rows.float())  # fp8 rounds up by 1/16 at most.
    return call.expect_later(lambda call: _attention_expectations(call, key_norm))
