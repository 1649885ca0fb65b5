"""The older path of `quant.fused_fp8_quant`."""

from tenon.aiter.ops.triton.quant.fused_fp8_quant import (
    fused_flatten_fp8_group_quant,
    fused_rms_fp8_group_quant,
    fused_rms_fp8_per_tensor_static_quant,
)

__all__ = [
    "fused_flatten_fp8_group_quant",
    "fused_rms_fp8_group_quant",
    "fused_rms_fp8_per_tensor_static_quant",
]
