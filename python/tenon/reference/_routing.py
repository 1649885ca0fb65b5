"""The choice of experts, and their lists of tokens."""

import math
from typing import Literal

import torch
from torch import Tensor

from tenon.ops.routing import Sorted

_TOKEN_BITS = 24
_LARGEST = torch.finfo(torch.float32).max


def _finite(x: Tensor) -> Tensor:
    return x.double().nan_to_num(-_LARGEST, _LARGEST, -_LARGEST)


def _best(keys: Tensor, count: int) -> Tensor:
    """Return the columns of each row's largest keys, best first, with ties to the lower."""
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :count]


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
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the weights [T, top_k + shared] and the int32 ids [T, top_k]."""
    routed, always = _finite(logits).split([logits.shape[1] - shared, shared], 1)
    scores = routed.softmax(1) if scoring == "softmax" else routed.sigmoid()
    # Logits are in the order of their scores, and never round to a tie.
    keys = (routed if bias is None else scores + _finite(bias)).unflatten(1, (groups, -1))
    group_keys = keys.topk(1 if bias is None else min(keys.shape[2], 2)).values.sum(2)
    dropped = torch.ones_like(group_keys, dtype=torch.bool).scatter(1, _best(group_keys, kept_groups), False)
    ids = _best(keys.masked_fill(dropped[..., None], -math.inf).flatten(1), top_k)
    weights = scores.gather(1, ids)
    if renormalize:
        chosen = routed.gather(1, ids)  # Their scores may underflow, and their ratios do not.
        logs = chosen if scoring == "softmax" else torch.nn.functional.logsigmoid(chosen)
        weights = logs.softmax(1) * (weights.any(1) | (chosen.amax(1) > -_LARGEST))[:, None]
    weights = torch.cat([weights * scale, always.sigmoid()], 1)
    if padding is not None:
        weights[padding.bool()], ids[padding.bool()] = 0, -1
    return weights, ids.int()


def local_ids(ids: Tensor, experts: int, expert_mask: Tensor | None, live_tokens: Tensor | None) -> Tensor:
    """Return the ids of the live tokens as numbers of `experts` local experts, and -1 for those skipped."""
    ids = ids[: None if live_tokens is None else max(int(live_tokens), 0)].long()
    if expert_mask is not None:
        kept = expert_mask != 0
        numbers = torch.where(kept, kept.cumsum(0) - 1, -1)
        ids = numbers[ids.clamp(0, len(kept) - 1)].masked_fill((ids < 0) | (ids >= len(kept)), -1)
    return ids.masked_fill((ids < 0) | (ids >= experts), -1)


def pairs_by_expert(local: Tensor) -> list[tuple[int, Tensor, Tensor]]:
    """Return each expert that some token chose, with those tokens and the columns that name it."""
    experts, order = local.flatten().sort(stable=True)
    present, counts = experts.unique_consecutive(return_counts=True)
    runs = zip(present.tolist(), order.split(counts.tolist()), strict=True)
    return [(e, run // local.shape[1], run % local.shape[1]) for e, run in runs if e >= 0]


def sort_experts(
    weights: Tensor,
    ids: Tensor,
    experts: int,
    *,
    block: int = 32,
    expert_mask: Tensor | None = None,
    live_tokens: Tensor | None = None,
) -> Sorted:
    """Return the lists in their stored types, cut to the length that is in use."""
    local = local_ids(ids, experts, expert_mask, live_tokens)
    lists = pairs_by_expert(local)
    owners = [e for e, t, _ in lists for _ in range(0, len(t), block)]
    pairs = ids.new_full((len(owners) * block,), ids.shape[1] << _TOKEN_BITS | len(ids))
    pair_weights = weights.new_zeros(len(pairs))
    first = 0
    for _, t, j in lists:
        pairs[first : first + len(t)] = j << _TOKEN_BITS | t
        pair_weights[first : first + len(t)] = weights[t, j]
        first += len(t) + -len(t) % block
    return Sorted(pairs, pair_weights, ids.new_tensor(owners), ids.new_tensor([len(pairs), len(local)]))
