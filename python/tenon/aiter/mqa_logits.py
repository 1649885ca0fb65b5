"""The indexer's logits over packed keys, where AITER picks a kernel."""

from tenon.aiter.ops.triton.attention.fp8_mqa_logits import fp8_mqa_logits as mqa_logits

__all__ = ["mqa_logits"]
