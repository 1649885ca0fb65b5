"""Turns AITER's ways of describing a paged cache into a `KvCache`."""

import torch
from torch import Tensor

from tenon import KvCache
from tenon.aiter._arguments import leading
from tenon.aiter._fp8 import typed
from tenon.ops.cache import CacheLayout

_ELEMENT_BYTES = {"auto": 2, "fp8": 1, "fp8_e4m3": 1}


def split_layout(value_cache: Tensor) -> CacheLayout:
    """Tell apart the two layouts whose K is [blocks, heads, D/x, page, x]."""
    return "shuffled" if value_cache.dim() == 5 else "classic"


def kv_cache(
    k: Tensor, v: Tensor, layout: CacheLayout, k_scale: Tensor | None, v_scale: Tensor | None
) -> KvCache:
    """Describe a cache by its tensors alone."""
    if layout == "shuffled" and k.dim() == 5 and v.dim() == 4:
        # AITER goes by the flag, so some callers keep shuffled values in a tensor of the classic shape.
        page, x = k.shape[3:]
        if v.shape[3] == page and x > 0 and page % x == 0 and v.stride()[2:] == (page, 1):
            v = v.view(*v.shape[:2], page // x, v.shape[2], x)
    return KvCache(typed(k), typed(v), layout, _scale(k_scale, k), _scale(v_scale, k))


def named_kv_cache(
    operator: str,
    kv_cache_dtype: str,
    k: Tensor,
    v: Tensor,
    layout: CacheLayout,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> KvCache:
    """Describe a cache whose type is also given by name. "auto" is 16-bit, and has no scales."""
    expect_type(operator, kv_cache_dtype, k)
    if kv_cache_dtype == "auto":
        k_scale = v_scale = None
    return kv_cache(k, v, layout, k_scale, v_scale)


def expect_type(operator: str, kv_cache_dtype: str, cache: Tensor) -> None:
    if _ELEMENT_BYTES.get(kv_cache_dtype) != cache.element_size():
        raise ValueError(
            f"{operator}: kv_cache_dtype is {kv_cache_dtype!r} for a cache of {cache.dtype}, "
            "expected 'auto' for a 16-bit cache, or 'fp8' or 'fp8_e4m3' for an 8-bit one"
        )


def slots(slot_mapping: Tensor) -> Tensor:
    """Widen int32 slots. The native operator judges any other type."""
    return slot_mapping.long() if slot_mapping.dtype == torch.int32 else slot_mapping


def headless(x: Tensor, rank: int) -> Tensor:
    """Drop the dimension that AITER may give MLA's one KV head, from a tensor that should have this rank."""
    return x.squeeze(-2) if x.dim() == rank + 1 else x


def expect_scales(operator: str, per_token: bool, **scales: Tensor | None) -> None:
    """Check a writer's scales. Their shape alone tells the native operator to read or overwrite them."""
    for name, scale in scales.items():
        single = scale is None or scale.numel() == 1
        if single if per_token else not single:
            came = "is None" if scale is None else f"has shape {list(scale.shape)}"
            expected = "a scale for each token and head" if per_token else "one element"
            raise ValueError(f"{operator}: {name} {came}, expected {expected}")


def _scale(scale: Tensor | None, k: Tensor) -> Tensor | None:
    """View per-token scales as [blocks, heads, page]. The native operator judges any other shape."""
    if scale is None or k.dim() != 5:
        return scale
    blocks, heads, _, page, _ = k.shape
    if scale.shape == (heads, blocks * page):
        return scale.view(heads, blocks, page).transpose(0, 1)
    return scale.squeeze(3) if scale.dim() == 4 else scale


def page_table(
    operator: str, starts: Tensor, pages: Tensor, last_page_lens: Tensor | None, page: int, max_length: int
) -> tuple[Tensor, Tensor]:
    """Return the block table and the lengths of sequences whose pages are listed end to end."""
    if starts.dim() != 1 or pages.dim() != 1 or page < 1:
        raise ValueError(
            f"{operator}: kv_indptr has shape {list(starts.shape)} and kv_page_indices {list(pages.shape)} "
            f"for pages of {page}, expected two vectors and pages of 1 or more"
        )
    lengths = starts.diff()
    if page > 1:
        if last_page_lens is None:
            raise ValueError(f"{operator}: kv_last_page_lens is None, expected it for pages of {page}")
        lengths = ((lengths - 1) * page + leading(last_page_lens, len(lengths))).clamp_(min=0)
    width = min((max_length + page - 1) // page, len(pages))
    places = starts[:-1, None] + torch.arange(width, dtype=starts.dtype, device=starts.device)
    return pages[places.clamp_(max=len(pages) - 1)], lengths
