"""Batches for context parallelism. Every process builds the same whole batch, and takes its own part."""

import dataclasses

import torch

import tenon
from tenon import distributed
from tenon.reference._numbers import bits

SCALE = 0.04


@dataclasses.dataclass(frozen=True)
class Case:
    lens: tuple[int, ...]
    queries: tuple[int, ...]
    heads: int = 2  # For each rank
    page: int = 4
    interleave: int = 1
    causal: bool = True
    fp8_cache: bool = False
    fp8_query: bool = False
    widths: tuple[int, int] = (512, 64)


CASES = {
    "decode": Case((70, 9, 1, 0), (1, 1, 1, 1)),
    "verify": Case((70, 13, 4), (4, 4, 4), page=1),
    "kimi": Case((45, 5), (4, 4), heads=12, fp8_cache=True),
    "fp8_query": Case((45, 5), (1, 1), fp8_cache=True, fp8_query=True),
    "interleaved_ragged": Case((70, 7, 19), (4, 1, 3), interleave=3),
    "all_on_rank_0": Case((16, 5), (4, 4), page=16, interleave=16),
    "not_causal": Case((21, 4), (4, 4), causal=False),
    "odd_widths": Case((21, 4), (2, 1), heads=1, widths=(21, 6)),
    "no_tokens": Case((), ()),
}


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def whole_batch(case, ranks, device):
    """Return all ranks' queries, each sequence's cache rows, and the keywords of a call."""
    random, width = torch.Generator().manual_seed(0), sum(case.widths)
    fp8 = next(b.fp8 for b in tenon.backends() if b.devices and b.device_type == device)
    q = torch.randn(sum(case.queries), ranks * case.heads, width, generator=random)
    rows = torch.randn(len(case.lens), max(case.lens, default=1), width, generator=random)
    q, rows = (
        x.to(fp8 if narrow else torch.bfloat16).to(device)
        for x, narrow in ((q, case.fp8_query), (rows, case.fp8_cache))
    )
    ragged = len(set(case.queries)) > 1
    options = {
        "scale": SCALE,
        "causal": case.causal,
        "cu_seqlens_q": int32([0, *case.queries], device).cumsum(0, dtype=torch.int32) if ragged else None,
        "q_scale": torch.tensor(0.75, device=device) if case.fp8_query else None,
        "kv_scale": torch.tensor(0.5, device=device) if case.fp8_cache else None,
    }
    return q, rows, options


def single_rank(operator, case, ranks, device):
    """Return the result and the LSE of all heads over the undivided cache, with a page for each sequence."""
    q, rows, options = whole_batch(case, ranks, device)
    table = int32(range(len(rows)), device)[:, None]
    lse = torch.empty(q.shape[1], len(q), device=device)
    return operator(*q.split(case.widths, 2), rows, table, int32(case.lens, device), lse=lse, **options), lse


def rank_call(case, device, group=None):
    """Return the arguments and keywords of this process. Unused slots of its cache hold NaN."""
    lens = int32(case.lens, device)
    shard = distributed.own_shard(lens, interleave=case.interleave, group=group)
    q, rows, options = whole_batch(case, shard.ranks, device)
    pages = -(-int(distributed.local_lens(int32(rows.shape[1], device), shard)) // case.page)
    table = torch.randperm(len(rows) * pages).int().view(len(rows), pages).to(device)
    cache = torch.full((table.numel(), case.page, rows.shape[2]), torch.nan).to(rows.dtype).to(device)

    sequences, positions = torch.where(torch.arange(rows.shape[1], device=device) < lens[:, None])
    slots = distributed.local_slots(positions, sequences, table, case.page, shard)
    bits(cache).flatten(0, 1)[slots[slots >= 0]] = bits(rows)[sequences, positions][slots >= 0]
    own = q[:, shard.rank * case.heads :][:, : case.heads]
    arguments = *own.split(case.widths, 2), cache, table, distributed.local_lens(lens, shard)
    return arguments, options | {"shard": shard, "group": group}
