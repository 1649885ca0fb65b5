"""The memory of the process."""

import collections
import math
import mmap
from pathlib import Path

import torch

ProcessBytes = collections.namedtuple("ProcessBytes", ["mapped", "resident"])


def process_bytes():
    pages = Path("/proc/self/statm").read_text().split()[:2]
    return ProcessBytes(*(int(count) * mmap.PAGESIZE for count in pages))


def vast(shape, dtype):
    """Return many gigabytes on the default device. On the CPU, only the pages that are touched exist."""
    if torch.get_default_device().type != "cpu":
        return torch.empty(shape, dtype=dtype)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python has the name from 3.13.
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | no_reserve)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
