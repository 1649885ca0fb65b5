"""The older name of `batched_gemm_a16wfp4`."""

from tenon.aiter.ops.triton.gemm.batched.batched_gemm_a16wfp4 import batched_gemm_a16wfp4

__all__ = ["batched_gemm_afp4wfp4_pre_quant"]

batched_gemm_afp4wfp4_pre_quant = batched_gemm_a16wfp4
