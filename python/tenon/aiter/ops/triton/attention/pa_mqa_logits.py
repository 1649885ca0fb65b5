"""The indexer's logits over its paged cache."""

import torch
from torch import Tensor

from tenon import IndexKeys, index_logits
from tenon.aiter._fp8 import typed
from tenon.aiter._indexer import row_ends


def deepgemm_fp8_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    out_logits: Tensor,
    context_lens: Tensor,
    kv_indices: Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,
    WavePerEU: int = 2,
) -> None:
    """`q_fp8` is [B, n, J, 128] and the cache [blocks, page, 1, 132]. The last three are not needed."""
    q = typed(q_fp8).flatten(0, 1)
    keys = IndexKeys(typed(kv_cache).flatten(2), kv_indices[: q_fp8.shape[0]], shuffled=Preshuffle)
    out = out_logits[: q.shape[0], :max_model_len]
    if q_fp8.shape[1] > 1:  # A caller may read each draft's row as far as the last one's goes.
        out.fill_(-torch.inf)
    index_logits(q, weights[: q.shape[0]], keys, row_ends(context_lens, q_fp8.shape[1], q.shape[0]), out=out)
