"""AITER's Triton attention."""
