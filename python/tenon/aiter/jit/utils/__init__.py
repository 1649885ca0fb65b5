"""AITER's `jit.utils` package."""
