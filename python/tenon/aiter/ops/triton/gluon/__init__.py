"""AITER's Gluon kernels."""
