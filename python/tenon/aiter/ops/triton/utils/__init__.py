"""What engines ask of AITER's Triton helpers."""
