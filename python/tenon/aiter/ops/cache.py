"""Writes of key and value [T, heads, D], or of MLA rows, to a paged cache. A negative slot writes nothing."""

from torch import Tensor

from tenon import mla_prepare, write_cache, write_index_cache, write_mla_cache
from tenon.aiter._arguments import leading, only
from tenon.aiter._fp8 import scale_if_fp8, typed
from tenon.aiter._indexer import cp_gather_indexer_k_quant_cache as cp_gather_indexer_k_quant_cache
from tenon.aiter._kv_cache import expect_scales, expect_type, headless, kv_cache, named_kv_cache, slots
from tenon.aiter._rotation import rotation
from tenon.ops._outputs import size
from tenon.ops.cache import CacheLayout


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    asm_layout: bool = False,
) -> None:
    """Write to the classic layout, or the shuffled one if `asm_layout`."""
    operator, layout = "reshape_and_cache", _layout(asm_layout)
    cache = named_kv_cache(operator, kv_cache_dtype, key_cache, value_cache, layout, k_scale, v_scale)
    expect_scales(operator, False, k_scale=cache.k_scale, v_scale=cache.v_scale)
    write_cache(key, value, cache, slots(slot_mapping))


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    """Write to caches of shape [blocks, page, heads, D]."""
    operator = "reshape_and_cache_flash"
    cache = named_kv_cache(operator, kv_cache_dtype, key_cache, value_cache, "nhd", k_scale, v_scale)
    expect_scales(operator, False, k_scale=cache.k_scale, v_scale=cache.v_scale)
    write_cache(key, value, cache, slots(slot_mapping))


def reshape_and_cache_with_pertoken_quant(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_dequant_scales: Tensor,
    v_dequant_scales: Tensor,
    slot_mapping: Tensor,
    asm_layout: bool,
) -> None:
    """Write fp8 as `reshape_and_cache` does, and a scale for each token and head.

    The scales are [blocks, heads, page] with `asm_layout`, and otherwise [heads, slots].
    """
    operator = "reshape_and_cache_with_pertoken_quant"
    expect_scales(operator, True, k_dequant_scales=k_dequant_scales, v_dequant_scales=v_dequant_scales)
    cache = kv_cache(key_cache, value_cache, _layout(asm_layout), k_dequant_scales, v_dequant_scales)
    write_cache(key, value, cache, slots(slot_mapping))


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor | None,
) -> None:
    """Write [kv_c | k_pe] to a cache of shape [blocks, page, L + R]."""
    expect_type("concat_and_cache_mla", kv_cache_dtype, kv_cache)
    write_mla_cache(
        headless(kv_c, 2),
        headless(k_pe, 2),
        typed(headless(kv_cache, 3)),
        slots(slot_mapping),
        kv_scale=scale_if_fp8(kv_cache, scale),
    )


def fused_qk_rope_concat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    q_out: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None,
    q_scale: Tensor | None,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    is_neox: bool,
    is_nope_first: bool,
    compute_all_q_rope: bool = False,
) -> None:
    """Cache [kv_c | rope(k_pe)] and write [q_nope | rope(q_pe)], for as many tokens as there are slots.

    Positions are clamped to the tables. A negative slot also skips the query, unless `compute_all_q_rope`.
    """
    tokens = size(slot_mapping, 0)
    mla_prepare(
        leading(q_nope, tokens),
        leading(q_pe, tokens),
        leading(headless(kv_c, 2), tokens),
        leading(headless(k_pe, 2), tokens),
        rotation(leading(positions, tokens), cos_cache, sin_cache, neox=is_neox),
        typed(headless(kv_cache, 3)),
        slots(slot_mapping),
        q_scale=scale_if_fp8(q_out, q_scale),
        kv_scale=scale_if_fp8(kv_cache, k_scale),
        rope_first=not is_nope_first,
        all_queries=compute_all_q_rope,
        q_out=typed(leading(q_out, tokens)),
    )


def _layout(asm_layout: bool) -> CacheLayout:
    return "shuffled" if asm_layout else "classic"


def indexer_k_quant_and_cache(
    k: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    quant_block_size: int,
    scale_fmt: str,
    preshuffle: bool = False,
) -> None:
    """Quantise the indexer's keys [T, 128] into its cache [blocks, page, 132]."""
    only("indexer_k_quant_and_cache", "quant_block_size", quant_block_size, 128)
    only("indexer_k_quant_and_cache", "scale_fmt", scale_fmt, "ue8m0")
    write_index_cache(k, typed(kv_cache), slot_mapping, shuffled=preshuffle)
