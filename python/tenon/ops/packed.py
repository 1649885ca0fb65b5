"""Weights of 4 or 8 bits that meet 16-bit activations. include/tenon/packed.h states their layout.

Packing is plain PyTorch, on any device, and is meant for load time.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenon._limits import MXFP4_GROUP, NVFP4_GROUP, WEIGHT_GROUPS

WeightFormat = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]

STRIP_ROWS = 16
RUN_COLUMNS = 32  # K is padded to a multiple of this.

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_HALVES = (torch.bfloat16, torch.float16)
_FP4_GROUPS = {"mxfp4": MXFP4_GROUP, "nvfp4": NVFP4_GROUP}
_CODE_TYPES = {
    "int4": (torch.uint8,),
    "int8": (torch.uint8, torch.int8),
    "fp8": _FP8,
    "mxfp4": (torch.uint8, torch.float4_e2m1fn_x2),
    "nvfp4": (torch.uint8, torch.float4_e2m1fn_x2),
}
_SCALE_TYPES = {"mxfp4": (torch.float8_e8m0fnu, torch.uint8), "nvfp4": (torch.float8_e4m3fn,)}


class PackedWeight(NamedTuple):
    """A matrix [n, k], or one for each expert, from `pack_weight` or `quantize_weight`.

    The layout is the same on every device. Experts have one more leading axis on each tensor.
    """

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    format: Literal["int4", "fp4", "int8", "fp8"]
    group: int
    n: int
    k: int

    def map(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        """Return the weight with each of its tensors changed."""
        fields: list[Any] = [change(field) if isinstance(field, Tensor) else field for field in self]
        return PackedWeight(*fields)

    def to(self, device: torch.device | str) -> "PackedWeight":
        """Return the weight on that device."""
        return self.map(lambda tensor: tensor.to(device))


def _refuse(name: str, came: str, expected: object, function: str = "pack_weight") -> NoReturn:
    raise ValueError(f"{function}: {name} {came}, expected {expected}")


def _require_type(name: str, tensor: Tensor, types: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in types:
        _refuse(name, f"has type {tensor.dtype}", " or ".join(map(str, types)))


def _require_range(name: str, tensor: Tensor, low: int, high: int) -> None:
    least, most = (low, high) if tensor.is_meta else map(int, tensor.aminmax())
    if least < low or most > high:
        _refuse(name, f"has values from {least} to {most}", f"{low} to {high}")


def checked_group(function: str, format: str, group: int | None) -> int:
    """Return the format's group, or raise ValueError if there is no such format or it has no such group."""
    if format not in _CODE_TYPES:
        _refuse("format", f"is {format!r}", ", ".join(map(repr, _CODE_TYPES)), function)
    own = _FP4_GROUPS.get(format)
    group = own if group is None else group
    if group is None or group not in ((own,) if own else (0, *WEIGHT_GROUPS)):
        expected = own or "a power of two from 32 to 1024, or 0 for the whole row"
        _refuse("group", f"is {group}", f"{expected} for {format}", function)
    return group


def stack_experts(experts: int, matrix: Callable[[int], PackedWeight]) -> PackedWeight:
    """Join the experts' matrices, which are made one at a time."""
    first = matrix(0)
    whole = first.map(lambda tensor: tensor.new_empty(experts, *tensor.shape))
    for e in range(experts):
        for target, source in zip(whole, matrix(e) if e else first, strict=True):
            if isinstance(target, Tensor) and isinstance(source, Tensor):
                target[e] = source
    return whole


def _in_strips(rows: Tensor, columns: int, filler: int = 0) -> Tensor:
    """Turn [N, C, ...] into [strips, columns, 16, ...]."""
    padding = (0, 0) * (rows.dim() - 2) + (0, columns - rows.shape[1], 0, -len(rows) % STRIP_ROWS)
    strips: Tensor = pad(rows, padding, value=filler).unflatten(0, (-1, STRIP_ROWS)).transpose(1, 2)
    return strips.clone(memory_format=torch.contiguous_format)


def _pack_codes(codes: Tensor, four_bits: bool) -> Tensor:
    """`codes` is uint8 [N, K], with one in each element."""
    pairs = 4 if four_bits else 2  # In a word
    chunks = pad(codes, (0, -codes.shape[1] % RUN_COLUMNS)).unflatten(1, (-1, pairs, 4, 2)).transpose(2, 3)
    if four_bits:  # A word's bytes hold the first of pairs 0 and 1, then of 2 and 3, and then their seconds.
        chunks = (chunks[..., ::2, :] | chunks[..., 1::2, :] << 4).transpose(-1, -2)
    return _in_strips(chunks.flatten(2), chunks.shape[1]).flatten(2)


