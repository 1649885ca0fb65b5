"""Tensors inside poisoned memory, and copies of whole calls that keep every stride, offset and alias."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tenon.reference._numbers import bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# tools/sanitize asks for none, so that ASan's own guards, which also catch reads, touch each tensor.
GUARD_BYTES = int(os.environ.get("TENON_GUARD_BYTES", "256"))

_POOL = 1_048_573  # It is prime, so no two rows of a tensor that repeats so many values are alike.

Draw = Callable[[Sequence[int]], Tensor]
"""Returns random values of a shape."""

Fp8Type = Callable[[bool], torch.dtype]
"""Gives the back end's own flavour of fp8 for False. For True it may give the other, if it takes both."""


TIMING = ContextVar("timing", default=False)


@contextlib.contextmanager
def for_timing(device: torch.device) -> Iterator[None]:
    """Build calls on the device as an engine holds them: with no guards, poison, padding or unused pages."""
    token = TIMING.set(True)
    try:
        with device:
            yield
    finally:
        TIMING.reset(token)


def stored_type(fp8_type: Fp8Type, fp8: bool | str, dtype: torch.dtype) -> torch.dtype:
    """Read a builder's fp8 setting: False for `dtype`, True for fp8, or "other" for its other flavour."""
    return fp8_type(fp8 == "other") if fp8 else dtype


def poisoned(shape: Sequence[int], dtype: torch.dtype, *, pad: int = 0, offset: int = 0) -> Tensor:
    """Return a tensor of NaN (-1 for integers) with guard bytes of the same on both sides.

    Each row is followed by `pad` unused elements, and the first is `offset` elements past an aligned address.
    """
    if TIMING.get():
        return torch.zeros((*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)
    padded = (*shape[:-1], shape[-1] + pad)
    start, count = GUARD_BYTES // dtype.itemsize + offset, math.prod(padded)
    nan_byte = 0x80 if dtype == torch.float8_e4m3fnuz else 0xFF
    memory = torch.full(((start + count) * dtype.itemsize + GUARD_BYTES,), nan_byte, dtype=torch.uint8)
    return memory.view(dtype)[start : start + count].view(padded)[..., : shape[-1]]


def placed(values: Tensor, dtype: torch.dtype | None = None, **placement: int) -> Tensor:
    """Return the values, rounded to `dtype`, inside poisoned memory."""
    values = values.to(dtype or values.dtype)
    result = poisoned(values.shape, values.dtype, **placement)
    bits(result).copy_(bits(values))
    return result


def fill(tensor: Tensor, draw: Draw) -> None:
    """Write values of the tensor's type. A large one repeats them, to save time and memory."""
    if tensor.numel() <= _POOL or not tensor.is_contiguous():
        bits(tensor).copy_(bits(draw(tensor.shape)))
        return
    pool, flat = bits(draw((_POOL,))), bits(tensor).view(-1)
    whole, rest = flat.tensor_split([len(flat) // _POOL * _POOL])
    whole.view(-1, _POOL).copy_(pool)
    rest.copy_(pool[: len(rest)])


def drawn(shape: Sequence[int], dtype: torch.dtype, draw: Draw, **placement: int) -> Tensor:
    result = poisoned(shape, dtype, **placement)
    fill(result, draw)
    return result


def normal(
    shape: Sequence[int], dtype: torch.dtype = BF16, *, mean: float = 0.0, std: float = 1.0, **placement: int
) -> Tensor:
    return drawn(shape, dtype, lambda part: torch.randn(part).mul_(std).add_(mean).to(dtype), **placement)


def amplify(tensor: Tensor, gain: float) -> None:
    """Multiply in place, up to the type's largest number."""
    largest = torch.finfo(tensor.dtype).max
    tensor.copy_((tensor.double() * gain).clamp(-largest, largest))


def filled(shape: Sequence[int], value: float, dtype: torch.dtype = BF16, **placement: int) -> Tensor:
    return placed(torch.full(shape, float(value)), dtype, **placement)


def scalar(value: float) -> Tensor:
    return filled((1,), value, FP32)


def int32(values: Sequence[Any]) -> Tensor:
    return placed(torch.tensor(values, dtype=torch.int32))


def int64(values: Sequence[Any]) -> Tensor:
    return placed(torch.tensor(values, dtype=torch.int64))


def tensors_in(*nests: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nests) if isinstance(leaf, Tensor)]


def address(tensor: Tensor) -> int:
    """Return where the tensor's allocation starts."""
    return tensor.untyped_storage().data_ptr()


def storage_bytes(tensor: Tensor) -> Tensor:
    """View the whole allocation that the tensor is part of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def same_view(tensor: Tensor, memory: Tensor) -> Tensor:
    """View `memory`, a copy of the tensor's allocation, as the tensor views its own."""
    empty = torch.empty(0, dtype=tensor.dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


class Mirror:
    """Copies of allocations on one device. Calling it on a tensor, or a nest of them, gives the twins."""

    def __init__(self, device: torch.device | str) -> None:
        self._device = device
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, value: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: same_view(tensor, self.memory(tensor)), value)

    def memory(self, tensor: Tensor) -> Tensor:
        key = address(tensor)
        if key not in self._copies:
            original = storage_bytes(tensor)  # Kept, so that its address is not used again.
            self._copies[key] = original, original.to(self._device, copy=True)
        return self._copies[key][1]

    def fetch(self, tensor: Tensor) -> Tensor:
        """Return what the tensor's twin holds now, on the tensor's device."""
        return same_view(tensor, self.memory(tensor).to(tensor.device))
