"""Conversions between float64 and the stored types."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def wide(x: Tensor | None, absent: float) -> Tensor | float:
    """Return an optional tensor in float64, or the number that stands for it."""
    return absent if x is None else x.double()


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to nearest even. The fp8 types saturate."""
    if dtype.itemsize == 1:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round an intermediate to the type's precision, and keep it in float64. fp16 does not overflow."""
    x = x.double()
    if dtype != torch.float16:
        return narrow(x, dtype).double()
    power = torch.ldexp(torch.ones_like(x), (x.frexp().exponent - 15).clamp(min=0))
    return (x / power).to(dtype).double() * power


def bits(x: Tensor) -> Tensor:
    """View as integers of the same size, which every device can index and compare."""
    return x.view(_INTEGERS[x.itemsize])