def _rebase_fp4(codes: Tensor, scales: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, scale bytes and row scales, with each row's largest scale in the top octave."""
    groups = pad(codes, (0, -codes.shape[1] % group)).unflatten(1, (-1, group))
    if scales.dtype == torch.float8_e4m3fn:
        values = scales.float()
        groups = groups ^ (scales.view(torch.uint8) >> 7 << 3)[..., None]  # The codes take a scale's sign.
        lost, levels = (
            values.isnan(),
            values.abs().view(torch.int32) >> 20,
        )  # The exponent and three more bits
    else:
        lost, levels = scales.view(torch.uint8) == 255, scales.view(torch.uint8).int() * 8
    levels = levels.masked_fill(lost | ((groups & 7).amax(2) == 0), 0)
    top = (levels.amax(1) // 8).clamp(min=31)  # A scale of 0 then falls out of range.
    levels = levels - 8 * (top[:, None] - 30)
    codes = (groups * (levels >= 8)[..., None]).flatten(1)[:, : codes.shape[1]]
    row_scales = ((top - 1) << 23).view(torch.float32).masked_fill(lost.any(1), math.nan)
    return codes, levels.clamp(min=8).to(torch.uint8), row_scales


def _pack_matrix(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    row_scales: Tensor | None,
    format: WeightFormat,
    group: int,
    dtype: torch.dtype,
) -> PackedWeight:
    stored, fp4 = codes.view(torch.uint8), format in _FP4_GROUPS
    if codes.dtype == torch.int8:
        stored, zeros = stored ^ 128, None if zeros is None else zeros.int() + 128
    factors = None
    if fp4:
        stored, scales, factors = _rebase_fp4(
            torch.stack([stored & 15, stored >> 4], 2).flatten(1), scales, group
        )
    elif group == 0:
        factors = scales[:, 0].to(torch.float32, copy=True)
    elif format == "fp8":  # Its scales are often below fp16's normal range, so rows take their exponents.
        factors = 2.0 ** scales.float().abs().amax(1).frexp().exponent.float()
        scales = (scales.float() / factors[:, None]).to(dtype)
    else:
        given, scales = scales, scales.to(dtype)
        if not scales.is_meta and (scales.isinf() & given.isfinite()).any():
            _refuse(
                "scales", f"has values past the range of {dtype}", "smaller ones, and the rest in row_scales"
            )
    if row_scales is not None:
        factors = row_scales.to(torch.float32, copy=True) if factors is None else factors * row_scales.float()

    n, k = stored.shape
    groups = -(-(k + -k % RUN_COLUMNS) // group) if group else 1
    packed = _pack_codes(stored, fp4 or format == "int4")
    kind: Any = "fp4" if fp4 else format
    return PackedWeight(
        packed.view(codes.dtype) if format == "fp8" else packed,
        _in_strips(scales, groups, 8 if fp4 else 0) if group else None,
        None if zeros is None else _in_strips(zeros.to(torch.uint8), groups),
        None if factors is None else factors.contiguous(),
        *(kind, group, n, k),
    )


def _check_plain(codes: Tensor, scales: Tensor, zeros: Tensor | None, format: str, group: int) -> None:
    _require_type("codes", codes, _CODE_TYPES[format])
    _require_type("scales", scales, _SCALE_TYPES.get(format, (*_HALVES, torch.float32)))
    if codes.dim() not in (2, 3) or codes.numel() == 0:
        _refuse("codes", f"has shape {list(codes.shape)}", "[N, K] or [E, N, K], not empty")
    k = codes.shape[-1] * (2 if format in _FP4_GROUPS else 1)
    shape = [*codes.shape[:-1], -(-k // group) if group else 1]
    for name, tensor in (("scales", scales), ("zeros", zeros)):
        if tensor is not None and list(tensor.shape) != shape:
            _refuse(name, f"has shape {list(tensor.shape)}", shape)
        if tensor is not None and tensor.device != codes.device:
            _refuse(name, f"is on {tensor.device}", codes.device)
    if format == "int4":
        _require_range("codes", codes, 0, 15)
    if zeros is None:
        return
    if format not in ("int4", "int8"):
        _refuse("zeros", "is given", "them only for int4 or int8")
    _require_type("zeros", zeros, (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
    low = -128 if codes.dtype == torch.int8 else 0
    _require_range("zeros", zeros, low, 16 if format == "int4" else low + 255)  # GPTQ can store 16, as 15.


@torch.no_grad()
def pack_weight(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    format: WeightFormat,
    group: int | None = None,
    row_scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> PackedWeight:
    """Pack (codes - zeros) * scales * row_scales, of shape [N, K] or [E, N, K]. It may synchronise.

    format  codes                           scales and zeros: [..., N, ceil(K / group)]
    int4    uint8 from 0 to 15              floats; zeros are 8 by default
    int8    uint8 or int8                   floats; zeros are 128 or 0 by default
    fp8     e4m3                            floats
    mxfp4   [..., N, K/2], even k low       e8m0, in groups of 32
    nvfp4   the same                        e4m3fn, in groups of 16

    The first three need a `group`: a power of two from 32 to 1024, or 0 for the whole row. Scales of their
    groups are rounded to `dtype`, that of the activations, which is their own by default. `row_scales`
    broadcasts to [..., N].
    """
    group = checked_group("pack_weight", format, group)
    _check_plain(codes, scales, zeros, format, group)
    dtype = dtype or scales.dtype
    if group and format not in _FP4_GROUPS and dtype not in _HALVES:
        _refuse("dtype", f"is {dtype}", "the activations' type, bf16 or fp16")
    if row_scales is not None:
        rows = codes.shape[:-1]
        sizes = zip(reversed(row_scales.shape), reversed(rows), strict=False)
        if row_scales.dim() > len(rows) or any(size not in (1, full) for size, full in sizes):
            _refuse(
                "row_scales", f"has shape {list(row_scales.shape)}", f"one that broadcasts to {list(rows)}"
            )
        row_scales = row_scales.to(codes.device).expand(rows)

    def matrix(e: int | slice) -> PackedWeight:
        own_zeros, own_rows = (None if tensor is None else tensor[e] for tensor in (zeros, row_scales))
        return _pack_matrix(codes[e], scales[e], own_zeros, own_rows, format, group, dtype)

    return matrix(slice(None)) if codes.dim() == 2 else stack_experts(len(codes), matrix)
