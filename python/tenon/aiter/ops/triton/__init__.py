"""Operators that AITER writes in Triton. Here they run on the same kernels as the rest."""
