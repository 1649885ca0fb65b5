"""Multi-head latent attention in absorbed form.

The cache is [blocks, page, L + R], 16-bit or fp8, with L <= 512 and R <= 64. A row is [latent | rope]. All
heads share it: the key is the whole row and the value its latent part. A scale is one fp32 element, and is
given only for an fp8 tensor.
"""

import math
from typing import NamedTuple

from torch import Tensor

from tenon.ops import _core
from tenon.ops._outputs import first_16_bit_type, new_result, size, with_width
from tenon.ops.rope import Rotation, rotation_fields

_NO_ROTATION = {"style": "neox", "width": 0, "tail": False}


class PageList(NamedTuple):
    """A block table as one list: sequence b has pages[starts[b]:starts[b + 1]].

    `last_page_lens` [B], the keys in each sequence's last page, may stand in for the lengths.
    """

    pages: Tensor
    starts: Tensor
    last_page_lens: Tensor | None = None


class Shard(NamedTuple):
    """One rank's part of a cache: global position p lives on rank (p // interleave) % ranks.

    A causal call needs `global_lens`: the lengths over all ranks, [B], or their running sum, [B + 1].
    """

    rank: int
    ranks: int
    global_lens: Tensor | None = None
    interleave: int = 1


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
    out: Tensor | None = None,
    lse: Tensor | None = None,
    clear_lse: bool = False,
    may_skip: bool = True,
) -> Tensor:
    """Attend q_latent [T, H, L] and q_rope [T, H, R] to the cache, and return [T, H, L].

    The batch is described as for `paged_attention`; with a `shard`, the table and `kv_lens` are local. A
    tensor given as `lse` (fp32 [H, T]) is filled; with `clear_lse`, rows that are not attended get -inf in
    it. For fp8 queries and cache the result is bf16 by default.
    """
    if out is None:
        may_skip, dtype = False, first_16_bit_type(q_latent, cache)
        out = new_result(q_latent, q_latent.shape, dtype, gaps=cu_seqlens_q is not None)
    pages, starts, last = block_table if isinstance(block_table, PageList) else (block_table, None, None)
    shard = Shard(0, 1) if shard is None else shard
    _core.mla_attention(
        out=out, lse=lse, q_latent=q_latent, q_rope=q_rope, cache=cache, block_table=pages, cu_pages=starts,
        kv_lens=kv_lens, last_page_lens=last, cu_seqlens_q=cu_seqlens_q, max_query_len=max_query_len,
        scale=scale, causal=causal, q_scale=q_scale, kv_scale=kv_scale, rank=shard.rank, ranks=shard.ranks,
        global_lens=shard.global_lens, interleave=shard.interleave, may_skip=may_skip, clear_lse=clear_lse,
    )  # fmt: skip
    if clear_lse and lse is not None and cu_seqlens_q is not None and size(cu_seqlens_q, 0) == 1:
        lse.fill_(-math.inf)  # Nothing is launched for an empty batch.
    return out


def write_mla_cache(
    kv_latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, *, kv_scale: Tensor | None = None
) -> None:
    """Store kv_latent [T, L] and k_rope [T, R] at `slots` (int64, T or fewer). Slot -1 is skipped."""
    _core.write_mla_cache(kv_latent=kv_latent, k_rope=k_rope, cache=cache, slots=slots, kv_scale=kv_scale)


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
    q_out: Tensor | None = None,
) -> Tensor:
    """In one launch, rotate q_rope and k_rope, write the cache, and return the joined query [Tq, H, L + R].

    With no `rotation` nothing is rotated. The queries may cover only the first Tq tokens. In a caller's
    `q_out`, a token whose slot is skipped gets its query only with `all_queries`. Given `q_scale`, the query
    has the cache's type by default. `rope_first` writes both kinds of row as [rope | latent].
    """
    if q_out is None:
        shape = with_width(q_latent, size(q_latent, -1) + size(q_rope, -1))
        q_out = q_latent.new_empty(size=shape, dtype=q_latent.dtype if q_scale is None else cache.dtype)
        all_queries = True
    _core.mla_prepare(
        q_out=q_out, q_latent=q_latent, q_rope=q_rope, kv_latent=kv_latent, k_rope=k_rope, cache=cache,
        slots=slots, kv_scale=kv_scale, q_scale=q_scale, rope_first=rope_first, all_queries=all_queries,
        **(_NO_ROTATION if rotation is None else rotation_fields(rotation)),
    )  # fmt: skip
    return q_out


def merge_parts(
    parts: Tensor, part_lse: Tensor, *, out: Tensor | None = None, lse: Tensor | None = None
) -> Tensor:
    """Join results [P, T, H, D] over disjoint sets of keys by their LSEs [P, H, T], and return [T, H, D].

    A part with an infinite LSE is empty. If all are, the result is zeros and -inf.
    """
    if out is None:
        out = parts.new_empty(size=parts.shape[1:])
    _core.merge_parts(out=out, lse=lse, parts=parts, part_lse=part_lse)
    return out
