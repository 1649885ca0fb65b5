"""The older path of `normalization.fused_add_rmsnorm_pad`."""

from tenon.aiter.ops.triton.normalization.fused_add_rmsnorm_pad import fused_add_rmsnorm_pad

__all__ = ["fused_add_rmsnorm_pad"]
