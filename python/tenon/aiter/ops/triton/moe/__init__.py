"""The pieces of AITER's Triton expert layer."""
