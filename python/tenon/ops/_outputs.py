"""Allocation of the outputs that a caller leaves out."""

import torch
from torch import Tensor


def like(x: Tensor, given: Tensor | None) -> Tensor:
    """Return `given`, or a new contiguous tensor of x's shape and type."""
    return torch.empty_like(x, memory_format=torch.contiguous_format) if given is None else given


def size(x: Tensor, dim: int) -> int:
    """Return a size of x, or 0 if its rank is too low: the core then reports the rank."""
    return x.shape[dim] if -x.dim() <= dim < x.dim() else 0


def e8m0_as_bytes(x: Tensor) -> Tensor:
    """Inductor in PyTorch 2.11 cannot pass an e8m0 tensor to an operator, so the core takes its bytes."""
    return x.view(torch.uint8) if x.dtype == torch.float8_e8m0fnu else x
