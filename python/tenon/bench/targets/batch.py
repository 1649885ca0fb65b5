"""A ragged batch for attention: its lengths, the check of its result, and PyTorch's way through it."""

import functools
from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from tenon import PageList
from tenon._testing.call import Call
from tenon.bench.check import TOLERANCE, Check, check_finite, check_rows, expected_of, sample
from tenon.bench.target import Run


class Sequences(NamedTuple):
    """`batch` sequences, each with `queries` new tokens that its `keys` include.

    If they are `uneven`, the nth longest has 1 / n of those keys.
    """

    batch: int
    queries: int
    keys: int
    uneven: bool = False

    def __str__(self) -> str:
        return f"{self.batch} x " * (self.batch > 1) + f"{self.queries}:{'<=' * self.uneven}{self.keys}"

    def lengths(self) -> list[tuple[int, int]]:
        """Return each sequence's queries and keys."""
        if not self.uneven:
            return [(self.queries, self.keys)] * self.batch
        ranks = Random(0).sample(range(1, self.batch + 1), self.batch)
        return [(self.queries, max(self.keys // rank, self.queries)) for rank in ranks]


def oldest_key(queries: int, keys: int, window: int) -> int:
    """Return the first key that a sequence's first query sees. A `window` of 0 is none."""
    return max(keys - queries - window + 1, 0) if window else 0


def visible_pairs(queries: int, keys: int, window: int) -> int:
    """Count the pairs of a query and a key that it sees."""

    def up_to(tokens: int) -> int:
        growing = min(tokens, window or tokens)
        return growing * (growing + 1) // 2 + (tokens - growing) * window

    return up_to(keys) - up_to(keys - queries)


class Batch(NamedTuple):
    """A call's batch as peers take it. Keys without pages are described as pages of 1."""

    lengths: Sequence[tuple[int, int]]
    max_queries: int
    max_keys: int
    starts: Tensor
    keys: Tensor
    table: Tensor


def batch_of(call: Call) -> Batch:
    return _batch(*map(call.arguments.get, ("cu_seqlens_q", "cu_seqlens_k", "kv_lens", "block_table")))


@functools.lru_cache(maxsize=1)  # Sets that share Tenon's description share the peer's.
def _batch(starts: Tensor | None, key_starts: Tensor | None, keys: Tensor, table: Tensor | PageList) -> Batch:
    if key_starts is not None:
        keys = key_starts.diff()
        table = (key_starts[:-1, None] + torch.arange(int(keys.max())).to(keys)) % key_starts[-1]
    if isinstance(table, PageList):
        table = table.pages.view(len(keys), -1)
    if starts is None:
        starts = torch.arange(len(keys) + 1).to(keys)
    queries, counts = starts.diff().tolist(), keys.tolist()
    return Batch(list(zip(queries, counts, strict=True)), max(queries), max(counts), starts, keys, table)


def judge_batch(call: Call, thorough: bool) -> Check:
    """Sample the ends of the first, last and longest sequences, and the start of the longest prompt.

    A `thorough` check takes longer spans, and the start, middle and end of a few sequences too. A result
    is [tokens, heads, D], or [batch, queries, heads, D].
    """
    (queries, keys), count = zip(*batch_of(call).lengths, strict=True), 96 if thorough else 8
    spans = {(b, queries[b]) for b in (0, len(keys) - 1, keys.index(max(keys)))}
    spans.add((queries.index(max(queries)), min(max(queries), count)))
    for b in sample(len(keys)) if thorough else ():
        spans |= {(b, min(end, queries[b])) for end in (count, (queries[b] + count) // 2, queries[b])}
    samples = [_sample(call, b, max(end - count, 0), end) for b, end in sorted(spans)]

    def check(out: Tensor, slack: float) -> None:
        check_finite(out)
        for name, rows, expected in samples:
            check_rows(name, out.flatten(0, -3)[rows], expected, slack * TOLERANCE)

    return check


def _sample(call: Call, b: int, first: int, end: int) -> tuple[str, slice, Tensor]:
    """Return a name, the rows and the expected result for sequence b's queries from `first` to `end`."""
    batch = batch_of(call)
    start, (queries, keys) = int(batch.starts[b]), batch.lengths[b]
    rows, seen, int32 = slice(start + first, start + end), keys - (queries - end), batch.keys.new_tensor
    alone = {name: q[rows] for name, q in call.arguments.items() if name in ("q", "q_latent", "q_rope")}
    if "kv_lens" in call.arguments:
        alone |= {"block_table": batch.table[b : b + 1], "kv_lens": int32([seen])}
    else:
        alone["cu_seqlens_k"] = call["cu_seqlens_k"][b] + int32([0, seen])
    expected = expected_of(call, cu_seqlens_q=int32([0, end - first]), **alone)
    return f"sequence {b} from query {first}", rows, expected


def bind_sdpa(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scale: float | None, window: int = 0) -> Run:
    """Attend q [T, H, D] a sequence at a time, to copies without pages of k and v [blocks, page, Hk, D]."""
    sdpa: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention
    attend, calls = functools.partial(sdpa, scale=scale, enable_gqa=True), []
    rows = q.split([queries for queries, _ in batch.lengths])
    for ours, pages, (queries, keys) in zip(rows, batch.table, batch.lengths, strict=True):
        seen = torch.arange(oldest_key(queries, keys, window), keys, device=q.device)
        distance = torch.arange(keys - queries, keys, device=q.device)[:, None] - seen
        operands = ours, *(x[pages].flatten(0, 1)[seen] for x in (k, v))
        mask = (distance >= 0) & (distance < (window or keys))
        by_head = (x.transpose(0, 1)[None] for x in operands)
        calls.append(functools.partial(attend, *by_head, attn_mask=mask))

    def run() -> Tensor:
        return torch.cat([call()[0].transpose(0, 1) for call in calls])

    return run
