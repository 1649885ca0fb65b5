"""Routing without groups, and the expert layer that AITER had until July 2025."""

from torch import Tensor

from tenon import route
from tenon.aiter._arguments import leading, only
from tenon.aiter.fused_moe import fused_moe
from tenon.aiter.ops.enum import ActivationType, QuantType
from tenon.ops._outputs import size


def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    """Pick as many experts as `topk_indices` has columns. Spare columns of the weights are left as they are.

    The last `num_shared_experts` logits take no part. With "sigmoid", theirs follow the k weights.
    """
    shared = num_shared_experts
    if shared > 0 and shared_expert_scoring_func == "":
        gating_output, shared = leading(gating_output, max(size(gating_output, 1) - shared, 0), 1), 0
    if shared > 0:
        only("topk_softmax", "shared_expert_scoring_func", shared_expert_scoring_func, "sigmoid")
    top_k = size(topk_indices, 1)
    route(
        gating_output,
        top_k,
        renormalize=need_renorm,
        shared=shared,
        weights=leading(topk_weights, top_k + shared, 1),
        ids=topk_indices,
        source_rows=token_expert_indices,
    )


def topk_sigmoid(topk_weights: Tensor, topk_indices: Tensor, gating_output: Tensor) -> None:
    """Pick by the sigmoids of the logits, which are also the weights."""
    route(gating_output, size(topk_indices, 1), scoring="sigmoid", weights=topk_weights, ids=topk_indices)


def ck_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    fc1_scale: Tensor | None = None,
    fc2_scale: Tensor | None = None,
    fc1_smooth_scale: Tensor | None = None,
    fc2_smooth_scale: Tensor | None = None,
    block_m: int | None = 32,
    expert_mask: Tensor | None = None,
) -> Tensor:
    """Return `fused_moe` with SiLU, or with GELU if w1 has no gate. Scales make it `per_Token`."""
    only("ck_moe", "fc1_smooth_scale", fc1_smooth_scale, None)
    only("ck_moe", "fc2_smooth_scale", fc2_smooth_scale, None)
    return fused_moe(
        *(hidden_states, w1, w2, topk_weight, topk_ids, expert_mask),
        activation=ActivationType.Gelu if size(w1, 1) == size(w2, 2) else ActivationType.Silu,
        quant_type=QuantType.No if fc1_scale is None else QuantType.per_Token,
        w1_scale=fc1_scale,
        w2_scale=fc2_scale,
    )
