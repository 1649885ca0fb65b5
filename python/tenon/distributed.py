"""Decode context parallelism for MLA, over `torch.distributed`. See docs/distributed.md.

Each rank holds some heads' queries and some positions' cache rows. Nothing here synchronises with the host.
"""

import torch
import torch.distributed as dist
from torch import Tensor

import tenon
from tenon import PageList, Shard
from tenon._autograd import record

__all__ = ["local_lens", "local_slots", "mla_attention", "own_shard"]

_ALIGNMENT = 8  # 16-bit elements: rows that start on 16 bytes suit the kernels' widest loads.


def own_shard(
    global_lens: Tensor | None = None, *, interleave: int = 1, group: dist.ProcessGroup | None = None
) -> Shard:
    """Return this process's part of a cache that is dealt over `group`, by default all processes."""
    return Shard(dist.get_rank(group), dist.get_world_size(group), global_lens, interleave)


def local_lens(global_lens: Tensor, shard: Shard) -> Tensor:
    """Return how many of each sequence's first `global_lens` positions live on the shard."""
    _check("local_lens", shard, global_lens=global_lens)
    run, cycle = shard.interleave, shard.interleave * shard.ranks
    return global_lens // cycle * run + (global_lens % cycle - shard.rank * run).clamp(0, run)


def local_slots(
    positions: Tensor, sequences: Tensor, block_table: Tensor, page_size: int, shard: Shard
) -> Tensor:
    """Return the int64 slot of each token [T], from its global position and its row of the rank's table.

    It is -1 for a token of another rank, for a negative position, and where the table has no page.
    """
    operator = "local_slots"
    _check(operator, shard, positions=positions, sequences=sequences, block_table=block_table)
    if sequences.shape != positions.shape or block_table.dim() != 2:
        raise ValueError(
            f"{operator}: positions, sequences and block_table have shapes {list(positions.shape)}, "
            f"{list(sequences.shape)} and {list(block_table.shape)}, expected [T], [T] and [B, pages]"
        )
    if page_size < 1:
        raise ValueError(f"{operator}: page_size is {page_size}, expected at least 1")
    if block_table.numel() == 0:
        return torch.full_like(positions, -1, dtype=torch.int64)
    index = local_lens(positions.long(), shard)  # A token comes after the rank's earlier ones.
    column = index // page_size
    row = sequences.clamp(0, block_table.shape[0] - 1)
    page = block_table[row, column.clamp(0, block_table.shape[1] - 1)].long()
    ours = (positions >= 0) & (positions // shard.interleave % shard.ranks == shard.rank)
    placed = (row == sequences) & (column < block_table.shape[1]) & (page >= 0)
    return torch.where(ours & placed, page * page_size + index % page_size, -1)


def mla_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    block_table: Tensor | PageList,
    kv_lens: Tensor | None,
    *,
    scale: float,
    shard: Shard,
    group: dist.ProcessGroup | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_query_len: int = 0,
    causal: bool = True,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Return `tenon.mla_attention` of this rank's heads [T, H, L] over the caches of all ranks.

    Every rank of `group` must call it, with the same tokens, number of heads and `q_scale`. The cache, its
    scale, the table and `kv_lens` are the rank's own.
    """
    operator = "distributed.mla_attention"
    rank, ranks, *_ = own_shard(group=group)
    if (shard.rank, shard.ranks) != (rank, ranks):
        raise ValueError(
            f"{operator}: shard is rank {shard.rank} of {shard.ranks}, expected the group's {rank} of {ranks}"
        )
    alike = (q_rope.shape[:-1], q_rope.dtype, q_rope.device) == (
        q_latent.shape[:-1],
        q_latent.dtype,
        q_latent.device,
    )
    if q_latent.dim() != 3 or not alike:
        raise ValueError(
            f"{operator}: q_latent is {_describe(q_latent)} and q_rope {_describe(q_rope)}, "
            "expected [T, H, L] and [T, H, R] of one type and device"
        )
    _, heads, latent = q_latent.shape
    attends_all = out is None and cu_seqlens_q is not None
    if out is None:
        dtype = next((x.dtype for x in (q_latent, cache) if x.dtype.itemsize > 1), torch.bfloat16)
        out = q_latent.new_empty(q_latent.shape, dtype=dtype)
    if out.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"{operator}: the result would be {out.dtype}, expected bf16 or fp16")

    # With heads outermost, each rank's share of both buffers is one run of bytes, and the kernels read and
    # write them through strides.
    queries = _gather_heads(q_latent, q_rope, ranks, group).transpose(0, 1)
    width = (latent + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT
    sent = out.new_empty((ranks * heads, queries.shape[0], width))
    part, sent_lse = _unpack(sent, latent)
    # When one call writes two views of a buffer that differ in type, the compiler loses one of the writes.
    part_lse = sent_lse.new_empty(sent_lse.shape) if torch.compiler.is_compiling() else sent_lse
    result = tenon.mla_attention(
        *(queries[..., :latent], queries[..., latent:], cache, block_table, kv_lens),
        scale=scale,
        cu_seqlens_q=cu_seqlens_q,
        max_query_len=max_query_len,
        causal=causal,
        q_scale=q_scale,
        kv_scale=kv_scale,
        shard=shard,
        out=None if attends_all else part,
        lse=part_lse,
        clear_lse=True,  # A row that is skipped becomes an empty part.
    )
    if attends_all:
        part.copy_(result)
    if part_lse is not sent_lse:
        sent_lse.copy_(part_lse)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received.view(torch.uint8), sent.view(torch.uint8), group=group)
    tenon.merge_parts(*_unpack(received.unflatten(0, (ranks, heads)), latent), out=out, lse=lse)
    if not torch.compiler.is_compiling():  # Autograd does not follow the exchanges.
        record(
            "mla_attention",
            [out] if lse is None else [out, lse],
            (q_latent, q_rope, cache, q_scale, kv_scale),
        )
    return out


def _gather_heads(q_latent: Tensor, q_rope: Tensor, ranks: int, group: dist.ProcessGroup | None) -> Tensor:
    """Return all ranks' queries as [ranks * H, T, L + R]. They travel as bytes, since gloo has no fp8."""
    carrier = torch.uint8 if q_latent.itemsize == 1 else q_latent.dtype
    own = torch.cat([q.transpose(0, 1).view(carrier) for q in (q_latent, q_rope)], -1).view(torch.uint8)
    gathered = own.new_empty((ranks * own.shape[0], *own.shape[1:]))
    dist.all_gather_into_tensor(gathered, own, group=group)
    return gathered.view(q_latent.dtype)


def _unpack(rows: Tensor, latent: int) -> tuple[Tensor, Tensor]:
    """View rows [..., H, T, width] as results [..., T, H, L] and the LSEs [..., H, T] that end them."""
    return rows[..., :latent].transpose(-3, -2), rows.view(torch.float32)[..., -1]


def _describe(x: Tensor) -> str:
    return f"{list(x.shape)} of {x.dtype} on {x.device}"


def _check(operator: str, shard: Shard, **indices: Tensor) -> None:
    if not 0 <= shard.rank < shard.ranks or shard.interleave < 1:
        raise ValueError(
            f"{operator}: shard is rank {shard.rank} of {shard.ranks} with interleave {shard.interleave}, "
            "expected 0 <= rank < ranks and an interleave of at least 1"
        )
    for name, tensor in indices.items():
        if tensor.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{operator}: {name} is {tensor.dtype}, expected int32 or int64")
