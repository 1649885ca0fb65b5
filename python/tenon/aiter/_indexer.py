"""Which keys a row of the indexer sees, and where they lie in its cache."""

import torch
from torch import Tensor

from tenon._limits import INDEX_SIZE
from tenon.ops._outputs import size


def row_ends(lengths: Tensor, drafts: int, rows: int) -> Tensor:
    """`lengths` has one for each row, or one for each sequence, whose last row sees that many."""
    if lengths.numel() == rows:
        return lengths.flatten()
    behind = torch.arange(1 - drafts, 1, dtype=lengths.dtype, device=lengths.device)
    return (lengths.flatten()[: rows // drafts, None] + behind).flatten().clamp_(min=0)


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor,
    dst_k: Tensor,
    dst_scale: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    preshuffle: bool = False,
) -> None:
    """Copy the sequences' keys, end to end, into codes [N, 128] and scales of 4 bytes. Later rows stay."""
    operator, count, page = "cp_gather_indexer_k_quant_cache", size(dst_k, 0), size(kv_cache, 1)
    for name, tensor, outer, width in (
        ("kv_cache", kv_cache, (size(kv_cache, 0), page), INDEX_SIZE + 4),
        ("dst_k", dst_k, (count,), INDEX_SIZE),
        ("dst_scale", dst_scale, (count,), 4),
    ):
        if tensor.shape[:-1] != outer or size(tensor, -1) * tensor.itemsize != width:
            raise ValueError(
                f"{operator}: {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"expected {list(outer)} rows of {width} bytes"
            )
    if preshuffle and page % 16 != 0:
        raise ValueError(f"{operator}: the page is {page}, expected a multiple of 16 with preshuffle")
    if block_table.dim() != 2 or cu_seq_lens.shape != (len(block_table) + 1,):
        raise ValueError(
            f"{operator}: block_table has shape {list(block_table.shape)} and cu_seq_lens "
            f"{list(cu_seq_lens.shape)}, expected [B, pages] and [B + 1]"
        )
    if block_table.numel() == 0:
        return

    rows = torch.arange(count, dtype=cu_seq_lens.dtype, device=cu_seq_lens.device)
    live = rows < cu_seq_lens[-1]
    sequence = torch.searchsorted(cu_seq_lens[1:], rows, right=True).where(live, 0)
    place = (rows - cu_seq_lens[sequence]).where(live, 0)
    block, token = block_table[sequence, place // page].where(live, 0), place % page
    codes, scales = kv_cache.view(torch.uint8).flatten(1).split([page * INDEX_SIZE, page * 4], 1)
    if preshuffle:
        keys = codes.unflatten(1, (page // 16, -1, 16, 16))[block, token // 16, :, token % 16].flatten(1)
    else:
        keys = codes.unflatten(1, (page, -1))[block, token]
    for out, found in ((dst_k, keys), (dst_scale, scales.unflatten(1, (page, 4))[block, token])):
        out.view(torch.uint8).copy_(found.where(live[:, None], out.view(torch.uint8)))
