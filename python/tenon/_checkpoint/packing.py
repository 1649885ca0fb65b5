"""Turns weights that meet 16-bit inputs from the layout of the tool that wrote them into Tenon's.

A word is an int32 of 8 or 4 unsigned codes, the first in its low bits. For a matrix [N, K] in G groups:

    packing              codes                scales   zero points
    none, for integers   [N, words of K]      [N, G]   [words of N, G]
    gptq, gptq_v2        [words of K, N]      [G, N]   [G, words of N]; "gptq" stores each less one
    awq                  [K, words of N]      [G, N]   [G, words of N]; a word has even rows, then odd ones
    none, for fp4        [N, K / 2] bytes     [N, G]
    none, for fp8        [N, K]               [N, 1], or [N / 128, G] in blocks
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon._checkpoint.formats import MXFP4, Format
from tenon._limits import BLOCK

_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


class Shapes(NamedTuple):
    codes: tuple[int, int]
    scales: tuple[int, int]
    zeros: tuple[int, int]


class Stored(NamedTuple):
    """A matrix [n, k], or a stack of them, as its tool holds it. `row_scales` [..., n] multiply the rest."""

    format: Format
    n: int
    k: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    row_scales: Tensor | None = None

    def select(self, index: int | slice) -> "Stored":
        """Return one of a stack, or some rows of a matrix that has no words along N."""
        parts: list[Any] = [None if x is None else x[index] for x in self[3:]]
        n = len(range(self.n)[index]) if isinstance(index, slice) else self.n
        return Stored(self.format, n, self.k, *parts)


class _Rows(NamedTuple):
    """The arguments of `pack_weight`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    row_scales: Tensor | None


def shapes_of(format: Format, n: int, k: int) -> Shapes:
    groups = -(-k // format.group) if format.group else 1
    n_words, k_words = (-(-size * format.bits // 32) for size in (n, k))
    if format.packing:
        return Shapes(
            (k, n_words) if format.packing == "awq" else (k_words, n), (groups, n), (groups, n_words)
        )
    columns = k_words if format.is_integer else k * format.bits // 8
    return Shapes(
        (n, columns), (-(-n // BLOCK) if format.weights == "block" else n, groups), (n_words, groups)
    )


def by_row(scales: Tensor, widths: Sequence[int]) -> Tensor:
    """Spread the scale of each matrix in a layer, [..., matrices], over its rows."""
    return torch.cat(
        [x.expand(*x.shape[:-1], n) for x, n in zip(scales.split(1, -1), widths, strict=True)], -1
    )


def pack(parts: Sequence[Stored], dtype: torch.dtype) -> tenon.PackedWeight:
    """Return the matrices' rows as one weight, for inputs of this type."""
    fields: list[Any] = [
        each[0] if each[0] is None or len(each) == 1 else torch.cat(each)
        for each in zip(*map(_rows_of, parts), strict=True)
    ]
    codes, scales, zeros, row_scales = fields
    format: Any = parts[0].format
    return tenon.pack_weight(
        codes, scales, zeros, format=format.codes, group=format.group, row_scales=row_scales, dtype=dtype
    )


def in_flavour(weight: tenon.PackedWeight, flavour: torch.dtype) -> tenon.PackedWeight:
    """Return the same values with fp8 codes of this flavour. Other codes stay as they are."""
    if weight.format != "fp8" or weight.codes.dtype == flavour:
        return weight
    row_scales = weight.row_scales
    if row_scales is None:
        row_scales = weight.codes.new_ones((*weight.codes.shape[:-3], weight.n), dtype=torch.float32)
    codes, row_scales = tenon.convert_fp8(tenon.Quantized(weight.codes.flatten(0, -2), row_scales), flavour)
    return weight._replace(codes=codes.view(weight.codes.shape), row_scales=row_scales)


def widen(stored: Stored) -> Tensor:
    """Return the matrix in fp32."""
    format, (codes, scales, zeros, row_scales) = stored.format, _rows_of(stored)
    if format.bits == 4 and not format.is_integer:
        values = codes.new_tensor([*_E2M1, *(-x for x in _E2M1)], dtype=torch.float32)[_split(codes, 4).int()]
    else:
        values = codes.float()
    scales = (scales.view(torch.float8_e8m0fnu) if format == MXFP4 else scales).float()
    for index, group in enumerate(values.split(format.group or stored.k, 1)):
        if format.is_integer:
            group.sub_(2 ** (format.bits - 1) if zeros is None else zeros[:, index, None])
        group.mul_(scales[:, index, None])
    return values if row_scales is None else values.mul_(row_scales[:, None])


def _rows_of(stored: Stored) -> _Rows:
    format, n, k, codes, scales, zeros, row_scales = stored
    if not format.is_integer:
        scales = scales.repeat_interleave(BLOCK, 0)[:n] if format.weights == "block" else scales
        return _Rows(codes, scales, None, row_scales)
    if format.packing == "awq":
        codes = _split_along_n(codes, format)[:n]
    else:
        codes = _split(codes.T if format.packing else codes, format.bits)[:, :k]
    if zeros is not None:
        if format.packing == "gptq":  # To the whole word, as a zero point of 0 has borrowed from the next.
            zeros = zeros + (0x11111111 if format.bits == 4 else 0x01010101)
        zeros = _split_along_n(zeros if format.packing else zeros.T, format)[:n]
    return _Rows(codes, scales.T if format.packing else scales, zeros, row_scales)


def _split(words: Tensor, bits: int) -> Tensor:
    """Return a byte for each code of a row."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(1)


def _split_along_n(words: Tensor, format: Format) -> Tensor:
    """Map [columns, words of N] to [N, columns]."""
    codes = _split(words, format.bits)
    return (codes.unflatten(1, (-1, 2, 4)).mT.flatten(1) if format.packing == "awq" else codes).T
