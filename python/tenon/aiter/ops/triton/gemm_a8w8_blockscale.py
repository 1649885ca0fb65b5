"""The older path of `gemm.basic.gemm_a8w8_blockscale`, which vLLM uses."""

from tenon.aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale import gemm_a8w8_blockscale

__all__ = ["gemm_a8w8_blockscale"]
