"""Softmax attention. Rows that an operator leaves untouched in a caller's `out` come back as NaN."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from tenon.ops.cache import KvCache
from tenon.reference._cache import by_token, read_cache
from tenon.reference._mla import merge_parts
from tenon.reference._numbers import wide

_CHUNK_LOGITS = 1 << 25  # Queries are taken in chunks whose logits fit 256 MiB.


@dataclasses.dataclass(frozen=True)
class _Softmax:
    """The options that every sequence of a call shares."""

    scale: float | None
    causal: bool
    window: tuple[int, int]
    soft_cap: float
    alibi_slopes: Tensor | None
    sinks: Tensor | None

    def attend(self, b: int, q: Tensor, k: Tensor, v: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        """Return out [Lq, H, Dv] and lse [H, Lq] of sequence b, where distance[i, j] is p - j."""
        heads, kv_heads = q.shape[1], k.shape[1]
        scale = q.shape[2] ** -0.5 if self.scale is None else self.scale
        grouped = q.unflatten(1, (kv_heads, heads // kv_heads))
        z = scale * torch.einsum("ihgd,jhd->hgij", grouped, k).flatten(0, 1)
        if self.soft_cap:
            z = self.soft_cap * (z / self.soft_cap).tanh()
        if self.alibi_slopes is not None:
            slopes = self.alibi_slopes if self.alibi_slopes.dim() == 1 else self.alibi_slopes[b]
            z = z - slopes.double()[:, None, None] * distance.abs()
        left, right = self.window[0], 0 if self.causal else self.window[1]
        if left >= 0:
            z = z.masked_fill(distance > left, -math.inf)
        if right >= 0:
            z = z.masked_fill(distance < -right, -math.inf)
        lse = z.logsumexp(-1)
        if self.sinks is not None:
            lse = lse.logaddexp(self.sinks.double()[:, None])
        p = (z - lse.masked_fill(lse == -math.inf, 0)[..., None]).exp()
        return torch.einsum("hgij,jhd->ihgd", p.unflatten(0, grouped.shape[1:3]), v).flatten(1, 2), lse


def _dequantised(q: Tensor, q_scale: Tensor | None, b: int, rows: slice) -> Tensor:
    """Return some queries of sequence b, times their scales."""
    if q_scale is not None and q_scale.numel() > 1 and q_scale.dim() == 2:
        q_scale = q_scale[b].repeat_interleave(q.shape[1] // q_scale.shape[1])[:, None]
    elif q_scale is not None and q_scale.numel() > 1:
        q_scale = q_scale[rows]
    return q[rows].double() * wide(q_scale, 1.0)


def _attended(q: Tensor, min_query_len: int, max_query_len: int, may_skip: bool) -> range:
    """Return the numbers of queries with which a sequence is attended."""
    return range(min_query_len, (max_query_len or len(q)) + 1) if may_skip else range(len(q) + 1)


def _attend_batch(
    q: Tensor,
    q_scale: Tensor | None,
    starts: list[int],
    lengths: list[int],
    read: Callable[[int, Tensor], tuple[Tensor, Tensor]],
    value_size: int,
    query_lens: range,
    softmax: _Softmax,
    lse: Tensor | None,
) -> Tensor:
    """Attend each sequence whose number of queries is in `query_lens`; read(b, j) gives its keys j."""
    out = q.new_full((*q.shape[:2], value_size), math.nan, dtype=torch.float64)
    for b, keys in enumerate(lengths):
        queries = starts[b + 1] - starts[b]
        if queries not in query_lens:
            continue
        # Pages before the first query's window may have been freed, so they are not read.
        oldest = max(keys - queries - softmax.window[0], 0) if softmax.window[0] >= 0 else 0
        j = torch.arange(oldest, keys, device=q.device)
        k, v = read(b, j)
        step = max(_CHUNK_LOGITS // (q.shape[1] * len(j) + 1), 1)
        for first in range(0, queries, step):
            last = min(first + step, queries)
            rows = slice(starts[b] + first, starts[b] + last)
            p = torch.arange(first, last, device=q.device) + keys - queries
            out[rows], row_lse = softmax.attend(b, _dequantised(q, q_scale, b, rows), k, v, p[:, None] - j)
            if lse is not None:
                lse[:, rows] = row_lse
    return out


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    block_table: Tensor | None = None,
    max_query_len: int = 0,
    min_query_len: int = 0,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    lse: Tensor | None = None,
    may_skip: bool = True,
) -> Tensor:
    """Return attention [T, H, Dv] over packed or paged keys, and fill `lse` [H, T] (of any float type)."""

    def read(b: int, j: Tensor) -> tuple[Tensor, Tensor]:
        if block_table is not None:
            return _read_pages(KvCache(k, v, "nhd", k_scale, v_scale), block_table[b], j)
        return read_cache(KvCache(k[None], v[None], "nhd", k_scale, v_scale), cu_seqlens_k[b] + j)

    query_lens = _attended(q, min_query_len, max_query_len, may_skip)
    softmax = _Softmax(scale, causal, window, soft_cap, alibi_slopes, sinks)
    starts, lengths = cu_seqlens_q.tolist(), cu_seqlens_k.diff().tolist()
    return _attend_batch(q, q_scale, starts, lengths, read, v.shape[-1], query_lens, softmax, lse)


def _read_pages(cache: KvCache, blocks: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
    page = by_token(cache)[0].shape[1]
    return read_cache(cache, blocks[j // page].long() * page + j % page)


def paged_attention(
    q: Tensor,
    cache: KvCache,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_query_len: int = 0,
    min_query_len: int = 0,
    scale: float | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | None = None,
    out_scale: Tensor | None = None,
    lse: Tensor | None = None,
    may_skip: bool = True,
) -> Tensor:
    """Return attention [T, H, Dv] over a paged cache, and fill `lse` [H, T] (of any float type)."""

    def read(b: int, j: Tensor) -> tuple[Tensor, Tensor]:
        return _read_pages(cache, block_table[b], j)

    if cu_seqlens_q is None:
        starts = [b * len(q) // max(len(kv_lens), 1) for b in range(len(kv_lens) + 1)]
    else:
        starts = cu_seqlens_q.tolist()
    query_lens = _attended(q, min_query_len, max_query_len, may_skip and cu_seqlens_q is not None)
    softmax = _Softmax(scale, causal, window, soft_cap, alibi_slopes, sinks)
    value_size = by_token(cache)[1].shape[-1]
    out = _attend_batch(q, q_scale, starts, kv_lens.tolist(), read, value_size, query_lens, softmax, lse)
    return out / wide(out_scale, 1.0)


def merge_attention(
    a: Tensor,
    lse_a: Tensor,
    b: Tensor,
    lse_b: Tensor,
    *,
    tokens_with_a: int | None = None,
    out_scale: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Join results a and b over disjoint sets of keys, and fill `lse` [H, T] (of any float type)."""
    sides = torch.stack([lse_a, lse_b]).double()
    if tokens_with_a not in (None, -1):
        sides[0, :, tokens_with_a:] = -math.inf
    return merge_parts(torch.stack([a, b]), sides, lse=lse) / wide(out_scale, 1.0)
