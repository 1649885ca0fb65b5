"""Tensors inside poisoned memory, and copies of whole calls that keep every stride, offset and alias."""

import collections
import math
import mmap
import os
from pathlib import Path

import torch

from tenon.reference._numbers import bits

# tools/sanitize asks for none, so that ASan's own guards, which also catch reads, touch each tensor.
GUARD_BYTES = int(os.environ.get("TENON_GUARD_BYTES", "256"))

ProcessBytes = collections.namedtuple("ProcessBytes", ["mapped", "resident"])


def process_bytes():
    pages = Path("/proc/self/statm").read_text().split()[:2]
    return ProcessBytes(*(int(count) * mmap.PAGESIZE for count in pages))


def poisoned(shape, dtype, *, pad=0, offset=0):
    """Return a tensor of NaN (-1 for integers) with guard bytes of the same on both sides.

    Each row is followed by `pad` unused elements, and the first is `offset` elements past an aligned address.
    """
    padded = (*shape[:-1], shape[-1] + pad)
    start, count = GUARD_BYTES // dtype.itemsize + offset, math.prod(padded)
    nan_byte = 0x80 if dtype == torch.float8_e4m3fnuz else 0xFF
    memory = torch.full(((start + count) * dtype.itemsize + GUARD_BYTES,), nan_byte, dtype=torch.uint8)
    return memory.view(dtype)[start : start + count].view(padded)[..., : shape[-1]]


def placed(values, dtype=None, **placement):
    """Return the values, rounded to `dtype`, inside poisoned memory."""
    values = values.to(dtype or values.dtype)
    result = poisoned(values.shape, values.dtype, **placement)
    bits(result).copy_(bits(values))
    return result


def normal(shape, dtype, *, mean=0.0, std=1.0, **placement):
    return placed(torch.randn(shape) * std + mean, dtype, **placement)


def amplify(tensor, gain):
    """Multiply in place, up to the type's largest number."""
    largest = torch.finfo(tensor.dtype).max
    tensor.copy_((tensor.double() * gain).clamp(-largest, largest))


def filled(shape, value, dtype=torch.bfloat16, **placement):
    return placed(torch.full(shape, float(value)), dtype, **placement)


def scalar(value):
    return filled((1,), value, torch.float32)


def int32(values):
    return placed(torch.tensor(values, dtype=torch.int32))


def int64(values):
    return placed(torch.tensor(values, dtype=torch.int64))


def vast(shape, dtype):
    """Return many gigabytes on the default device. On the CPU, only the pages that are touched exist."""
    if torch.get_default_device().type != "cpu":
        return torch.empty(shape, dtype=dtype)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python has the name from 3.13.
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | no_reserve)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def storage_bytes(tensor):
    """View the whole allocation that the tensor is part of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def same_view(tensor, memory):
    """View `memory`, a copy of the tensor's allocation, as the tensor views its own."""
    empty = torch.empty(0, dtype=tensor.dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


class Mirror:
    """Copies of allocations on one device. Calling it on a tensor, or a nest of them, gives the twins."""

    def __init__(self, device):
        self._device = device
        self._copies = {}

    def __call__(self, value):
        if isinstance(value, torch.Tensor):
            return same_view(value, self.memory(value))
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if hasattr(value, "_make"):
            return value._make(map(self, value))
        if isinstance(value, list | tuple):
            return type(value)(map(self, value))
        return value

    def memory(self, tensor):
        key = tensor.untyped_storage().data_ptr()
        if key not in self._copies:
            original = storage_bytes(tensor)  # Kept, so that its address is not used again.
            self._copies[key] = original, original.to(self._device, copy=True)
        return self._copies[key][1]

    def fetch(self, tensor):
        """Return what the tensor's twin holds now, on the tensor's device."""
        return same_view(tensor, self.memory(tensor).to(tensor.device))
