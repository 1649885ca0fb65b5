"""Allocation of the outputs that a caller leaves out."""

import torch
from torch import Tensor


def like(x: Tensor, given: Tensor | None) -> Tensor:
    """Return `given`, or a new contiguous tensor of x's shape and type."""
    return torch.empty_like(x, memory_format=torch.contiguous_format) if given is None else given


def size(x: Tensor, dim: int) -> int:
    """Return a size of x, or 0 if its rank is too low: the core then reports the rank."""
    return x.shape[dim] if -x.dim() <= dim < x.dim() else 0
