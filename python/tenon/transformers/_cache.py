"""Presents paged sequences as a transformers cache.

An empty `DynamicCache`, whether the caller's or the one that `generate` makes, has its layers replaced in
place. So the object that went in is the one that fills, as with a stock model.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from tenon.transformers._pages import Sequences


class PagedLayer(CacheLayerMixin):
    """A layer of the cache. All share one `Sequences`, so only the first acts on changes to the batch."""

    is_sliding = False
    is_croppable = True
    is_initialized = True
    supports_early_init = False

    def __init__(self, sequences: Sequences, leads: bool) -> None:
        self.sequences = sequences
        self._leads = leads

    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise ValueError(
            "this cache is in Tenon's pages, which only the accelerated model that filled it reads"
        )

    update = lazy_initialization = offload = prefetch = _refuse
    keys = values = property(_refuse)

    @property
    def batch_size(self) -> int:
        return self.sequences.batch

    def get_seq_length(self) -> int:
        return self.sequences.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.sequences.columns + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.sequences.crop(0)

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last -n columns for n <= 0. A positive n is the older form: the number to keep."""
        if self._leads:
            n = int(tokens_to_remove)
            self.sequences.crop(n if n > 0 else max(0, self.sequences.columns + n))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._leads:
            rows = torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices, device="cpu")]
            if rows.dim() != 1 or len(rows) == 0:
                raise ValueError(f"indices select shape {list(rows.shape)}, expected one or more rows")
            self.sequences.select(rows.tolist())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.batch_size, device="cpu").repeat_interleave(repeats))


def sequences_in(cache: Any) -> Sequences | None:
    """Return the sequences that `cache` holds, or None if it is empty. Refuse a cache of another kind."""
    if cache is None:
        return None
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "an offloaded cache" if getattr(cache, "offloading", False) else f"a {type(cache).__name__}"
        raise ValueError(
            f"forward: the cache is {kind}, expected a plain DynamicCache and no cache_implementation: "
            "Tenon pages the cache and captures CUDA graphs itself"
        )
    first = cache.layers[0] if cache.layers else None
    if isinstance(first, PagedLayer):
        return first.sequences if first.sequences.columns else None
    if length := cache.get_seq_length():
        raise ValueError(
            f"forward: the cache holds {length} tokens from a model without Tenon, "
            "expected an empty cache or one that this model filled"
        )
    return None


def adopt(cache: Any, sequences: Sequences) -> None:
    """Make an empty cache hold `sequences`."""
    cache.layers = [PagedLayer(sequences, leads=index == 0) for index in range(sequences.depth)]
    cache.layer_class_to_replicate = None
