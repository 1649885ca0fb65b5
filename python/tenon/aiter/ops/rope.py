"""Rotary embedding of [sequence, batch, heads, D] tensors."""

from torch import Tensor

from tenon import rope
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


def rope_cached_positions_fwd(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
) -> Tensor:
    """Return the input rotated. With `transpose_output` the result's memory has the batch outermost."""
    operator = "rope_cached_positions_fwd"
    if input.dim() != 4 or positions.numel() != input.shape[0] * input.shape[1]:
        raise ValueError(
            f"{operator}: input has shape {list(input.shape)} and positions {list(positions.shape)}, "
            "expected [sequence, batch, heads, D] and [sequence, batch]"
        )
    positions = positions.reshape(input.shape[:2])
    if transpose_output:
        input, positions = input.transpose(0, 1), positions.T
    neox = is_neox(operator, rotate_style)
    turn = rotation(
        positions.flatten(), cos, sin, neox=neox, entry_per_pair=reuse_freqs_front_part, tail=nope_first
    )
    result = rope(input.flatten(0, 1), None, turn)[0].view(input.shape)
    return result.transpose(0, 1) if transpose_output else result
