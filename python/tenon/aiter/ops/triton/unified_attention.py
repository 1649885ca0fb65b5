"""Paged attention for any mix of prefills and decodes, which vLLM uses for windows, sinks and drafts."""

from collections.abc import Sequence

from torch import Tensor

from tenon import paged_attention
from tenon.aiter._arguments import only
from tenon.aiter._fp8 import scale_if_fp8, typed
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
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend q [T, H, D] to the caches k and v [blocks, page, heads, D], and write `out`."""
    only("unified_attention", "q_descale", scale_if_fp8(q, q_descale), None)
    only("unified_attention", "qq_bias", qq_bias, None)
    paged_attention(
        q,
        kv_cache(k, v, "nhd", _one_scale("k_descale", k, k_descale), _one_scale("v_descale", v, v_descale)),
        block_table,
        seqused_k,
        cu_seqlens_q=cu_seqlens_q,
        max_query_len=max_seqlen_q,
        scale=softmax_scale,
        causal=causal,
        window=(window_size[0], window_size[1]),
        soft_cap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        out_scale=output_scale,
        out=typed(out),
    )
    return out


def _one_scale(name: str, cache: Tensor, descale: Tensor | None) -> Tensor | None:
    """vLLM expands a cache's one scale to [sequences, heads]."""
    descale = scale_if_fp8(cache, descale)
    if descale is None or descale.numel() == 0:
        return None
    if any(length > 1 and stride for length, stride in zip(descale.shape, descale.stride(), strict=True)):
        raise NotImplementedError(
            f"unified_attention: {name} has shape {list(descale.shape)}, expected one value, perhaps expanded"
        )
    return descale[(0,) * descale.dim()].view(1)
