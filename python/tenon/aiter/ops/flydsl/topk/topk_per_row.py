"""The name under which vLLM asks for a decode's top k on gfx942."""

from tenon.aiter.ops.topk import top_k_per_row_decode as flydsl_top_k_per_row_decode

__all__ = ["flydsl_top_k_per_row_decode"]
