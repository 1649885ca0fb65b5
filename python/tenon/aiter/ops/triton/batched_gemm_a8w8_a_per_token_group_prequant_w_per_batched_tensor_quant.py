"""The older path of the module of this name in `gemm.batched`, which vLLM uses."""

from tenon.aiter.ops.triton.gemm.batched.batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant import (  # noqa: E501
    batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant,
)

__all__ = ["batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"]
