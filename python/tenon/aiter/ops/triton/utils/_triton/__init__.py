"""What SGLang's own Triton kernels borrow from AITER."""
