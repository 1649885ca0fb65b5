"""Softmax attention over a ragged batch.

Query i of a sequence with Lq queries and Lk keys stands at p = i + Lk - Lq. For key j:

    z = scale * q.k;  z = soft_cap * tanh(z / soft_cap);  z -= slope * |p - j|
    j is visible when p - window[0] <= j <= p + window[1]; -1 is no bound, and `causal` sets window[1] = 0
    out = softmax(z, sink) v;  lse = ln(sum exp z + exp sink)

`scale` defaults to 1 / sqrt(D). `alibi_slopes` is fp32 [H] or [B, H] and `sinks` fp32 [H]. A tensor given
as `lse` (fp32 [H, T]) is filled. A row that sees no key gets zeros and an lse of -inf, or its sink.
Lengths and tables are int32. A `max_query_len` of 0 sets no bound. In a caller's `out`, a sequence whose Lq
is outside [min_query_len, max_query_len] is left untouched, as is a token of no sequence. With
`may_skip=False`, or without `out`, the bounds are only hints and every sequence is attended. Without `out`, a
token of no sequence is zero.

q, the keys and the values may be fp8, and their fp32 scales multiply them. `q_scale` is one element, [B, Hk]
or [T, H, 1]. Without `out`, the result has q's type, or else the keys', or if both are fp8 bf16.
"""

from torch import Tensor

from tenon.ops import _core
from tenon.ops._outputs import first_16_bit_type, like, size, with_width
from tenon.ops.cache import KvCache


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    block_table: Tensor | None = None,
    max_query_len: int = 0,
    min_query_len: int = 0,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    may_skip: bool = True,
) -> Tensor:
    """Attend q [T, H, D] to k [Tk, Hk, D] and v [Tk, Hk, Dv], and return [T, H, Dv].

    With `block_table` [B, pages], k and v are [blocks, page, Hk, D] and are read in place. Their scales are
    those of a `KvCache`; packed keys count as one block.
    """
    allocates = out is None
    if out is None:
        out = q.new_empty(size=with_width(q, size(v, -1)), dtype=first_16_bit_type(q, k))
    window_left, window_right = window
    _core.attention(
        out=out, lse=lse, q=q, k=k, v=v, layout="nhd", block_table=block_table, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, min_query_len=min_query_len, max_query_len=max_query_len, scale=scale,
        causal=causal, window_left=window_left, window_right=window_right, soft_cap=soft_cap,
        alibi_slopes=alibi_slopes, sinks=sinks, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
        may_skip=may_skip and not allocates, zero_out=allocates,
    )  # fmt: skip
    return out


def paged_attention(
    q: Tensor,
    cache: KvCache,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_query_len: int = 0,
    min_query_len: int = 0,
    scale: float | None = None,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | None = None,
    out_scale: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    may_skip: bool = True,
) -> Tensor:
    """Attend q [T, H, D] to the first kv_lens[b] tokens of the pages block_table[b]; return [T, H, Dv].

    The lengths include the new tokens. Without `cu_seqlens_q`, each sequence has T / B queries.
    `out_scale` (one fp32 element) divides the result, for an fp8 `out`.
    """
    allocates = out is None
    if out is None:
        dim = -1 if cache.layout in ("nhd", "hnd") else -2
        out = q.new_empty(size=with_width(q, size(cache.v, dim)), dtype=first_16_bit_type(q, cache.k))
    window_left, window_right = window
    _core.attention(
        out=out, lse=lse, q=q, k=cache.k, v=cache.v, layout=cache.layout, k_scale=cache.k_scale,
        v_scale=cache.v_scale, block_table=block_table, cu_seqlens_q=cu_seqlens_q, kv_lens=kv_lens,
        min_query_len=min_query_len, max_query_len=max_query_len, scale=scale, causal=causal,
        window_left=window_left, window_right=window_right, soft_cap=soft_cap, alibi_slopes=alibi_slopes,
        sinks=sinks, q_scale=q_scale, out_scale=out_scale, may_skip=may_skip and not allocates,
        zero_out=allocates and cu_seqlens_q is not None,
    )  # fmt: skip
    return out


def merge_attention(
    a: Tensor,
    lse_a: Tensor,
    b: Tensor,
    lse_b: Tensor,
    *,
    tokens_with_a: int | None = None,
    out_scale: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Join results a and b [T, H, D] over disjoint sets of keys, by their LSEs [H, T].

    A side with an infinite LSE is empty, and so is side a from token `tokens_with_a` on, unless
    that is -1.
    """
    out = like(a, out)
    _core.merge_attention(
        out=out, lse=lse, a=a, lse_a=lse_a, b=b, lse_b=lse_b, out_scale=out_scale, tokens_with_a=tokens_with_a
    )
    return out
