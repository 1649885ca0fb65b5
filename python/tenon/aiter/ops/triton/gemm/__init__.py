"""AITER's Triton matrix products."""
