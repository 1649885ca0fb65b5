"""The device's fp8 format under its Triton name."""

import torch

from tenon.aiter._fp8 import device_fp8

e4m3_dtype: torch.dtype  # Asked of the driver on first use, not at import


def __getattr__(name: str) -> object:
    if name != "e4m3_dtype":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return device_fp8()
