"""Measures a result against the reference's. NaN in a result gives an infinite error."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tenon.ops.quant import Quantized
from tenon.reference._quant import decode, encode, spread

ONE_ROUNDING = 0.01  # Rounding to bf16 costs up to 0.4%.
SEVERAL_ROUNDINGS = 0.02
FP32 = 0.001


class Error(NamedTuple):
    """How far one output is from the reference, and how far rounding could take it."""

    output: str
    size: float
    limit: float


def element_error(output: str, got: Tensor, expected: Tensor, limit: float) -> Error:
    """Return the largest error of an element, over its own size plus its row's RMS."""
    expected = expected.double()
    return _largest(output, (got.double() - expected).abs(), expected.abs() + _rms(expected), limit)


def row_error(output: str, got: Tensor, expected: Tensor, limit: float) -> Error:
    """Return the largest RMS error of a row, over the row's RMS."""
    return _largest(output, _rms(got.double() - expected), _rms(expected), limit)


def code_error(output: str, got: Quantized, expected: Tensor, limit: float) -> Error:
    """Like `element_error`, but count only how much further a code is from the value than the nearest one."""
    expected = expected.double()
    scales = spread(got.scales, expected.shape)
    nearest = encode(expected / scales, got.codes.dtype)
    distance, least = ((decode(codes) * scales - expected).abs() for codes in (got.codes, nearest))
    return _largest(output, (distance - least).abs(), expected.abs() + _rms(expected), limit)


def _rms(rows: Tensor) -> Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()


def _largest(output: str, errors: Tensor, sizes: Tensor, limit: float) -> Error:
    shares = torch.where(errors == 0, 0.0, errors / sizes)
    return Error(output, float(shares.nan_to_num(math.inf, math.inf).max()), limit)
