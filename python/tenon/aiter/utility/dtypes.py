"""AITER's names for element types, also known as `aiter.dtypes`."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import TypeVar

import torch

from tenon.aiter._fp8 import device_fp8
from tenon.aiter.ops.enum import QuantType

_T = TypeVar("_T")

fp8_e8m0 = torch.float8_e8m0fnu
fp4x2 = torch.float4_e2m1fn_x2
fp16 = torch.float16
bf16 = torch.bfloat16
fp32 = torch.float32
i4x2: torch.dtype = torch.int4  # type: ignore[attr-defined]
i8 = torch.int8
i16 = torch.int16
i32 = torch.int32
i64 = torch.int64
u8 = torch.uint8
u32 = torch.uint32
u64 = torch.uint64

# These two depend on the device, so they get their values on first use, not at import.
fp8: torch.dtype
d_dtypes: dict[str, torch.dtype]


def __getattr__(name: str) -> object:
    if name not in ("fp8", "d_dtypes"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    names = globals()
    names["fp8"], names["d_dtypes"] = device_fp8(), _by_name()
    return names[name]


def _by_name() -> dict[str, torch.dtype]:
    fixed = {name: value for name, value in globals().items() if isinstance(value, torch.dtype)}
    return fixed | {"fp8": device_fp8()}


def str2bool(v: str | bool) -> bool:
    """Read an `argparse` option as yes or no."""
    word = str(v).lower()
    if word not in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"):
        raise ArgumentTypeError(f"got {v!r}, expected true, yes or 1, or false, no or 0")
    return word[0] in "ty1"


def str2tuple(v: str) -> int | tuple[int, ...]:
    """Read an `argparse` option as an integer, or as a tuple of them if it has a comma."""
    try:
        return _one_or_several(v, int)
    except ValueError:
        raise ArgumentTypeError(f"got {v!r}, expected integers with commas between them") from None


def str2Dtype(v: str) -> torch.dtype | QuantType | tuple[torch.dtype | QuantType | None, ...] | None:
    """Read an `argparse` option as a type, a `QuantType` or "none", or as a tuple if it has a comma."""
    types = _by_name()
    in_any_case = {"none": None} | {kind.name.lower(): kind for kind in QuantType}

    def read(word: str) -> torch.dtype | QuantType | None:
        if word not in types and word.lower() not in in_any_case:
            raise ArgumentTypeError(f"got {word!r}, expected one of {', '.join([*types, *in_any_case])}")
        return types[word] if word in types else in_any_case[word.lower()]

    return _one_or_several(v, read)


def _one_or_several(text: str, read: Callable[[str], _T]) -> _T | tuple[_T, ...]:
    words = [word.strip() for word in text.strip("()").split(",")]
    return read(words[0]) if len(words) == 1 else tuple(read(word) for word in words if word)
