"""Writes of key and value [T, heads, D] to a paged cache. A negative slot writes nothing."""

from torch import Tensor

from tenon import write_cache
from tenon.aiter._kv_cache import expect_scales, kv_cache, named_kv_cache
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
    write_cache(key, value, cache, slot_mapping)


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
    write_cache(key, value, cache, slot_mapping)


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
    write_cache(key, value, cache, slot_mapping)


def _layout(asm_layout: bool) -> CacheLayout:
    return "shuffled" if asm_layout else "classic"
