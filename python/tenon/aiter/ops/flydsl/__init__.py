"""Names that AITER keeps with its FlyDSL kernels."""

from tenon.aiter.ops.triton.attention.fp8_mqa_logits import fp8_mqa_logits as flydsl_fp8_mqa_logits

__all__ = ["flydsl_fp8_mqa_logits"]
