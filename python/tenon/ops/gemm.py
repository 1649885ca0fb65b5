"""Linear layers, and the weight shuffle that they can read."""

from typing import Literal

import torch
from torch import Tensor

from tenon._library import call, ops
from tenon.ops._outputs import like, size

WeightLayout = Literal["plain", "shuffled"]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    layout: WeightLayout = "plain",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return x [..., K] times weight [N, K] transposed, plus bias [N].

    x and weight are both bf16 or both fp16; the bias and the result may also be fp32. With
    `layout="shuffled"` the weight is the result of `shuffle_weight` with its defaults.
    """
    if out is None:
        out = x.new_empty((*x.shape[:-1], size(weight, 0)), dtype=out_dtype)
        if x.dim() > 2:
            x = x.flatten(0, -2).view(x.shape)  # Copies only if no single stride walks the rows.
    elif out_dtype not in (None, out.dtype):
        raise ValueError(f"linear: out has type {out.dtype}, expected out_dtype, which is {out_dtype}")
    call(ops.linear.default, out, x, weight, bias, layout)
    return out


def shuffle_weight(
    weight: Tensor,
    *,
    block_rows: int = 16,
    chunk_bytes: int = 16,
    interleave_halves: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return weight [N, K] or [E, N, K], reordered into pieces of `block_rows` rows by `chunk_bytes`.

    `interleave_halves` first alternates blocks of rows from the two halves of N (gate and up).
    """
    out = like(weight, out)
    call(ops.shuffle_weight.default, out, weight, block_rows, chunk_bytes, interleave_halves)
    return out
