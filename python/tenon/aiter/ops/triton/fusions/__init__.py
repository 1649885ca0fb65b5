"""AITER's fused Triton operators."""
