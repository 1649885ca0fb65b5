"""How AITER's decode calls of the indexer say which keys a row sees."""

import torch
from torch import Tensor


def row_ends(lengths: Tensor, drafts: int, rows: int) -> Tensor:
    """`lengths` has one for each row, or one for each sequence, whose last row sees that many."""
    if lengths.numel() == rows:
        return lengths.flatten()
    behind = torch.arange(1 - drafts, 1, dtype=lengths.dtype, device=lengths.device)
    return (lengths.flatten()[: rows // drafts, None] + behind).flatten().clamp_(min=0)
