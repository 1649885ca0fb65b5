"""The older path of `gemm.basic.gemm_a16wfp4`."""

from tenon.aiter.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4

__all__ = ["gemm_a16wfp4"]
