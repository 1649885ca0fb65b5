"""The older path of `fusions.fused_kv_cache`, which vLLM uses."""

from tenon.aiter.ops.triton.fusions.fused_kv_cache import fused_qk_rope_reshape_and_cache

__all__ = ["fused_qk_rope_reshape_and_cache"]
