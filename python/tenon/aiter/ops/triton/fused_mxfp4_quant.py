"""The older path of `quant.fused_mxfp4_quant`."""

from tenon.aiter.ops.triton.quant.fused_mxfp4_quant import fused_flatten_mxfp4_quant, fused_rms_mxfp4_quant

__all__ = ["fused_flatten_mxfp4_quant", "fused_rms_mxfp4_quant"]
