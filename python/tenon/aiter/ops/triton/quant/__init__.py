"""AITER's Triton quantisers."""

from tenon.aiter.ops.triton.quant.fused_fp8_quant import (
    fused_rms_fp8_group_quant,
    fused_rms_gated_fp8_group_quant,
)
from tenon.aiter.ops.triton.quant.quant import dynamic_mxfp4_quant

__all__ = ["dynamic_mxfp4_quant", "fused_rms_fp8_group_quant", "fused_rms_gated_fp8_group_quant"]
