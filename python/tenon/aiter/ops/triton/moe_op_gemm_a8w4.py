"""The older path of `moe.moe_op_gemm_a8w4`."""

from tenon.aiter.ops.triton.moe.moe_op_gemm_a8w4 import moe_gemm_a8w4

__all__ = ["moe_gemm_a8w4"]
