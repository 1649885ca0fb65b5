"""AITER's `utility` package."""
