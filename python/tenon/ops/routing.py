"""The choice of experts for each token, and the list of tokens for each expert."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tenon._limits import MAX_EXPERTS, MAX_TOP_K
from tenon.ops import _core
from tenon.ops._outputs import require_between, size

_MAX_BLOCK = 1 << 16
_TOKENS = 1 << 24


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
    groups: int = 1,
    kept_groups: int = 1,
    shared: int = 0,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
    source_rows: Tensor | None = None,
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the fp32 weights and int32 ids, [T, top_k], of each row's best experts by score + bias.

    They come best first, and ties go to the lower index. A weight is the score without the bias, over the sum
    of the k if `renormalize`, times `scale`. Only the best `kept_groups` of `groups` equal runs of experts
    take part; a run's score is its largest, or with a bias the sum of its two largest score + bias. The last
    `shared` logits take no part, and their sigmoids are further columns of the weights. If given,
    `source_rows` gets j * T + t. A token that `padding` (bool or uint8 [T]) marks gets ids of -1 and weights
    of 0.
    """
    if ids is not None and size(ids, -1) != top_k:
        raise ValueError(f"route: ids has shape {list(ids.shape)}, expected top_k = {top_k} columns")
    if ids is None:
        require_between("route", "top_k", top_k, 1, MAX_TOP_K)
        ids = logits.new_empty(size=(size(logits, 0), top_k), dtype=torch.int32)
    if weights is None:
        require_between("route", "shared", shared, 0, MAX_TOP_K)
        weights = logits.new_empty(size=(size(logits, 0), top_k + shared), dtype=torch.float32)
    if padding is not None and padding.dtype == torch.bool:
        padding = padding.view(torch.uint8)
    _core.route(
        weights=weights, ids=ids, logits=logits, bias=bias, scoring=scoring, renormalize=renormalize,
        scale=scale, groups=groups, kept_groups=kept_groups, shared=shared, source_rows=source_rows,
        padding=padding,
    )  # fmt: skip
    return weights, ids


class Sorted(NamedTuple):
    """`totals` holds the length of `pairs` and `weights` that is in use, and the live tokens."""

    pairs: Tensor
    weights: Tensor
    block_experts: Tensor
    totals: Tensor


def empty_lists(ids: Tensor, length: int, blocks: int) -> Sorted:
    """Return outputs for sorting ids [T, k] that hold only padding, in blocks of expert -1."""
    # The core refuses sizes that these bits cannot hold.
    padding = min(size(ids, 1), MAX_TOP_K) * _TOKENS + size(ids, 0) % _TOKENS
    return Sorted(
        ids.new_full((length,), padding, dtype=torch.int32),
        ids.new_zeros(length, dtype=torch.float32),
        ids.new_full((blocks,), -1, dtype=torch.int32),
        ids.new_empty(2, dtype=torch.int32),
    )


def sort_experts(
    weights: Tensor,
    ids: Tensor,
    experts: int,
    *,
    block: int = 32,
    expert_mask: Tensor | None = None,
    live_tokens: Tensor | None = None,
    out: Sorted | None = None,
) -> Sorted:
    """List the pairs (token t, column j) of ids [T, k] by expert and then by token, each as j << 24 | t.

    An expert's list is padded to a multiple of `block` with k << 24 | T and a weight of 0. More padding
    follows the last list, in blocks of expert -1; a caller's `out` is left as it is there. `expert_mask` and
    `live_tokens` are as for `moe`.
    """
    if out is None:
        require_between("sort_experts", "experts", experts, 1, MAX_EXPERTS)
        require_between("sort_experts", "block", block, 1, _MAX_BLOCK)
        length = ids.numel() + experts * (block - 1)
        out = empty_lists(ids, length, length // block)
    _core.sort_experts(
        pairs=out.pairs, pair_weights=out.weights, block_experts=out.block_experts, totals=out.totals,
        ids=ids, weights=weights, experts=experts, block=block, expert_mask=expert_mask,
        live_tokens=live_tokens,
    )  # fmt: skip
    return out
