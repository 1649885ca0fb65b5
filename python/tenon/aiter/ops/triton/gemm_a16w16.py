"""The older path of `gemm.basic.gemm_a16w16`."""

from tenon.aiter.ops.triton.gemm.basic.gemm_a16w16 import gemm_a16w16

__all__ = ["gemm_a16w16"]
