"""A ragged batch for attention: its lengths, its shuffled pages, and PyTorch's way through it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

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
    """The description of a batch, on the host and on the device, for a cache of `blocks` pages."""

    lengths: Sequence[tuple[int, int]]
    max_queries: int
    max_keys: int
    blocks: int
    starts: Tensor
    keys: Tensor
    table: Tensor


def draw_batch(
    lengths: Sequence[tuple[int, int]], page: int, device: torch.device, window: int = 0, shuffle: bool = True
) -> Batch:
    """Give each sequence the pages that it reads. The other entries of its row name another's pages."""
    queries, keys = zip(*lengths, strict=True)
    skipped = [oldest_key(*sequence, window) // page for sequence in lengths]
    needed = (-(-length // page) - first for length, first in zip(keys, skipped, strict=True))
    *owned_from, blocks = itertools.accumulate(needed, initial=0)

    def int32(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    columns = torch.arange(-(-max(keys) // page), device=device)
    places = ((int32(owned_from) - int32(skipped))[:, None] + columns) % blocks
    table = torch.randperm(blocks, device=device)[places] if shuffle else places
    starts = int32([0, *itertools.accumulate(queries)])
    return Batch(lengths, max(queries), max(keys), blocks, starts, int32(keys), table.int())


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
