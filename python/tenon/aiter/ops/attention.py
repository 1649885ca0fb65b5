"""Paged decode. Sequence b attends its `context_lens[b]` cached tokens, the new ones included.

Tenon takes its scratch memory from PyTorch and splits the keys itself, so the callers' scratch tensors,
`max_context_len`, `partition_size`, `high_precision` and `kernelName` are accepted and not used.
"""

import torch
from torch import Tensor

from tenon import KvCache, paged_attention
from tenon.aiter._arguments import formerly, leading, only
from tenon.aiter._fp8 import scale_if_fp8, typed
from tenon.aiter._kv_cache import kv_cache, named_kv_cache, page_table, split_layout
from tenon.aiter._mla_plan import get_mla_decode_shape_support as get_mla_decode_shape_support
from tenon.aiter._mla_plan import get_mla_metadata_info_v1 as get_mla_metadata_info_v1
from tenon.aiter._mla_plan import get_mla_metadata_v1 as get_mla_metadata_v1
from tenon.ops._outputs import new_result, size
from tenon.ops.cache import CacheLayout

_LAYOUTS: dict[str, CacheLayout] = {"NHD": "nhd", "HND": "hnd"}


def paged_attention_v1(
    out: Tensor,
    workspace_buffer: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    cu_query_lens: Tensor | None,
    context_lens: Tensor,
    max_context_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    kv_cache_layout: str,
    logits_soft_cap: float,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    fp8_out_scale: Tensor | None = None,
    partition_size: int = 256,
    mtp: int = 1,
    sliding_window: int = 0,
) -> Tensor:
    """Decode from an "NHD" or "HND" cache. With `cu_query_lens`, a sequence of several queries is skipped."""
    operator = "paged_attention_v1"
    layout = _layout(operator, kv_cache_layout)
    cache = named_kv_cache(operator, kv_cache_dtype, key_cache, value_cache, layout, k_scale, v_scale)
    live_out = out
    if cu_query_lens is None:
        query, live_out = _live_rows(operator, query, out, block_tables, mtp)
    else:
        only(operator, "mtp (with cu_query_lens)", mtp, 1)
        if cu_query_lens.shape == (size(block_tables, 0),):
            cu_query_lens = _with_end(cu_query_lens, size(query, 0))
    paged_attention(
        query,
        cache,
        block_tables,
        context_lens,
        cu_seqlens_q=cu_query_lens,
        max_query_len=mtp,
        scale=scale,
        window=(max(sliding_window, 0) - 1, -1),
        soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        out_scale=fp8_out_scale,
        out=typed(live_out),
    )
    return out


