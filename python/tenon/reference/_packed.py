"""The matrices that packed weights stand for."""

import torch
from torch import Tensor

from tenon.ops.packed import RUN_COLUMNS, PackedWeight
from tenon.reference._numbers import bits
from tenon.reference._quant import FP4, decode


def _rows(strips: Tensor) -> Tensor:
    """Turn [..., strips, C, 16 * B] into [..., N, C * B]."""
    return torch.unflatten(strips, -1, (16, -1)).transpose(-3, -2).flatten(-4, -3).flatten(-2)


def _codes(w: PackedWeight) -> Tensor:
    stored = _rows(bits(w.codes))
    if w.format == "fp4":
        elements = decode(stored.view(FP4))
    elif w.format == "int4":
        elements = torch.stack([stored % 16, stored // 16], -1).flatten(-2)
    else:
        elements = stored.view(w.codes.dtype)
    column = torch.arange(RUN_COLUMNS, device=stored.device)
    pair, word, second = column // 8, column % 8 // 2, column % 2
    if w.format in ("int4", "fp4"):
        places = 8 * word + pair + 4 * second
    else:
        places = pair // 2 * 16 + 4 * word + pair % 2 * 2 + second
    return torch.unflatten(elements.double(), -1, (-1, RUN_COLUMNS))[..., places].flatten(-2)


def unpack_weight(weight: PackedWeight) -> Tensor:
    """Return the matrix [N, K], or the experts' [E, N, K]."""
    w, values = weight, _codes(weight)
    groups = values.unflatten(-1, (-1, min(w.group or RUN_COLUMNS, RUN_COLUMNS)))
    index = torch.arange(groups.shape[-2], device=values.device) * groups.shape[-1] // (w.group or 2**30)
    if w.format in ("int4", "int8"):
        groups -= {"int4": 8, "int8": 128}[w.format] if w.zeros is None else _rows(w.zeros)[..., index, None]
    if w.scales is not None:
        scales = _rows(w.scales).double()
        if w.format == "fp4":
            scales = (1 + scales % 8 / 8) * 2.0 ** (scales // 8 - 29)
        groups *= scales[..., index, None]
    values = values[..., : w.n, : w.k]
    return values if w.row_scales is None else values * w.row_scales[..., None]
