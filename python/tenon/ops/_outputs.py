"""Allocation of the outputs that a caller leaves out. No element of one is ever returned unwritten.

Give a shape as `size=`: PyTorch first tries a positional one as an integer, which takes a microsecond.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_E8M0_ONE = 127


def like(x: Tensor, given: Tensor | None) -> Tensor:
    """Return `given`, or a new contiguous tensor of x's shape and type."""
    return torch.empty_like(x, memory_format=torch.contiguous_format) if given is None else given


def new_result(x: Tensor, shape: Sequence[int], dtype: torch.dtype, *, gaps: bool) -> Tensor:
    """Return a new tensor on x's device. If the operator may leave `gaps` in it, it starts as zeros."""
    if gaps and dtype == torch.float4_e2m1fn_x2:  # PyTorch cannot fill this type.
        return x.new_zeros(size=shape, dtype=torch.uint8).view(dtype)
    return x.new_zeros(size=shape, dtype=dtype) if gaps else x.new_empty(size=shape, dtype=dtype)


def new_scales(x: Tensor, shape: Sequence[int], dtype: torch.dtype, *, gaps: bool) -> Tensor:
    """`new_result` for the scales of x, whose gaps hold ones. An empty x leaves them all unwritten."""
    if not gaps and x.numel() > 0:
        return x.new_empty(size=shape, dtype=dtype)
    if dtype.itemsize == 1:
        return x.new_full(shape, _E8M0_ONE, dtype=torch.uint8).view(dtype)
    return x.new_ones(size=shape, dtype=dtype)


def require_between(operator: str, name: str, value: int, low: int, high: int) -> None:
    """For an option that sizes an output, which is allocated before the core can check the option."""
    if not low <= value <= high:
        raise ValueError(f"{operator}: {name} is {value}, expected {low} to {high}")


def first_16_bit_type(q: Tensor, keys: Tensor) -> torch.dtype:
    """Return the type of attention's result: q's, or else that of the keys, or bf16 if both are fp8."""
    return q.dtype if q.itemsize > 1 else keys.dtype if keys.itemsize == 2 else torch.bfloat16


def size(x: Tensor, dim: int) -> int:
    """Return a size of x, or 0 if its rank is too low: the core then reports the rank."""
    shape = x.shape
    return shape[dim] if -len(shape) <= dim < len(shape) else 0


def with_width(x: Tensor, width: int) -> list[int]:
    """Return x's shape with another last size."""
    shape = list(x.shape)
    shape[-1:] = [width]
    return shape


def e8m0_as_bytes(x: Tensor) -> Tensor:
    """Inductor in PyTorch 2.11 cannot pass an e8m0 tensor to an operator, so the core takes its bytes."""
    return x.view(torch.uint8) if x.dtype == torch.float8_e8m0fnu else x
