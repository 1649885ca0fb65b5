"""Linear layers and the weight shuffle."""

from torch import Tensor

from tenon.ops.gemm import WeightLayout
from tenon.reference._numbers import bits, wide


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, layout: WeightLayout = "plain"
) -> Tensor:
    """Return x times the transposed weight, plus bias."""
    if layout == "shuffled":
        n, k = weight.shape
        weight = weight.reshape(n // 16, k // 8, 16, 8).transpose(1, 2).reshape(n, k)
    return x.double() @ weight.double().T + wide(bias, 0.0)


def shuffle_weight(
    weight: Tensor, *, block_rows: int = 16, chunk_bytes: int = 16, interleave_halves: bool = False
) -> Tensor:
    """Return the weight, in its own type, reordered into pieces of `block_rows` rows by `chunk_bytes`."""
    pieces: Tensor = bits(weight).unflatten(-2, (-1, block_rows))  # [..., blocks, block_rows, K]
    if interleave_halves:
        pieces = pieces.unflatten(-3, (2, -1)).transpose(-4, -3)
    pieces = pieces.unflatten(-1, (-1, chunk_bytes // weight.itemsize)).transpose(-3, -2)
    return pieces.reshape(weight.shape).view(weight.dtype)
