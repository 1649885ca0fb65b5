"""The result of a batched product, in either order of its first two dimensions."""

import torch
from torch import Tensor

from tenon.ops._outputs import size


def output(
    x: Tensor, weight: Tensor, dtype: torch.dtype, given: Tensor | None, transpose_bm: bool
) -> tuple[Tensor, Tensor]:
    """Return the caller's result, which is [M, B, N] with `transpose_bm`, and its view as [B, M, N]."""
    if given is None:
        b, m, n = size(x, 0), size(x, 1), size(weight, 1)
        given = x.new_empty((m, b, n) if transpose_bm else (b, m, n), dtype=dtype)
    return given, given.transpose(0, 1) if transpose_bm and given.dim() == 3 else given
