"""Rotary position embedding."""

import torch
from torch import Tensor

from tenon.ops.cache import KvCache
from tenon.ops.rope import Rotation
from tenon.reference._cache import write_cache
from tenon.reference._norm import rms_norm
from tenon.reference._numbers import rounded


def _rotate(x: Tensor, r: Rotation) -> Tensor:
    width = r.width or 2 * r.cos.shape[-1]
    rows = (r.positions if r.offsets is None else r.positions + r.offsets).clamp(0, len(r.cos) - 1)
    rows = rows[:, None] if r.axes is None else rows[r.axes.long().clamp(0, len(rows) - 1)].T  # [T, pairs]
    pair = torch.arange(width // 2, device=x.device)
    a, b = (pair, pair + width // 2) if r.style == "neox" else (2 * pair, 2 * pair + 1)
    entry_a, entry_b = (a, b) if r.cos.shape[-1] == width else (pair, pair)
    cos_a, sin_a, cos_b, sin_b = (
        table[rows, entry][:, None].double() for entry in (entry_a, entry_b) for table in (r.cos, r.sin)
    )

    out = x.to(torch.float64, copy=True)
    part = out[..., -width:] if r.tail else out[..., :width]
    part[..., a], part[..., b] = (
        part[..., a] * cos_a - part[..., b] * sin_a,
        part[..., b] * cos_b + part[..., a] * sin_b,
    )
    return out


def _normalise(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else rounded(rms_norm(x, weight, eps), x.dtype)


def rope(
    q: Tensor,
    k: Tensor | None,
    rotation: Rotation,
    *,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor | None]:
    """Return q and k normalised, where there is a weight, and rotated."""
    rotated_k = None if k is None else _rotate(_normalise(k, k_norm_weight, norm_eps), rotation)
    return _rotate(_normalise(q, q_norm_weight, norm_eps), rotation), rotated_k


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
) -> Tensor:
    """Normalise and rotate q and k, write k and v to the cache, and return q. Each step rounds its input."""
    write_cache(rounded(_rotate(_normalise(k, k_norm_weight, norm_eps), rotation), q.dtype), v, cache, slots)
    return _rotate(_normalise(q, q_norm_weight, norm_eps), rotation)
