"""Names that AITER keeps with its FlyDSL kernels."""
