"""Attention over a ragged batch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tenon import paged_attention, varlen_attention
from tenon.aiter._arguments import as_type, leading, only
from tenon.aiter._fp8 import one_scale, typed
from tenon.aiter._kv_cache import kv_cache, page_table
from tenon.ops._outputs import size


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int | None = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1, 0),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int | Tensor | None = 1,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    sink_ptr: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the attention [T, H, Dv], and with `return_lse` its natural-log LSE [H, T].

    Given `out`, a sequence with no more than `min_seqlen_q` queries keeps its rows, and has an LSE of -inf.
    """
    operator = "flash_attn_varlen_func"
    only(operator, "dropout_p", dropout_p, 0.0)
    only(operator, "bias", bias, None)
    only(operator, "return_attn_probs", return_attn_probs, False)
    only(operator, "cu_seqlens_q_padded", cu_seqlens_q_padded, None)
    only(operator, "cu_seqlens_k_padded", cu_seqlens_k_padded, None)
    window = _window(operator, window_size)

    # The 2025 call had no how_v3_bf16_cvt, so its last two positional arguments arrive one place early.
    if block_table is not None and block_table.is_floating_point() and out is None:
        block_table, out = None, block_table
    if isinstance(how_v3_bf16_cvt, Tensor):
        block_table = how_v3_bf16_cvt

    lse = _empty_lse(q) if return_lse else None
    out = varlen_attention(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        block_table=block_table,
        max_query_len=max_seqlen_q,
        min_query_len=min_seqlen_q + 1 if min_seqlen_q else 0,
        scale=softmax_scale,
        causal=causal,
        window=window,
        soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        sinks=as_type(sink_ptr, torch.float32),
        out=out,
        lse=lse,
    )
    return out if lse is None else (out, lse)


def flash_attn_varlen_fp8_pertensor_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1, 0),
    softmax_scale: float | None = None,
) -> Tensor:
    """Return the attention [T, H, Dv] of fp8 q, k and v, in bf16. Every sequence is attended."""
    operator = "flash_attn_varlen_fp8_pertensor_func"
    return varlen_attention(
        *(typed(q), typed(k), typed(v), cu_seqlens_q, cu_seqlens_k),
        max_query_len=max_seqlen_q,
        scale=softmax_scale,
        causal=causal,
        window=_window(operator, window_size),
        soft_cap=logits_soft_cap,
        q_scale=one_scale(operator, "q_descale", q, q_descale),
        k_scale=one_scale(operator, "k_descale", k, k_descale),
        v_scale=one_scale(operator, "v_descale", v, v_descale),
    )


def mha_batch_prefill_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
    kv_last_page_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    seqlen_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    kv_block_descale: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    sink_size: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend to a cache that is [slots, heads, D], [blocks, page, heads, D] or, with 5 dimensions, shuffled.

    `block_table` and `seqlen_k` together take the place of the list of pages.
    """
    operator = "mha_batch_prefill_func"
    only(operator, "dropout_p", dropout_p, 0.0)
    only(operator, "return_attn_probs", return_attn_probs, False)
    only(operator, "kv_block_descale", kv_block_descale, None)
    only(operator, "sink_size", sink_size, 0)
    if k.dim() == v.dim() == 3:
        k, v = k[:, None], v[:, None]
    shuffled = k.dim() == 5
    if block_table is None:
        page = size(k, 3 if shuffled else 1)
        block_table, seqlen_k = page_table(
            operator, kv_indptr, kv_page_indices, kv_last_page_lens, page, max_seqlen_k
        )
    elif seqlen_k is None:
        raise ValueError(f"{operator}: seqlen_k is None, expected it with block_table")
    scales = one_scale(operator, "k_descale", k, k_descale), one_scale(operator, "v_descale", v, v_descale)
    lse = _empty_lse(q) if return_lse else None
    out = paged_attention(
        typed(q),
        kv_cache(k, v, "shuffled" if shuffled else "nhd", *scales),
        leading(block_table, size(cu_seqlens_q, 0) - 1),
        leading(seqlen_k, size(cu_seqlens_q, 0) - 1),
        cu_seqlens_q=cu_seqlens_q,
        max_query_len=max_seqlen_q,
        scale=softmax_scale,
        causal=causal,
        window=_window(operator, window_size),
        soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        sinks=as_type(sink_ptr, torch.float32),
        q_scale=one_scale(operator, "q_descale", q, q_descale),
        out=out,
        lse=lse,
    )
    return out if lse is None else (out, lse)


def _empty_lse(q: Tensor) -> Tensor:
    return q.new_full((size(q, 1), size(q, 0)), -math.inf, dtype=torch.float32)


def _window(operator: str, window_size: Sequence[int] | None) -> tuple[int, int]:
    window = (-1, -1) if window_size is None else tuple(window_size)
    if len(window) not in (2, 3):
        raise ValueError(f"{operator}: window_size is {window}, expected (left, right[, sink keys])")
    if len(window) == 3:
        only(operator, "window_size[2]", window[2], 0)
    return window[0], window[1]
