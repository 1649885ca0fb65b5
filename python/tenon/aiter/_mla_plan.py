"""AITER's calls that plan an MLA decode.

Tenon balances the work inside `mla_decode_fwd`, on the device, and reads no plan. These give callers small
tensors of the right ranks and types to pass along.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from tenon.aiter._arguments import only
from tenon.aiter._fp8 import device_fp8

_MAX_LATENT = 512


class ShapeSupport(NamedTuple):
    """`native` says that the heads need no padding."""

    supported: bool
    native: bool


def get_mla_decode_shape_support(
    num_heads: int,
    max_seqlen_q: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    *,
    v_head_dim: int = 512,
    return_lse: bool = False,
    causal: bool = True,
) -> ShapeSupport:
    """Say whether `mla_decode_fwd` takes a shape. It takes any number of heads and queries."""
    narrow = (torch.uint8, device_fp8())
    wide = {dtype for dtype in (q_dtype, kv_dtype) if dtype not in narrow}
    takes_types = wide <= {torch.bfloat16} or wide == {torch.float16}
    supported = takes_types and num_heads > 0 and max_seqlen_q > 0 and 0 < v_head_dim <= _MAX_LATENT
    return ShapeSupport(supported, supported)


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
    """Return the shape and type of each of the plan's buffers, in the order of `mla_decode_fwd`."""
    if batch_size < 0:
        raise ValueError(f"get_mla_metadata_info_v1: batch_size is {batch_size}, expected 0 or more")
    return (
        ((2,), torch.uint64),  # work_meta_data
        ((2,), torch.int32),  # work_indptr
        ((batch_size, 8), torch.int32),  # work_info_set
        ((batch_size + 1,), torch.int32),  # reduce_indptr
        ((batch_size, 2), torch.int32),  # reduce_final_map
        ((batch_size,), torch.int32),  # reduce_partial_map
    )


def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor,
    seqlens_kv_indptr: Tensor,
    kv_last_page_lens: Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: Tensor,
    work_info_set: Tensor,
    work_indptr: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    is_cp_round_robin: bool = False,
    mla_version: int = 0,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Write a plan with no entries: both running sums are zero, so the other buffers mean nothing."""
    operator = "get_mla_metadata_v1"
    only(operator, "num_heads_k", num_heads_k, 1)
    only(operator, "topk", topk, -1)
    only(operator, "mla_version", mla_version, 0)
    torch._foreach_zero_([work_indptr, reduce_indptr])  # One launch, as in AITER


def get_meta_param(
    num_kv_splits: int | None,
    bs: int,
    total_kv: int,
    nhead: int,
    max_seqlen_q: int,
    dtype: torch.dtype,
    tg_factor: int = 1,
    ignore_total_kv: int = 0,
) -> tuple[int, Tensor]:
    """Return a number of splits, and its running sum over the batch, on the GPU if there is one."""
    # Given one split, vLLM spends a launch on making a plan of two.
    splits = 2 if num_kv_splits is None else num_kv_splits
    if splits < 1 or bs < 0:
        raise ValueError(
            f"get_meta_param: num_kv_splits is {splits} and bs {bs}, expected at least 1 and at least 0"
        )
    device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
    return splits, _multiples(splits, bs + 1, device)


@functools.lru_cache(maxsize=1024)  # vLLM asks in every layer.
def _multiples(step: int, count: int, device: str) -> Tensor:
    return torch.arange(0, count * step, step, dtype=torch.int32, device=device)
