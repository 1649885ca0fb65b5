"""The older path of `moe.quant_moe`."""

from tenon.aiter.ops.triton.moe.quant_moe import downcast_to_static_fp8

__all__ = ["downcast_to_static_fp8"]
