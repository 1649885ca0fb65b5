"""The router of AITER's Triton expert layer."""
