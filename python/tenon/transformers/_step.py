"""What all the layers share during one pass over a batch of packed tokens."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import tenon

_Value = TypeVar("_Value")


class Batch(NamedTuple):
    """The sequences, as the attention operators take them."""

    block_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor | None = None  # None: one token for each sequence
    max_query_len: int = 0


@dataclasses.dataclass(slots=True)
class Step:
    """The T tokens' place in their sequences and in the cache, and scratch memory for the layers.

    Every layer gets the same scratch tensors and views, so only the first pays for making them.
    """

    hidden: Tensor  # [T, hidden]; the residual stream, which the layers update in place
    rotation: tenon.Rotation
    offsets: Tensor  # [T]; how many real tokens come before each in its sequence
    slots: Tensor
    batch: Batch
    spans: list[range] | None = None  # Each sequence's offsets. In a decode step the host does not know them.
    _shared: dict[object, Any] = dataclasses.field(default_factory=dict)
    _matrices: dict[object, Tensor] = dataclasses.field(default_factory=dict)
    _views: dict[object, tuple[Tensor, ...]] = dataclasses.field(default_factory=dict)
    _quantized: dict[object, tenon.Quantized] = dataclasses.field(default_factory=dict)

    def shared(self, key: object, make: Callable[["Step"], _Value]) -> _Value:
        """Return `make(self)`, which only the first layer that asks for this key works out."""
        if key not in self._shared:
            self._shared[key] = make(self)
        value: _Value = self._shared[key]
        return value

    def scratch(self, name: str, width: int) -> Tensor:
        """Return the matrix [T, width] of this name."""
        matrix = self._matrices.get((name, width))
        if matrix is None:
            matrix = self._matrices[name, width] = self.hidden.new_empty((self.hidden.shape[0], width))
        return matrix

    def scratch_quantized(self, width: int, scheme: tenon.Scheme) -> tenon.Quantized:
        """Return codes [T, width] and their scales. The next product must use them up."""
        key = (width, scheme.dtype, scheme.group)
        quantized = self._quantized.get(key)
        if quantized is None:
            rows, group = self.hidden.shape[0], scheme.group
            groups = -(-width // group) if isinstance(group, int) else 1
            codes = self.hidden.new_empty((rows, width), dtype=scheme.dtype)
            scales = self.hidden.new_empty((1,) if group == "tensor" else (rows, groups), dtype=torch.float32)
            quantized = self._quantized[key] = tenon.Quantized(codes, scales)
        return quantized

    def scratch_heads(self, name: str, size: int, counts: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Return a matrix [T, sum(counts) * size], then a view [T, count, size] of it for each count."""
        views = self._views.get((name, size, counts))
        if views is None:
            matrix = self.scratch(name, sum(counts) * size)
            parts = matrix.unflatten(1, (sum(counts), size)).split_with_sizes(counts, 1)
            views = self._views[name, size, counts] = (matrix, *parts)
        return views
