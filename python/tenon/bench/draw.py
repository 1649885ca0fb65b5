"""What the families need to turn a builder's call into one that is timed."""

import functools
from random import Random

import torch
from torch import Tensor

import tenon
from tenon._testing.call import Call
from tenon._testing.memory import Mirror


def log_uniform(random: Random, low: int, high: int) -> int:
    """Draw a whole number from low to high, with each octave as likely as the next."""
    return min(max(int(low * ((high + 1) / low) ** random.random()), low), high)


@functools.cache
def fp8_type(device: torch.device) -> torch.dtype:
    """Return the flavour of fp8 that the device's default back end takes."""
    return next(b.fp8 for b in tenon.backends() if b.device_type == device.type and b.devices)


def own_fp8(other: bool = False) -> torch.dtype:
    """The builders' `Fp8Type`, for the device that they are building on."""
    return fp8_type(torch.get_default_device())


def allocating(call: Call, *outputs: str) -> Call:
    """Return the call without its outputs, the usual ones and these, so that it allocates as peers do."""
    usual = "out", "lse", "residual_out", "q_out", "k_out", "zeros"
    return Call(call.operator, **call.without(*usual, *outputs))


def into_out(call: Call) -> Call:
    """`allocating`, but attention keeps its `out`, as in an engine. Without one it would first fill it."""
    return allocating(call).but(out=call["out"])


def twin(call: Call) -> Call:
    """Return the call on a copy of its operands. Lengths, tables and single scales are shared."""
    tensors = call.tensors()
    mirror = Mirror(next(iter(tensors.values())).device)
    for name, tensor in tensors.items():
        if tensor.dtype != torch.int32 and tensor.shape != (1,):
            call = call.with_field(name, mirror(tensor))
    return call


def joined(first: Tensor, second: Tensor) -> Tensor:
    """View the tensor whose last axis was split into these two."""
    return first.as_strided((*first.shape[:-1], first.shape[-1] + second.shape[-1]), first.stride())
