"""The paged KV cache. Slot s is token s % page of block s // page."""

from typing import Literal, NamedTuple

from torch import Tensor

from tenon.ops import _core

CacheLayout = Literal["nhd", "hnd", "classic", "shuffled"]


class KvCache(NamedTuple):
    """Views of a paged cache, in the activations' type or fp8. An element stands for element * scale.

    With x elements in 16 bytes, the layouts are:

    - "nhd": k and v [blocks, page, heads, D]
    - "hnd": k and v [blocks, heads, page, D]; vLLM's packed cache is `KvCache(*kv.chunk(2, -1), "hnd")`
    - "classic": k [blocks, heads, D/x, page, x] and v [blocks, heads, D, page]
    - "shuffled": k as "classic" and v [blocks, heads, page/x, D, x]

    A scale is fp32: one element for the whole cache, or [blocks, heads, page] for a scale per token and
    head of an fp8 cache, which the writers then compute.
    """

    k: Tensor
    v: Tensor
    layout: CacheLayout = "nhd"
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


def write_cache(k: Tensor, v: Tensor, cache: KvCache, slots: Tensor) -> None:
    """Store token t of k and v [T, heads, D] at slots[t] (int64). A slot outside the cache is skipped."""
    _core.write_cache(
        k=k, v=v, k_cache=cache.k, v_cache=cache.v, layout=cache.layout, k_scale=cache.k_scale,
        v_scale=cache.v_scale, slots=slots,
    )  # fmt: skip
