"""Rotary embedding and the cache write in one launch."""

import torch
from torch import Tensor

from tenon import mla_prepare, rope, rope_and_cache
from tenon.aiter._arguments import leading, only
from tenon.aiter._fp8 import scale_if_fp8, typed
from tenon.aiter._kv_cache import expect_scales, headless, kv_cache, slots, split_layout
from tenon.aiter._rotation import rotation
from tenon.ops._outputs import like, new_result, size, with_width


def fused_qk_rope_reshape_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    is_neox: bool,
    flash_layout: bool,
    apply_scale: bool = True,
    offs: Tensor | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    output_zeros: bool = True,
    zeros_out: Tensor | None = None,
    upcast_operand: bool = False,
    *,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, ...]:
    """Rotate q and k, and cache k and v. Returns (q_out, k_out, key_cache, value_cache).

    If `output_zeros` is set or `zeros_out` given, a fifth item is a tensor of zeros like q. The keyword-only
    arguments are Tenon's own: they first apply RMSNorm to each q and k head, as Qwen3 does.
    """
    if not apply_scale:
        k_scale = v_scale = None
    expect_scales("fused_qk_rope_reshape_and_cache", False, k_scale=k_scale, v_scale=v_scale)
    layout = "nhd" if flash_layout else split_layout(value_cache)
    if k_out is None:
        k_out = new_result(k, k.shape, k.dtype, gaps=True)
    if output_zeros:
        zeros_out = like(q, zeros_out)
    if size(slot_mapping, 0) > size(q, 0):
        slot_mapping = slot_mapping[: size(q, 0)]
    q_out = rope_and_cache(
        q,
        k,
        v,
        rotation(pos, cos, sin, neox=is_neox, entry_per_pair=size(cos, -1) != size(q, -1), offsets=offs),
        kv_cache(key_cache, value_cache, layout, k_scale, v_scale),
        slots(slot_mapping),
        q_norm_weight=q_norm_weight,
        k_norm_weight=k_norm_weight,
        norm_eps=norm_eps,
        q_out=q_out,
        k_out=k_out,
        zeros=zeros_out,
    )
    results = (q_out, k_out, key_cache, value_cache)
    return results if zeros_out is None else (*results, zeros_out)


def fused_qk_rope_cat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    k_nope: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Tensor | None,
    is_neox: bool,
    num_decode_toks_for_zeros: int = 0,
    apply_scale: bool = True,
    q_out: Tensor | None = None,
    decode_q_pe_out: Tensor | None = None,
    k_pe_out: Tensor | None = None,
    q_out_dtype: torch.dtype | None = None,
    shuffled_kv_cache: bool = False,
    upcast_operand: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Write [k_nope | rope(k_pe)] to a cache [slots, 1, L + R], and return [q_nope | rope(q_pe)].

    Three items follow it: rope(q_pe) of the first `num_decode_toks_for_zeros` tokens, rope(k_pe), and zeros
    like those tokens' q_nope.
    """
    operator = "fused_qk_rope_cat_and_cache_mla"
    only(operator, "shuffled_kv_cache", shuffled_kv_cache, False)
    only(operator, "the number of KV heads", size(k_pe, 1), 1)
    tokens, decodes = size(k_pe, 0), num_decode_toks_for_zeros
    turn = rotation(
        leading(pos, tokens), cos, sin, neox=is_neox, entry_per_pair=size(cos, -1) != size(q_pe, -1)
    )
    if q_out is None:
        shape = with_width(q_nope, size(q_nope, -1) + size(q_pe, -1))
        q_out = q_nope.new_empty(shape, dtype=q_out_dtype)
    mla_prepare(
        *(q_nope, q_pe, headless(k_nope, 2), headless(k_pe, 2), turn, typed(kv_cache)),
        slots(leading(slot_mapping, tokens)),
        kv_scale=scale_if_fp8(kv_cache, k_scale) if apply_scale else None,
        all_queries=True,
        q_out=typed(q_out),
    )
    k_pe_out = rope(k_pe, None, turn, q_out=k_pe_out)[0]
    decode_q_pe_out = like(q_pe[:decodes], decode_q_pe_out)
    if decodes:
        rope(q_pe[:decodes], None, turn._replace(positions=pos[:decodes]), q_out=decode_q_pe_out)
    return q_out, decode_q_pe_out, k_pe_out, torch.zeros_like(q_nope[:decodes])
