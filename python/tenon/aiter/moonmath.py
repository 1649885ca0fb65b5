"""The MLA calls of the package `moonmath_amd`, which vLLM uses beside AITER. Their LSEs are in base 2."""

import math

import torch
from torch import Tensor

from tenon import PageList, Shard, merge_parts, mla_attention
from tenon.aiter._arguments import leading
from tenon.aiter._fp8 import typed
from tenon.aiter._scales import matrix
from tenon.ops._outputs import size

_LN_2 = math.log(2)


def mla_decode_a16w8(
    q_lat: Tensor,
    q_pe: Tensor,
    kv_pool: Tensor,
    o_lat: Tensor,
    seq_lens: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    scale: float,
    kv_scale: float,
    lse: Tensor | None = None,
    glen: Tensor | None = None,
    cp_rank: int = 0,
    cp_world: int = 1,
) -> None:
    """Attend 16-bit queries, equally many a sequence, to an fp8 pool [slots, 1, L + R]. `lse` is [T, H].

    With several ranks, `seq_lens` and the indices are this rank's, and `glen` holds the global lengths.
    """
    batch = size(kv_indptr, 0) - 1
    mla_attention(
        q_lat,
        q_pe,
        typed(matrix("mla_decode_a16w8", "kv_pool", kv_pool).unsqueeze(-2)),
        PageList(kv_indices, kv_indptr),
        leading(seq_lens, batch),
        scale=scale,
        kv_scale=None if kv_scale == 1 else q_lat.new_full((1,), kv_scale, dtype=torch.float32),
        shard=Shard(cp_rank, cp_world, None if glen is None else leading(glen, batch)),
        out=o_lat,
        lse=None if lse is None else _heads_first(lse),
    )
    if lse is not None:
        lse.div_(_LN_2)


def mla_dcp_lse_merge_ranks(
    parts_in: Tensor, lse_in: Tensor, out: Tensor, lse_out: Tensor | None = None
) -> None:
    """Join the ranks' results [W, T, H, L] by their LSEs [W, T, H]."""
    merge_parts(
        parts_in,
        _heads_first(lse_in * _LN_2),
        out=out,
        lse=None if lse_out is None else _heads_first(lse_out),
    )
    if lse_out is not None:
        lse_out.div_(_LN_2)


def _heads_first(lse: Tensor) -> Tensor:
    return lse.mT if lse.dim() > 1 else lse
