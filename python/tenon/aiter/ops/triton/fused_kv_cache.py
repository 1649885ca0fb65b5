"""The older path of `fusions.fused_kv_cache`."""

from tenon.aiter.ops.triton.fusions.fused_kv_cache import (
    fused_qk_rope_cat_and_cache_mla,
    fused_qk_rope_reshape_and_cache,
)

__all__ = ["fused_qk_rope_cat_and_cache_mla", "fused_qk_rope_reshape_and_cache"]
