"""AITER's Triton norms."""
