"""MLA's absorbed query, its RoPE and the cache write."""

import torch
from torch import Tensor

from tenon import Quantized, batched_linear
from tenon.aiter._arguments import only
from tenon.aiter._fp8 import typed
from tenon.aiter.ops.triton.fusions.fused_kv_cache import fused_qk_rope_cat_and_cache_mla
from tenon.aiter.ops.triton.gemm.batched._output import output


def fused_fp8_bmm_rope_cat_and_cache_mla(
    q_nope: Tensor,
    w_k: Tensor,
    w_k_scale: Tensor,
    q_pe: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    group_size: int = 128,
    transpose_bm: bool = True,
    config: object = None,
    k_scale: Tensor | None = None,
    is_neox: bool = False,
    q_out_dtype: torch.dtype = torch.bfloat16,
    num_decode_toks_for_zeros: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `fused_qk_rope_cat_and_cache_mla` of q_nope [H, T, P] times the fp8 w_k [H, L, P] transposed."""
    only("fused_fp8_bmm_rope_cat_and_cache_mla", "transpose_bm", transpose_bm, True)
    absorbed, by_head = output(q_nope, w_k, q_nope.dtype, None, True)
    batched_linear(q_nope, Quantized(typed(w_k), w_k_scale), group=group_size, out=by_head)
    return fused_qk_rope_cat_and_cache_mla(
        *(absorbed, q_pe, k_nope, k_rope, kv_cache, slot_mapping, positions, cos, sin, k_scale, is_neox),
        num_decode_toks_for_zeros,
        q_out_dtype=q_out_dtype,
    )
