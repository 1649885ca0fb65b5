"""The older path of `gemm.batched.batched_gemm_a16wfp4`, which vLLM uses."""

from tenon.aiter.ops.triton.gemm.batched.batched_gemm_a16wfp4 import batched_gemm_a16wfp4

__all__ = ["batched_gemm_a16wfp4"]
