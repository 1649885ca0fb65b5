"""Routing for `moe_gemm_a16w4`. The native expert layer sorts for itself, so pairs stay in token order."""

from typing import NamedTuple

import torch
from torch import Tensor

from tenon import route
from tenon.aiter._arguments import only


class RoutingData(NamedTuple):
    """`gate_scal` [T * k] holds the weights of `topk_ids` [T, k]."""

    gate_scal: Tensor
    topk_ids: Tensor
    n_expts_tot: int
    n_expts_act: int


def routing(
    logits: Tensor,
    n_expts_act: int,
    *,
    score_mode: str | None = None,
    sm_first: bool = False,
    bias: Tensor | None = None,
    renorm: bool = True,
    routed_scaling_factor: float = 1.0,
    use_grouped_topk: bool = False,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    expert_group: Tensor | None = None,
) -> tuple[RoutingData, Tensor, Tensor]:
    """Return the choices, and the two orders of the pairs, which are both the identity.

    With no `score_mode`, as in AITER, only `sm_first` counts: the weights are a softmax over all the logits
    if it is set, and otherwise over the chosen ones.
    """
    if score_mode is None:
        weights, ids = route(logits, n_expts_act, renormalize=not sm_first)
    else:
        only("routing", "score_mode", score_mode, "sigmoid")
        groups, kept = 1, 1
        if use_grouped_topk and num_expert_group != 1:
            only("routing", "expert_group", expert_group, None)
            if num_expert_group is None or topk_group is None:
                name = "num_expert_group" if num_expert_group is None else "topk_group"
                raise ValueError(f"routing: {name} is None, expected a count with use_grouped_topk")
            groups, kept = num_expert_group, topk_group
        weights, ids = route(
            logits, n_expts_act, scoring="sigmoid", bias=bias, renormalize=renorm,
            scale=routed_scaling_factor, groups=groups, kept_groups=kept,
        )  # fmt: skip
    order = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
    return RoutingData(weights.flatten(), ids, logits.shape[1], n_expts_act), order, order
