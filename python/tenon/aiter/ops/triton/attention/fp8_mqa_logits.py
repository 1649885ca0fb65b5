"""The indexer's logits over packed keys."""

import torch
from torch import Tensor

from tenon import IndexKeys, index_logits
from tenon.aiter._fp8 import typed


def fp8_mqa_logits(
    Q: Tensor,
    KV: Tensor,
    kv_scales: Tensor,
    weights: Tensor,
    cu_starts: Tensor,
    cu_ends: Tensor,
    clean_logits: bool = True,
) -> Tensor:
    """Return [T, N]. Outside a token's keys it is -inf, whatever `clean_logits` says."""
    out = weights.new_full((Q.shape[0], KV.shape[0]), -torch.inf)
    keys = IndexKeys(typed(KV), scales=kv_scales.flatten())
    return index_logits(typed(Q), weights, keys, cu_ends, starts=cu_starts, out=out)
