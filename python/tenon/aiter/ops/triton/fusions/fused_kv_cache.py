"""Rotary embedding and the cache write in one launch."""

from torch import Tensor

from tenon import rope_and_cache
from tenon.aiter._kv_cache import expect_scales, kv_cache, split_layout
from tenon.aiter._rotation import rotation
from tenon.ops._outputs import like, new_result, size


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
        slot_mapping,
        q_norm_weight=q_norm_weight,
        k_norm_weight=k_norm_weight,
        norm_eps=norm_eps,
        q_out=q_out,
        k_out=k_out,
        zeros=zeros_out,
    )
    results = (q_out, k_out, key_cache, value_cache)
    return results if zeros_out is None else (*results, zeros_out)
