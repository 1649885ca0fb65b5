"""The device that the engine runs on, and which of Tenon's kernels it has."""

import functools
from typing import NamedTuple

import torch
from vllm.platforms import current_platform

import tenon
from tenon.vllm._switches import USE

_MEASURED = ("H100", "H200")


class Card(NamedTuple):
    """`is_portable` says that it is a GPU with only the kernels of src/gpu/."""

    name: str
    backend: str
    is_portable: bool

    def is_measured(self) -> bool:
        is_cpu = self.backend.startswith("cpu")
        return is_cpu or (not self.is_portable and any(name in self.name for name in _MEASURED))


@functools.cache
def card() -> Card:
    """Describe this worker's device, or fail with the reason why Tenon cannot run on it."""
    x = torch.ones((1, 8), dtype=torch.bfloat16, device=current_platform.device_type)
    try:
        tenon.linear(x, x)
    except RuntimeError as error:
        reason = str(error).removeprefix("linear: ")
        raise RuntimeError(
            f"{USE} is set, but Tenon cannot run on this {x.device.type} device: {reason}"
        ) from None
    plan = tenon.plan(tenon.linear, x, x)
    backend = next(backend for backend in tenon.backends() if backend.name == plan.backend)
    is_portable = all(kernel.startswith("gpu.") for kernel in plan.candidates)
    return Card(backend.devices[x.device.index or 0], backend.name, is_portable)
