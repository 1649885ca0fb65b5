"""The older path of `gemm.basic.gemm_afp4wfp4`."""

from tenon.aiter.ops.triton.gemm.basic.gemm_afp4wfp4 import gemm_afp4wfp4, gemm_afp4wfp4_preshuffle

__all__ = ["gemm_afp4wfp4", "gemm_afp4wfp4_preshuffle"]
