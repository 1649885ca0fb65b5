"""What an output must hold. Every element is judged, and a tolerance is only ever an account of rounding."""

import dataclasses
import math
from typing import Protocol

import torch
from torch import Tensor

from tenon.reference._numbers import bits, rounded
from tenon.reference._quant import decode

ROUNDOFF = 2.0**-24  # The relative error of one fp32 operation


class Expectation(Protocol):
    """What `tensor`, an output as it was before the call, must hold after it."""

    tensor: Tensor

    def fault(self, result: Tensor) -> str:
        """Describe what is wrong with the result, or return ""."""


def sum_roundoff(terms: int) -> float:
    """The relative error of an fp32 sum of so many terms, and of a few operations round it."""
    return (16 + math.sqrt(terms)) * ROUNDOFF


def half_ulp(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """The most that rounding to nearest moves a number of this magnitude."""
    info = torch.finfo(dtype)
    exponent = (bits(magnitude.clamp(min=info.tiny)) >> 52) << 52
    return exponent.view(torch.float64) * (info.eps / 2)


def rounding_doubt(value: Tensor, slack: Tensor | float, dtype: torch.dtype) -> Tensor:
    """How far apart two correct roundings of value +- slack can be: zero, except beside a tie."""
    return rounded(value + slack, dtype) - rounded(value - slack, dtype)


def _describe(wrong: Tensor, got: Tensor, expected: Tensor, allowed: Tensor | None = None) -> str:
    if not wrong.any():
        return ""
    places = wrong.nonzero()
    spans = ", ".join(f"{low}..{high}" for low, high in zip(places.amin(0), places.amax(0), strict=True))
    lines = [f"{len(places)} of {wrong.numel()} elements of {list(wrong.shape)} are wrong, within [{spans}]"]
    for place in map(tuple, places[:: max(len(places) // 4, 1)][:4].tolist()):
        line = f"{list(place)} is {got[place].item():.8g}, expected {expected[place].item():.8g}"
        lines.append(line if allowed is None else f"{line} +- {allowed[place].item():.2g}")
    return "\n      ".join(lines)


@dataclasses.dataclass
class Near:
    """`tensor` must hold a correct rounding of some number within `slack` of `value`.

    The slack accounts for the arithmetic before the last rounding. Where `value` is NaN, the tensor must
    keep the bits that it had. An fp8 tensor saturates.
    """

    tensor: Tensor
    value: Tensor | float
    slack: Tensor | float = 0.0

    def __getitem__(self, index: slice | tuple[slice, ...]) -> "Near":
        """What a part of the tensor must hold."""
        value, slack = (torch.as_tensor(x, dtype=torch.float64) for x in (self.value, self.slack))
        return Near(*(x.expand(self.tensor.shape)[index] for x in (self.tensor, value, slack)))

    def fault(self, result: Tensor) -> str:
        value = torch.as_tensor(self.value, dtype=torch.float64, device=result.device).expand(result.shape)
        if result.itemsize == 1:
            value = value.clamp(torch.finfo(result.dtype).min, torch.finfo(result.dtype).max)
        got = result.double()
        allowed = self.slack + half_ulp(value.abs() + self.slack, result.dtype)
        right = torch.where(value.isinf(), got == value, (got - value).abs() <= allowed)
        right = torch.where(value.isnan(), bits(result) == bits(self.tensor), right)
        return _describe(~right, got, value, allowed)


@dataclasses.dataclass
class Between:
    """`tensor` must hold codes or scales from `low` to `high`, and NaN where they are NaN."""

    tensor: Tensor
    low: Tensor | float
    high: Tensor | float

    def fault(self, result: Tensor) -> str:
        got = decode(result)
        low, high = (
            torch.as_tensor(end, device=got.device).expand(got.shape) for end in (self.low, self.high)
        )
        right = torch.where(low.isnan(), got.isnan(), (low <= got) & (got <= high))
        return "" if right.all() else _describe(~right, got, (low + high) / 2, (high - low) / 2)


@dataclasses.dataclass
class Same:
    """`tensor` must hold the very bits of `value`."""

    tensor: Tensor
    value: Tensor

    def fault(self, result: Tensor) -> str:
        assert (result.dtype, result.shape) == (self.value.dtype, self.value.shape)
        wrong = bits(result) != bits(self.value)
        shown = bits if result.dtype == torch.float4_e2m1fn_x2 else decode
        return _describe(wrong, shown(result), shown(self.value)) if wrong.any() else ""


@dataclasses.dataclass
class Anything:
    """`tensor` may be written, with any values."""

    tensor: Tensor

    def fault(self, result: Tensor) -> str:
        return ""


def relative_error(expectation: Expectation, result: Tensor, by_row: bool = False) -> float:
    """Return the largest error of an element over its size plus its row's RMS, or of a row over its RMS.

    For a code, only the distance beyond the nearest right one counts. NaN gives infinity.
    """
    got = decode(result)
    if isinstance(expectation, Near):
        value = torch.as_tensor(expectation.value, device=got.device).expand(got.shape)
        error = (got - value).abs()
        if result.itemsize == 1:
            error -= (rounded(value, result.dtype) - value).abs()
    elif isinstance(expectation, Between):
        low, high = (torch.as_tensor(end, device=got.device) for end in (expectation.low, expectation.high))
        value = got.nan_to_num().clamp(low, high)
        error = (got - value).abs()
    else:
        return math.inf if expectation.fault(result) else 0.0
    error, value = error.masked_fill(value.isnan(), 0), value.nan_to_num()
    error, size = (rms(error), rms(value)) if by_row else (error, value.abs() + rms(value))
    if result.dtype == torch.float16:  # Below its normal range, rounding is not relative.
        size = size.clamp(min=torch.finfo(result.dtype).tiny)
    return float(torch.where(error == 0, 0.0, error / size).nan_to_num(math.inf, math.inf).max())


def rms(rows: Tensor) -> Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()
