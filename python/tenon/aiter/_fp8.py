"""AITER has one fp8 format for each device, and often holds it in tensors of plain bytes."""

import functools

import torch
from torch import Tensor

from tenon import backends


@functools.cache
def _probe() -> torch.dtype:
    gpus = (backend for backend in backends() if backend.device_type != "cpu" and backend.devices)
    return next((backend.fp8 for backend in gpus), torch.float8_e4m3fn)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def device_fp8() -> torch.dtype:
    """Return the GPU's fp8 format, or e4m3fn if there is no GPU. The first call asks the driver."""
    return _probe()


def typed(x: Tensor) -> Tensor:
    """View uint8 as the device's fp8, and return any other tensor as it is."""
    return x.view(device_fp8()) if x.dtype == torch.uint8 else x


def scale_if_fp8(x: Tensor, scale: Tensor | None) -> Tensor | None:
    """AITER takes a scale for a 16-bit tensor too, and does not use it."""
    return scale if x.element_size() == 1 else None


def one_scale(operator: str, name: str, x: Tensor, descale: Tensor | None) -> Tensor | None:
    """Return the scale of an fp8 x as one element. vLLM expands it to [sequences, heads]."""
    descale = scale_if_fp8(x, descale)
    if descale is None or descale.numel() == 0:
        return None
    if any(length > 1 and stride for length, stride in zip(descale.shape, descale.stride(), strict=True)):
        raise NotImplementedError(
            f"{operator}: {name} has shape {list(descale.shape)}, expected one value, perhaps expanded"
        )
    return descale[(0,) * descale.dim()].view(1)
