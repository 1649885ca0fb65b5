"""MLA over a list of cache slots for each query token."""

import torch
from torch import Tensor

from tenon import sparse_mla_attention
from tenon._limits import MAX_CHOSEN_KEYS
from tenon.aiter._arguments import leading, none_of, only
from tenon.aiter._fp8 import typed
from tenon.aiter._kv_cache import headless, page_table
from tenon.aiter.mla import mla_decode_fwd
from tenon.ops._outputs import first_16_bit_type, size

_TOKENS_AT_A_TIME = 1024  # Bounds the table of indices at 64 MiB.


def sparse_mla_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    softmax_scale: float,
    *,
    kv_scale: Tensor | None = None,
    kv_lora_rank: int = 512,
    qk_rope_head_dim: int = 64,
    has_invalid: bool = False,
    dot_precision: str | None = None,
    q_scale: Tensor | None = None,
    out: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indptr: Tensor | None = None,
    extra_indices: Tensor | None = None,
    inv_rope_positions: Tensor | None = None,
    inv_rope_cos_sin_cache: Tensor | None = None,
    out_mxfp8: tuple[Tensor, Tensor] | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attend q[t], [H, L + R], to the slots kv_indices[kv_indptr[t] : kv_indptr[t + 1]].

    The cache is [blocks, page, L + R] in 16 bits or fp8, or has the 656-byte rows of `fp8_ds_mla`. Returns
    [T, H, L] and, with `return_lse`, the LSE [T, H].
    """
    operator = "sparse_mla_fwd"
    none_of(
        operator, attn_sink=attn_sink, extra_kv=extra_kv, extra_indptr=extra_indptr,
        extra_indices=extra_indices, inv_rope_positions=inv_rope_positions,
        inv_rope_cos_sin_cache=inv_rope_cos_sin_cache, out_mxfp8=out_mxfp8,
    )  # fmt: skip
    tokens, width = size(q, 0), kv_lora_rank + qk_rope_head_dim
    if q.shape[2:] != (width,) or size(kv_indptr, 0) <= tokens:
        raise ValueError(
            f"{operator}: q has shape {list(q.shape)} and kv_indptr {list(kv_indptr.shape)}, "
            f"expected [T, H, {width}] and [T + 1]"
        )
    shape, cache = (*q.shape[:2], kv_lora_rank), typed(headless(kv_buffer, 3))
    if out is None:
        out = q.new_empty(shape, dtype=first_16_bit_type(q, cache))
    elif leading(out, kv_lora_rank, 2).shape != shape:
        raise ValueError(f"{operator}: out has shape {list(out.shape)}, expected {list(shape)}")
    result, starts = leading(out, kv_lora_rank, 2), kv_indptr[: tokens + 1].int()

    is_scaled = size(cache, -1) != width
    is_flat = size(cache, 1) == 1 or cache.is_contiguous()
    if is_flat and not is_scaled and not has_invalid:  # Then the lists are those of pages of one token.
        rows = torch.arange(tokens + 1, dtype=torch.int32, device=q.device)
        _, lse = mla_decode_fwd(
            q, cache.view(-1, 1, width), result, rows, starts, kv_indices, rows.new_ones(tokens), 1,
            sm_scale=softmax_scale, q_scale=q_scale, kv_scale=kv_scale, return_lse=return_lse,
        )  # fmt: skip
        return out, lse
    if is_scaled:
        only(operator, "kv_scale for fp8_ds_mla", kv_scale, None)
    elif cache.itemsize == 1:
        only(operator, "has_invalid for a plain fp8 cache", has_invalid, False)

    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    for first in range(0, tokens, _TOKENS_AT_A_TIME):
        part, own = slice(first, first + _TOKENS_AT_A_TIME), starts[first : first + _TOKENS_AT_A_TIME + 1]
        indices, counts = page_table(operator, own, kv_indices, None, 1, MAX_CHOSEN_KEYS)
        sparse_mla_attention(
            q[part, :, :kv_lora_rank], q[part, :, kv_lora_rank:], cache, indices, scale=softmax_scale,
            counts=counts, out=result[part], lse=None if lse is None else lse[part].T,
        )  # fmt: skip
    return out, lse
