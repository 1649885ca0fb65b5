"""MLA decode as vLLM calls it on gfx950 for fewer than 16 heads."""

import torch
from torch import Tensor

from tenon import PageList, mla_attention
from tenon.aiter._arguments import leading, only
from tenon.aiter._fp8 import typed
from tenon.ops._outputs import size


def mla_gluon(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    o: Tensor,
    page_table: Tensor,
    seq_info: Tensor,
    sm_scale: float,
    k_pe: Tensor | None = None,
    kv_pe_offset: int = 512,
    use_2d_view: bool = True,
    kv_scale: float = 1.0,
    min_kv_seq_len: int = 1,
    return_lse: bool = False,
    has_pe: bool = True,
    attn_sink: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attend queries [B, H, *] or [B, Lq, H, *] to kv_c [slots, L + R]; return o and the LSE [B, Lq, H].

    With `use_2d_view`, `page_table` is [B, slots] and `seq_info` the lengths. Without, they are one list of
    slots and each sequence's start in it.
    """
    operator = "mla_gluon"
    only(operator, "k_pe", k_pe, None)
    only(operator, "kv_pe_offset", kv_pe_offset, size(q_nope, -1))
    only(operator, "has_pe", has_pe, True)
    only(operator, "attn_sink", attn_sink, None)
    batch, heads = size(q_nope, 0), size(q_nope, -2)
    starts = leading(seq_info, batch + 1)
    out = o.view(-1, *o.shape[-2:])
    lse = o.new_empty(out.shape[:2], dtype=torch.float32) if return_lse else None
    scaled = kv_c.element_size() == 1 and kv_scale != 1
    mla_attention(
        *(q_nope.flatten(0, -3), q_pe.flatten(0, -3), typed(kv_c).unsqueeze(1)),
        page_table if use_2d_view else PageList(page_table, starts, starts.new_ones(batch)),
        seq_info if use_2d_view else None,
        scale=sm_scale,
        kv_scale=o.new_full((1,), kv_scale, dtype=torch.float32) if scaled else None,
        out=out,
        lse=None if lse is None else lse.T,
    )
    return o, None if lse is None else lse.view(batch, -1, heads)
