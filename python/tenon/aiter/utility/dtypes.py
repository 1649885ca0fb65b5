"""AITER's names for element types, also known as `aiter.dtypes`."""

import torch

from tenon.aiter._fp8 import device_fp8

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
    names["fp8"] = device_fp8()
    names["d_dtypes"] = {key: value for key, value in names.items() if isinstance(value, torch.dtype)}
    return names[name]
