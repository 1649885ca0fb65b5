"""The indexer's logits over its paged cache, where AITER picks a kernel."""

from tenon.aiter.ops.triton.attention.pa_mqa_logits import deepgemm_fp8_paged_mqa_logits as paged_mqa_logits

__all__ = ["paged_mqa_logits"]
