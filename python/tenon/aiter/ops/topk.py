"""Routing with a bias or groups, and the indexer's top k. The outputs [T, k] may be slices of buffers."""

import torch
from torch import Tensor

from tenon import route, top_keys
from tenon.aiter._arguments import formerly, leading
from tenon.aiter._indexer import row_ends
from tenon.ops._outputs import size


@formerly(scoring_func="is_softmax", scale_factor="routed_scaling_factor")
def grouped_topk(
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    is_softmax: bool | str = True,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Pick from the `topk_group` groups with the best top score. `is_softmax` may be the function's name."""
    if isinstance(is_softmax, str):
        if is_softmax not in ("softmax", "sigmoid"):
            raise ValueError(f"grouped_topk: scoring_func is {is_softmax!r}, expected 'softmax' or 'sigmoid'")
        is_softmax = is_softmax == "softmax"
    top_k = size(topk_ids, 1)
    route(
        gating_output,
        top_k,
        scoring="softmax" if is_softmax else "sigmoid",
        renormalize=need_renorm,
        scale=routed_scaling_factor,
        groups=num_expert_group,
        kept_groups=topk_group,
        weights=leading(topk_weights, top_k, 1),
        ids=topk_ids,
    )


@formerly(topk_grp="topk_group")
def biased_grouped_topk(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Pick by sigmoid + bias, from the groups whose top two are best. The weights do not include the bias."""
    top_k = size(topk_ids, 1)
    route(
        gating_output,
        top_k,
        scoring="sigmoid",
        bias=correction_bias,
        renormalize=need_renorm,
        scale=routed_scaling_factor,
        groups=num_expert_group,
        kept_groups=topk_group,
        weights=leading(topk_weights, top_k, 1),
        ids=topk_ids,
    )


def topk_gating(
    topk_weights: Tensor,
    topk_indices: Tensor,
    gating_output: Tensor,
    correction_bias: Tensor | None = None,
    need_renorm: bool = True,
    routed_scaling_factor: float = 1.0,
    score_func: str = "sqrtsoftplus",
    num_shared_experts: int = 0,
) -> None:
    """Pick by score + bias, with no groups. The sigmoids of the last `num_shared_experts` logits follow."""
    if score_func not in ("softmax", "sigmoid"):
        raise NotImplementedError(
            f"topk_gating: score_func is {score_func!r}, expected 'softmax' or 'sigmoid'"
        )
    top_k = size(topk_indices, 1)
    route(
        gating_output,
        top_k,
        scoring="softmax" if score_func == "softmax" else "sigmoid",
        bias=None if correction_bias is None or correction_bias.numel() == 0 else correction_bias,
        renormalize=need_renorm,
        scale=routed_scaling_factor,
        shared=num_shared_experts,
        weights=leading(topk_weights, top_k + num_shared_experts, 1),
        ids=topk_indices,
    )


def top_k_per_row_prefill(
    logits: Tensor,
    rowStarts: Tensor,
    rowEnds: Tensor,
    indices: Tensor,
    values: Tensor | None,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
) -> None:
    """The indexer's choice of keys, as rising columns of `logits`, so it is always `stable`.

    `values` gets their logits, and then -inf. The strides are those of `logits`.
    """
    _check_values("top_k_per_row_prefill", values, indices)
    starts, out = leading(rowStarts, numRows), leading(leading(indices, numRows), k, 1)
    top_keys(leading(logits, numRows), leading(rowEnds, numRows), k, starts=starts, out=out)
    out += (out >= 0) * starts[:, None]
    _gather_values(values, logits, out)


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seqLens: Tensor,
    indices: Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
    values: Tensor | None = None,
) -> None:
    """The same for sequences of `next_n` rows each, which start at column 0."""
    _check_values("top_k_per_row_decode", values, indices)
    out = leading(leading(indices, numRows), k, 1)
    top_keys(leading(logits, numRows), row_ends(seqLens, next_n, numRows), k, out=out)
    _gather_values(values, logits, out)


def _check_values(operator: str, values: Tensor | None, indices: Tensor) -> None:
    if values is not None and (values.dtype, values.shape) != (torch.float32, indices.shape):
        raise ValueError(
            f"{operator}: values is {values.dtype} {list(values.shape)}, "
            f"expected torch.float32 {list(indices.shape)}"
        )


def _gather_values(values: Tensor | None, logits: Tensor, columns: Tensor) -> None:
    if values is not None:
        chosen = logits.gather(1, columns.clamp(min=0).long())
        values[: len(columns), : columns.shape[1]] = chosen.where(columns >= 0, -torch.inf)
