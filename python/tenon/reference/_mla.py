"""Multi-head latent attention. Rows that are left untouched in a caller's output come back as NaN."""

import itertools
import math

import torch
from torch import Tensor

from tenon.ops.mla import PageList, Shard
from tenon.ops.rope import Rotation
from tenon.reference._numbers import bits, narrow, rounded, wide
from tenon.reference._rope import rope

_CHUNK_LOGITS = 1 << 25  # Queries are taken in chunks whose logits fit 256 MiB.


def _sequences(table: Tensor | PageList, kv_lens: Tensor | None, page: int) -> list[tuple[Tensor, int]]:
    """Return the pages and the length of each sequence."""
    if isinstance(table, PageList):
        pages = [table.pages[first:last] for first, last in itertools.pairwise(table.starts.tolist())]
        if table.last_page_lens is not None:
            kv_lens = ((table.starts.diff() - 1) * page + table.last_page_lens).clamp(min=0)
    else:
        pages = list(table)
    assert kv_lens is not None
    return list(zip(pages, kv_lens.tolist(), strict=True))


def mla_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    block_table: Tensor | PageList,
    kv_lens: Tensor | None,
    *,
    scale: float,
    cu_seqlens_q: Tensor | None = None,
    max_query_len: int = 0,
    causal: bool = True,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    shard: Shard | None = None,
    lse: Tensor | None = None,
    clear_lse: bool = False,
    may_skip: bool = True,
) -> Tensor:
    """Return attention [T, H, L] over a latent cache, and fill `lse` [H, T] (of any float type)."""
    (tokens, heads, latent), page = q_latent.shape, cache.shape[1]
    sequences = _sequences(block_table, kv_lens, page)
    if cu_seqlens_q is None:
        starts, longest = [b * tokens // max(len(sequences), 1) for b in range(len(sequences) + 1)], tokens
    else:
        starts, longest = cu_seqlens_q.tolist(), (may_skip and max_query_len) or tokens
    rank, ranks, global_lens, run = shard or Shard(0, 1)
    if global_lens is not None and len(global_lens) > len(sequences):
        global_lens = global_lens.diff()

    q = torch.cat([q_latent.double(), q_rope.double()], -1) * wide(q_scale, 1.0)
    out = q.new_full(q_latent.shape, math.nan)
    if clear_lse and lse is not None:
        lse.fill_(-math.inf)
    for b, (pages, keys) in enumerate(sequences):
        if starts[b + 1] - starts[b] > longest:
            continue
        j = torch.arange(keys, device=q.device)
        rows = bits(cache)[pages[j // page].long(), j % page].view(cache.dtype).double()
        rows *= wide(kv_scale, 1.0)
        position = (j // run * ranks + rank) * run + j % run
        length = keys if global_lens is None else int(global_lens[b])
        step = max(_CHUNK_LOGITS // (heads * keys + 1), 1)
        for first in range(starts[b], starts[b + 1], step):
            last = min(first + step, starts[b + 1])
            z = scale * q[first:last] @ rows.T
            if causal:
                newest = torch.arange(first, last, device=q.device) - starts[b + 1] + length
                z = z.masked_fill(position > newest[:, None, None], -math.inf)
            total = z.logsumexp(-1, keepdim=True)
            out[first:last] = (z - total.masked_fill(total == -math.inf, 0)).exp() @ rows[:, :latent]
            if lse is not None:
                lse[:, first:last] = total[..., 0].T
    return out


def _stored_tokens(cache: Tensor, slots: Tensor) -> Tensor:
    return torch.where((slots >= 0) & (slots < cache.shape[0] * cache.shape[1]))[0]


def write_mla_cache(
    kv_latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, *, kv_scale: Tensor | None = None
) -> None:
    """Store token t at slots[t], rounded to the cache's type. A slot outside the cache is skipped."""
    live, page = _stored_tokens(cache, slots), cache.shape[1]
    rows = torch.cat([kv_latent[live], k_rope[live]], -1).double() / wide(kv_scale, 1.0)
    bits(cache)[slots[live] // page, slots[live] % page] = bits(narrow(rows, cache.dtype))


def mla_prepare(
    q_latent: Tensor,
    q_rope: Tensor,
    kv_latent: Tensor,
    k_rope: Tensor,
    rotation: Rotation | None,
    cache: Tensor,
    slots: Tensor,
    *,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    rope_first: bool = False,
    all_queries: bool = False,
) -> Tensor:
    """Rotate and round q_rope and k_rope, write the cache, and return the joined query over `q_scale`."""
    queries = len(q_latent)
    if rotation is not None:
        k_rope = rounded(rope(k_rope[:, None], None, rotation)[0][:, 0], k_rope.dtype)
        offsets = None if rotation.offsets is None else rotation.offsets[:queries]
        rotation = rotation._replace(positions=rotation.positions[..., :queries], offsets=offsets)
        q_rope = rounded(rope(q_rope, None, rotation)[0], q_rope.dtype)
    left, right = (k_rope, kv_latent) if rope_first else (kv_latent, k_rope)
    write_mla_cache(left, right, cache, slots, kv_scale=kv_scale)
    q = torch.cat([q_rope, q_latent] if rope_first else [q_latent, q_rope], -1).double() / wide(q_scale, 1.0)
    if not all_queries:
        q[~torch.isin(torch.arange(queries, device=q.device), _stored_tokens(cache, slots))] = math.nan
    return q


def merge_parts(parts: Tensor, part_lse: Tensor, *, lse: Tensor | None = None) -> Tensor:
    """Join results over disjoint sets of keys, and fill `lse` [H, T] (of any float type)."""
    empty = part_lse.isinf()
    total = part_lse.double().masked_fill(empty, -math.inf).logsumexp(0)
    if lse is not None:
        lse.copy_(total)
    terms = (part_lse.double() - total).exp().mT[..., None] * parts.double()
    return terms.masked_fill(empty.mT[..., None], 0).sum(0)
