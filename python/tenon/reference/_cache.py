"""The paged KV cache."""

import torch
from torch import Tensor

from tenon.ops.cache import KvCache
from tenon.reference._numbers import bits, narrow, wide
from tenon.reference._quant import scales_for


def by_token(cache: KvCache) -> tuple[Tensor, Tensor]:
    """View k as [blocks, page, heads, D...] and v as [blocks, page / run, run, heads, D].

    A run is the tokens that the shuffled layout stores together; in the others it is one token.
    """
    match cache.layout:
        case "nhd":
            return cache.k, cache.v.unsqueeze(2)
        case "hnd":
            return cache.k.transpose(1, 2), cache.v.transpose(1, 2).unsqueeze(2)
        case "classic":
            return cache.k.permute(0, 3, 1, 2, 4), cache.v.permute(0, 3, 1, 2).unsqueeze(2)
        case "shuffled":
            return cache.k.permute(0, 3, 1, 2, 4), cache.v.permute(0, 2, 4, 1, 3)
    raise ValueError(f"unknown cache layout {cache.layout!r}")


def _has_token_scales(side: Tensor, scale: Tensor) -> bool:
    return side.itemsize == 1 and scale.dim() == 3


def _load(side: Tensor, scale: Tensor | None, where: tuple[Tensor, ...], token: Tensor) -> Tensor:
    values = bits(side)[where].view(side.dtype).flatten(2).double()
    if scale is not None and _has_token_scales(side, scale):
        scale = scale[where[0], :, token, None]
    return values * wide(scale, 1.0)


def _store(x: Tensor, side: Tensor, scale: Tensor | None, where: tuple[Tensor, ...], token: Tensor) -> None:
    x = x.double()
    if scale is not None and _has_token_scales(side, scale):
        computed = scales_for(x.abs().amax(-1), side.dtype, "exact")
        scale[where[0], :, token] = computed
        scale = computed[..., None]
    codes = narrow(x / wide(scale, 1.0), side.dtype)
    bits(side)[where] = bits(codes).reshape(len(x), *side.shape[len(where) :])


def read_cache(cache: KvCache, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and values [T, heads, D] that the slots stand for, scales applied."""
    k, v = by_token(cache)
    page, run = k.shape[1], v.shape[2]
    block, token = slots // page, slots % page
    return (
        _load(k, cache.k_scale, (block, token), token),
        _load(v, cache.v_scale, (block, token // run, token % run), token),
    )


def write_cache(k: Tensor, v: Tensor, cache: KvCache, slots: Tensor) -> None:
    """Store token t at slots[t], rounded to the cache's type. A slot outside the cache is skipped."""
    k_side, v_side = by_token(cache)
    blocks, page, run = k_side.shape[0], k_side.shape[1], v_side.shape[2]
    [live] = torch.where((slots >= 0) & (slots < blocks * page))
    block, token = slots[live] // page, slots[live] % page
    _store(k[live], k_side, cache.k_scale, (block, token), token)
    _store(v[live], v_side, cache.v_scale, (block, token // run, token % run), token)