def paged_attention_ragged(
    out: Tensor,
    workspace_buffer: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scale: float,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    kv_last_page_lens: Tensor | None,
    block_size: int,
    max_num_partitions: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    kv_cache_layout: str,
    logits_soft_cap: float,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    fp8_out_scale: Tensor | None = None,
    partition_size: int = 256,
    mtp: int = 1,
) -> Tensor:
    """`paged_attention_v1` over a list of pages. `max_num_partitions * partition_size` bounds the lengths."""
    operator = "paged_attention_ragged"
    page = size(key_cache, 1 if _layout(operator, kv_cache_layout) == "nhd" else 2)
    if block_size != page:
        raise ValueError(
            f"{operator}: block_size is {block_size}, expected that of key_cache, which is {page}"
        )
    starts, bound = leading(kv_indptr, size(query, 0) // max(mtp, 1) + 1), max_num_partitions * partition_size
    table, lengths = page_table(operator, starts, kv_page_indices, kv_last_page_lens, page, bound)
    return paged_attention_v1(
        *(out, workspace_buffer, query, key_cache, value_cache, scale, table, None, lengths, bound),
        *(alibi_slopes, kv_cache_dtype, kv_cache_layout, logits_soft_cap, k_scale, v_scale, fp8_out_scale),
        mtp=mtp,
    )


def paged_attention_rocm(
    out: Tensor,
    exp_sums: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    fp8_out_scale: Tensor | None = None,
    partition_size: int = 256,
    mtp: int = 1,
    q_scale: Tensor | None = None,
) -> Tensor:
    """Decode `mtp` queries a sequence from a classic cache, or a shuffled one if `value_cache` is 5-D."""
    operator = "paged_attention_rocm"
    only(operator, "q_scale", q_scale, None)
    if (size(key_cache, 1), size(key_cache, 3)) != (num_kv_heads, block_size):
        raise ValueError(
            f"{operator}: key_cache has shape {list(key_cache.shape)}, expected "
            f"[blocks, {num_kv_heads}, D/x, {block_size}, x] for this num_kv_heads and block_size"
        )
    layout = split_layout(value_cache)
    query, live_out = _live_rows(operator, query, out, block_tables, mtp)
    paged_attention(
        query,
        named_kv_cache(operator, kv_cache_dtype, key_cache, value_cache, layout, k_scale, v_scale),
        block_tables,
        context_lens,
        scale=scale,
        alibi_slopes=alibi_slopes,
        out_scale=fp8_out_scale,
        out=typed(live_out),
    )
    return out


@formerly(query="Q", key_cache="K", value_cache="V", max_num_blocks="block_tables_stride0")
def pa_fwd_asm(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    block_tables_stride0: int,
    max_qlen: int = 1,
    K_QScale: Tensor | None = None,
    V_QScale: Tensor | None = None,
    out_: Tensor | None = None,
    qo_indptr: Tensor | None = None,
    high_precision: int | None = 1,
    kernelName: str | None = None,
) -> Tensor:
    """Decode from a shuffled cache with scale 1 / sqrt(D). An fp8 cache has scales [blocks, heads, page].

    Each sequence has one query or `max_qlen`, or up to that many as `qo_indptr` says.
    """
    # vLLM passes placeholders for the scales of a 16-bit cache.
    cache = kv_cache(K, V, "shuffled", scale_if_fp8(K, K_QScale), scale_if_fp8(V, V_QScale))
    batch = block_tables, context_lens, block_tables_stride0, max_qlen, qo_indptr
    return _decode("pa_fwd_asm", Q, cache, *batch, None, out_)


def paged_attention_common(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    exp_sums: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    block_tables_stride0: int,
    scale: float,
    max_qlen: int = 1,
    max_seq_len: int = 1,
    K_QScale_hip: Tensor | None = None,
    V_QScale_hip: Tensor | None = None,
    K_QScale_asm: Tensor | None = None,
    V_QScale_asm: Tensor | None = None,
    out_: Tensor | None = None,
    qo_indptr: Tensor | None = None,
    high_precision: int | None = 1,
    kernelName: str | None = None,
    kv_cache_dtype: str = "auto",
    kv_cache_tensor_dtype: torch.dtype | None = None,
) -> Tensor:
    """`pa_fwd_asm` with any scale. Of the two forms of a cache's scales, the `asm` one is used if given."""
    operator = "paged_attention_common"
    scales = (K_QScale_hip, V_QScale_hip) if K_QScale_asm is None else (K_QScale_asm, V_QScale_asm)
    cache = named_kv_cache(operator, kv_cache_dtype, K, V, split_layout(V), *scales)
    batch = block_tables, context_lens, block_tables_stride0, max_qlen, qo_indptr
    return _decode(operator, Q, cache, *batch, scale, out_)


def _layout(operator: str, name: str) -> CacheLayout:
    if name not in _LAYOUTS:
        raise ValueError(f"{operator}: kv_cache_layout is {name!r}, expected 'NHD' or 'HND'")
    return _LAYOUTS[name]


def _decode(
    operator: str,
    q: Tensor,
    cache: KvCache,
    table: Tensor,
    lengths: Tensor,
    table_stride: int,
    queries: int,
    starts: Tensor | None,
    scale: float | None,
    out: Tensor | None,
) -> Tensor:
    if size(table, 0) > 1 and table_stride != table.stride(0):
        raise ValueError(
            f"{operator}: block_tables_stride0 is {table_stride}, "
            f"expected the stride of block_tables, which is {table.stride(0)}"
        )
    if starts is not None:
        return paged_attention(
            q, cache, table, lengths, cu_seqlens_q=starts, max_query_len=queries, scale=scale, out=out
        )
    if queries > 1 and size(q, 0) == size(table, 0):
        queries = 1  # It is only a bound, and AITER does not read it without `qo_indptr`.
    if out is None:
        out = new_result(q, q.shape, q.dtype, gaps=size(q, 0) > size(table, 0) * queries)
    q, live_out = _live_rows(operator, q, out, table, queries)
    paged_attention(q, cache, table, lengths, scale=scale, out=live_out)
    return out


def _live_rows(
    operator: str, query: Tensor, out: Tensor, block_tables: Tensor, per_sequence: int
) -> tuple[Tensor, Tensor]:
    """AITER counts the sequences by the block table, so rows past their queries are padding."""
    sequences = size(block_tables, 0)
    rows = sequences * per_sequence
    if per_sequence < 1 or min(size(query, 0), size(out, 0)) < rows:
        raise ValueError(
            f"{operator}: query has shape {list(query.shape)} and out {list(out.shape)}, expected rows for "
            f"{sequences} sequences of {per_sequence} queries, and at least one query a sequence"
        )
    return (query[:rows] if size(query, 0) > rows else query), (out[:rows] if size(out, 0) > rows else out)


def _with_end(starts: Tensor, tokens: int) -> Tensor:
    """Add the last entry to cumulative lengths that lack it.

    AITER reads it from the storage behind the view, and one vLLM revision relies on that. Where there is no
    such storage, as in a traced graph, the last sequence ends with the queries.
    """
    count = starts.shape[0]
    if not torch.compiler.is_compiling() and type(starts) is Tensor:
        needed = starts.storage_offset() + count * starts.stride(0) + 1
        if starts.untyped_storage().nbytes() >= needed * starts.element_size():
            return starts.as_strided((count + 1,), starts.stride())
    return torch.nn.functional.pad(starts, (0, 1), value=tokens)
