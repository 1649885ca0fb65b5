"""Draws the values that the families' inputs are made of.

The tests' builders guard each tensor with poison and vary its magnitudes, which would change what is timed.
"""

import functools
import math
from collections.abc import Callable
from random import Random

import torch
from torch import Tensor

import tenon
from tenon._testing.rope import make_rotation

FP8_SCALE = 1 / 16
_ALIGNMENT = 256  # Elements. Every set starts as aligned as a tensor of its own would.


def log_uniform(random: Random, low: int, high: int) -> int:
    """Draw a whole number from low to high, with each octave as likely as the next."""
    return min(max(int(low * ((high + 1) / low) ** random.random()), low), high)


def sliced(fill: Callable[[int, int], Tensor], count: int, *sizes: int) -> tuple[Tensor, ...]:
    """Return `count` tensors of these sizes, cut from the one matrix that `fill(rows, columns)` draws."""
    length = math.prod(sizes)
    return fill(count, length + -length % _ALIGNMENT)[:, :length].view(count, *sizes).unbind()


def randn(device: torch.device, *sizes: int) -> torch.Tensor:
    """Return standard normal bf16 values."""
    return torch.randn(sizes, dtype=torch.bfloat16, device=device)


@functools.cache
def fp8_type(device: torch.device) -> torch.dtype:
    """Return the flavour of fp8 that the device's default back end takes."""
    return next(b.fp8 for b in tenon.backends() if b.device_type == device.type and b.devices)


def draw_entries(fp8: bool, device: torch.device, *sizes: int) -> Tensor:
    """Draw a cache of standard normal values: in bf16, or in fp8 with a scale of `FP8_SCALE`."""
    values = randn(device, *sizes)
    return values.div_(FP8_SCALE).to(fp8_type(device)) if fp8 else values


def draw_rotation(tokens: int, width: int, device: torch.device, rows: int = 4096) -> tenon.Rotation:
    """Draw positions in bf16 tables of so many rows. Each tensor has its own memory."""
    with device:
        drawn = make_rotation(tokens, width, torch.bfloat16, rows=rows)
    return tenon.Rotation(drawn.positions.clone(), drawn.cos.contiguous(), drawn.sin.contiguous())
