"""Paged attention for any mix of prefills and decodes, which vLLM uses for windows, sinks and drafts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tenon import paged_attention
from tenon.aiter._arguments import as_type, only
from tenon.aiter._fp8 import one_scale, typed
from tenon.aiter._kv_cache import kv_cache


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Sequence[int],
    block_table: Tensor,
    softcap: float,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    q_scales: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> Tensor:
    """Attend q [T, H, D] to the caches k and v [blocks, page, heads, D] or shuffled ones, and write `out`."""
    operator = "unified_attention"
    only(operator, "qq_bias", qq_bias, None)
    only(operator, "q_scales", q_scales, None)
    only(operator, "skip_reduce", bool(skip_reduce), False)
    scales = one_scale(operator, "k_descale", k, k_descale), one_scale(operator, "v_descale", v, v_descale)
    paged_attention(
        typed(q),
        kv_cache(k, v, "shuffled" if shuffled_kv_cache else "nhd", *scales),
        block_table,
        seqused_k,
        cu_seqlens_q=cu_seqlens_q,
        max_query_len=max_seqlen_q,
        scale=softmax_scale,
        causal=causal,
        window=(window_size[0], window_size[1]),
        soft_cap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=as_type(sinks, torch.float32),
        q_scale=one_scale(operator, "q_descale", q, q_descale),
        out_scale=output_scale,
        out=typed(out),
    )
    return out
