"""Rotary embedding of queries and keys whose heads share one dimension."""

from torch import Tensor

from tenon.aiter._rotation import rotate_in_place, rotation


def rotary_embedding_fwd(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_cache: Tensor,
    sin_cache: Tensor,
    is_neox: bool,
    is_nope_first: bool,
) -> None:
    """Rotate query and key, each [T, heads * head_size] or [B, S, heads * head_size], in place."""
    turn = rotation(positions, cos_cache, sin_cache, neox=is_neox, tail=is_nope_first)
    q, k = _heads("query", query, head_size), _heads("key", key, head_size)
    rotate_in_place("rotary_embedding_fwd", q, k, turn)


def _heads(name: str, x: Tensor, head_size: int) -> Tensor:
    if head_size <= 0 or x.dim() == 0 or x.shape[-1] % head_size != 0:
        raise ValueError(
            f"rotary_embedding_fwd: {name} has shape {list(x.shape)}, expected [..., heads * {head_size}]"
        )
    return x.view(*x.shape[:-1], x.shape[-1] // head_size, head_size)
