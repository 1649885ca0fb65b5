"""Turns AITER's ways of describing a rotary embedding into a `Rotation`."""

from torch import Tensor

from tenon import Rotation, rope


def rotation(
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    neox: bool,
    entry_per_pair: bool = True,
    tail: bool = False,
    offsets: Tensor | None = None,
) -> Rotation:
    """Describe a rotation whose tables are [rows, width] or [rows, 1, 1, width]."""
    cos, sin = _table(cos), _table(sin)
    width = 0 if entry_per_pair or cos.dim() == 0 else cos.shape[-1]
    return Rotation(positions, cos, sin, "neox" if neox else "gptj", width, tail, offsets)


def is_neox(operator: str, rotate_style: int) -> bool:
    if rotate_style not in (0, 1):
        raise ValueError(f"{operator}: rotate_style is {rotate_style}, expected 0 (NeoX) or 1 (GPT-J)")
    return rotate_style == 0


def rotate_in_place(operator: str, q: Tensor, k: Tensor, turn: Rotation) -> None:
    """Rotate q and k, each [tokens, heads, D] or, with two dimensions of tokens, [a, b, heads, D]."""
    if q.dim() != 4:
        rope(q, k, turn._replace(positions=turn.positions.flatten()), q_out=q, k_out=k)
        return
    a, b = q.shape[:2]
    if k.dim() != 4 or k.shape[:2] != (a, b) or turn.positions.numel() != a * b:
        raise ValueError(
            f"{operator}: the keys are {list(k.shape)} and the positions {list(turn.positions.shape)}, "
            f"expected the queries' [{a}, {b}] tokens"
        )
    if a <= 1 or b <= 1 or (q.stride(0) == b * q.stride(1) and k.stride(0) == b * k.stride(1)):
        rotate_in_place(operator, q.flatten(0, 1), k.flatten(0, 1), turn)
        return
    # No single stride walks the tokens, so flattening would rotate a copy.
    positions = turn.positions.reshape(a, b)
    if b < a:
        q, k, positions = q.transpose(0, 1), k.transpose(0, 1), positions.t()
    positions = positions.contiguous()
    for i in range(min(a, b)):
        rotate_in_place(operator, q[i], k[i], turn._replace(positions=positions[i]))


def _table(table: Tensor) -> Tensor:
    return table.squeeze((1, 2)) if table.dim() == 4 else table
