"""The memory, threads and children of the process."""

import collections
import contextlib
import math
import mmap
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]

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


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()  # A thread's first such call also resets its count.
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_pytest(*arguments, prefix=(), **options):
    """Run pytest in a child, and return its exit status and output. Paths are relative to the tree's root."""
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False, **options)
    return child.returncode, child.stdout + child.stderr
