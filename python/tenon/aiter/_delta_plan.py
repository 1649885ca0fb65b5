"""AITER's plan of a prefill's chunks.

Tenon finds its chunks on the device, and reads no plan. This one lists none, and has the fields that vLLM
replaces as it moves a plan to the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class _Layout:
    cu_seqlens: Tensor
    kernel_cu_seqlens: Tensor
    cu_seqlens_version: int | None = None


@dataclass(frozen=True)
class _Grid:
    sequence_ids: Tensor
    chunk_ids: Tensor


@dataclass(frozen=True)
class _Schedule:
    grid: _Grid
    chunk_offsets: Tensor
    kernel_cu_seqlens: Tensor

    @property
    def sequence_ids(self) -> Tensor:
        return self.grid.sequence_ids

    @property
    def chunk_ids(self) -> Tensor:
        return self.grid.chunk_ids


@dataclass(frozen=True)
class PrefillPlan:
    layout: _Layout
    schedule: _Schedule


def build_gated_delta_rule_prefill_metadata(
    seq_lens_cpu: Sequence[int],
    *,
    cu_seqlens: Tensor,
    chunk_size: int = 64,
    num_decodes: int = 0,
    num_decode_tokens: int = 0,
) -> PrefillPlan:
    """Return a plan to pass to `chunk_gated_delta_rule_opt_vk`, which goes by its own `cu_seqlens`."""
    empty = cu_seqlens[:0]
    return PrefillPlan(_Layout(cu_seqlens, cu_seqlens), _Schedule(_Grid(empty, empty), empty, cu_seqlens))
