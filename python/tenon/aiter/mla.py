"""MLA decode. Tenon plans the work itself, so the splits and the plan's buffers are accepted and not used."""

import torch
from torch import Tensor

from tenon import PageList, Shard, mla_attention
from tenon.aiter._arguments import formerly_at, leading, only
from tenon.aiter._fp8 import scale_if_fp8, typed
from tenon.aiter._kv_cache import headless
from tenon.aiter._mla_plan import get_meta_param
from tenon.ops._outputs import size

__all__ = ["get_meta_param", "mla_decode_fwd", "mla_prefill_fwd"]


@formerly_at(8, ("sm_scale", "logit_cap", "num_kv_splits"), lambda x: x is None or isinstance(x, float))
def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Attend q [T, H, L + R] to kv_buffer [pages, page, 1, L + R], and write o [T, H, L].

    Returns o and, with `return_lse`, the LSE [T, H]. A ninth positional argument that is a float or None is
    `sm_scale`, as in 2025.
    """
    operator = "mla_decode_fwd"
    only(operator, "logit_cap", max(logit_cap, 0.0), 0.0)
    only(operator, "nhead_kv", nhead_kv, 1)
    only(operator, "return_logits", return_logits, False)
    if q.dim() != 3 or not 0 < size(o, 2) <= q.shape[2]:
        raise ValueError(
            f"{operator}: q has shape {list(q.shape)} and o {list(o.shape)}, "
            "expected [T, H, L + R] and [T, H, L]"
        )
    # A caller from 2025 leaves page_size at 1, whatever its pages.
    if page_size != 1 and page_size != size(kv_buffer, 1):
        raise ValueError(
            f"{operator}: page_size is {page_size}, expected that of kv_buffer, which is {size(kv_buffer, 1)}"
        )
    batch = size(qo_indptr, 0) - 1
    global_starts = None
    if cp_world_size > 1 and g_kv_indptr is not None:
        global_starts = leading(g_kv_indptr, batch + 1)
        if global_starts.shape != (batch + 1,):
            raise ValueError(
                f"{operator}: g_kv_indptr has shape {list(g_kv_indptr.shape)}, expected [{batch + 1}]"
            )

    q, latent = typed(q), o.shape[2]
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    mla_attention(
        q[..., :latent],
        q[..., latent:],
        typed(headless(kv_buffer, 3)),
        PageList(kv_indices, leading(kv_indptr, batch + 1), leading(kv_last_page_lens, batch)),
        None,
        scale=q.shape[2] ** -0.5 if sm_scale is None else sm_scale,
        cu_seqlens_q=qo_indptr,
        max_query_len=max_seqlen_q,
        causal=causal,
        q_scale=scale_if_fp8(q, q_scale),
        kv_scale=scale_if_fp8(kv_buffer, kv_scale),
        shard=Shard(cp_rank, cp_world_size, global_starts),
        out=o,
        lse=None if lse is None else lse.T,
        clear_lse=True,
    )
    return o, lse


def mla_prefill_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return a causal `mla_decode_fwd`, and its LSE as [T, 1, H, 1]."""
    batch = qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q
    _, lse = mla_decode_fwd(q, kv_buffer, o, *batch, sm_scale=sm_scale, logit_cap=logit_cap, return_lse=True)
    assert lse is not None
    return o, lse[:, None, :, None]
