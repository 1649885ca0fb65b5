"""Rotary embedding of [sequence, batch, heads, D] tensors."""

from torch import Tensor

from tenon.aiter._rotation import is_neox, rotate_in_place, rotation


def rope_cached_positions_2c_fwd_inplace(
    input_x: Tensor,
    input_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    """Rotate both inputs in place. `positions` is [sequence, batch], and the tables [rows, 1, 1, width]."""
    operator = "rope_cached_positions_2c_fwd_inplace"
    neox = is_neox(operator, rotate_style)
    turn = rotation(positions, cos, sin, neox=neox, entry_per_pair=reuse_freqs_front_part, tail=nope_first)
    rotate_in_place(operator, input_x, input_y, turn)
