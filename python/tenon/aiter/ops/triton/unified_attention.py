"""The older path of `attention.unified_attention`."""

from tenon.aiter.ops.triton.attention.unified_attention import unified_attention

__all__ = ["unified_attention"]
