"""Rotary position embedding, alone or fused with the per-head norm and the cache write."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tenon.ops import _core
from tenon.ops._outputs import like
from tenon.ops.cache import KvCache


class Rotation(NamedTuple):
    """Turns pair (a, b) into (a cos - b sin, b cos + a sin), from table row positions + offsets (int64).

    `width` elements of a head are rotated: the first, or the last if `tail`. It defaults to twice the
    width of the tables, which then hold an entry for each pair; tables as wide as `width` hold one for
    each element. "neox" pairs elements (i, i + width/2) and "gptj" pairs (2i, 2i + 1).

    In multimodal RoPE `positions` is [A, T], and `axes` (int32) [width / 2] names each pair's row of it.
    """

    positions: Tensor
    cos: Tensor
    sin: Tensor
    style: Literal["neox", "gptj"] = "neox"
    width: int = 0
    tail: bool = False
    offsets: Tensor | None = None
    axes: Tensor | None = None


def section_axes(sections: Sequence[int], *, interleaved: bool = False) -> Tensor:
    """Return `Rotation.axes`, on the default device, for a model's `mrope_section`: each axis's pairs.

    The sections follow each other, as in Qwen2-VL. If `interleaved`, as in Qwen3.5, the axes take turns, and
    the first also gets the turns of one that has had its share.
    """
    if not sections or min(sections) < 0:
        raise ValueError(f"section_axes: sections is {list(sections)}, expected one or more counts")
    if interleaved:
        turns = (divmod(pair, len(sections)) for pair in range(sum(sections)))
        axes = [axis if turn < sections[axis] else 0 for turn, axis in turns]
    else:
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    return torch.tensor(axes, dtype=torch.int32)


def rotation_fields(r: Rotation) -> dict[str, object]:
    """Return the operators' arguments for a rotation."""
    return {
        "positions": r.positions, "cos": r.cos, "sin": r.sin, "style": r.style, "width": r.width,
        "tail": r.tail, "offsets": r.offsets, "axes": r.axes,
    }  # fmt: skip


def rope(
    q: Tensor,
    k: Tensor | None,
    rotation: Rotation,
    *,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return q [T, H, D] and k [T, Hk, D] rotated, after an RMSNorm of each head if its weight is given.

    Pass q and k as the outputs too, to rotate in place.
    """
    q_out = like(q, q_out)
    if k is not None:
        k_out = like(k, k_out)
    _core.rope(
        q_out=q_out, k_out=k_out, q=q, k=k, q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight,
        norm_eps=norm_eps, **rotation_fields(rotation),
    )  # fmt: skip
    return q_out, k_out


def rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Rotation,
    cache: KvCache,
    slots: Tensor,
    *,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    zeros: Tensor | None = None,
) -> Tensor:
    """In one launch, RMSNorm each q and k head (given weights), rotate them, and cache k and v.

    Returns the rotated q. If given, `k_out` gets the rotated k, and `zeros` (like q) is zeroed. A token
    whose slot is skipped gets only its q and zeros.
    """
    q_out = like(q, q_out)
    _core.rope_and_cache(
        q_out=q_out, k_out=k_out, zeros=zeros, q=q, k=k, v=v, k_cache=cache.k, v_cache=cache.v,
        layout=cache.layout, k_scale=cache.k_scale, v_scale=cache.v_scale, slots=slots,
        q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight, norm_eps=norm_eps,
        **rotation_fields(rotation),
    )  # fmt: skip
    return q_out
