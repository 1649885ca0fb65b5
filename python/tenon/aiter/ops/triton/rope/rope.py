"""Rotary embedding of [tokens, heads, D] tensors."""

from torch import Tensor

from tenon import rope
from tenon.aiter._arguments import only
from tenon.aiter._rotation import is_neox, rotation


def rope_cached_thd_positions_offsets_2c_fwd_inplace(
    x: Tensor,
    y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    offsets: Tensor | None,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotate x and y in place by table row positions + offsets, and return them."""
    operator = "rope_cached_thd_positions_offsets_2c_fwd_inplace"
    only(operator, "transpose_output", transpose_output, False)
    turn = rotation(
        positions,
        cos,
        sin,
        neox=is_neox(operator, rotate_style),
        entry_per_pair=reuse_freqs_front_part,
        tail=nope_first,
        offsets=offsets,
    )
    rope(x, y, turn, q_out=x, k_out=y)
    return x, y
