"""The older path of `quant.fused_fp8_quant`, which vLLM uses."""

from tenon.aiter.ops.triton.quant.fused_fp8_quant import fused_rms_fp8_group_quant

__all__ = ["fused_rms_fp8_group_quant"]
