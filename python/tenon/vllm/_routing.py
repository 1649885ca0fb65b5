"""The choice of each token's experts. vLLM's router keeps its load balancing and its record of choices."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

import tenon
from tenon.vllm import _shared_expert
from tenon.vllm._releases import check_replacement, find
from tenon.vllm._support import Site, as_rows, require, require_expert_counts

_padding_mask = find("get_moe_padding_mask")

# By name, since each platform has only some of them.
_ROUTERS = ("CPURouter", "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
_EXTRAS = {
    "custom_routing_function": "the model has its own routing function",
    "_hash_indices_table": "it routes by token id",
    "bias_vl": "image tokens have their own bias",
}


def owns(layer: nn.Module, site: Site) -> bool:
    return isinstance(layer, MoERunner)


def take(layer: MoERunner, site: Site) -> str:
    router = layer.router
    require(not layer.is_monolithic, "vLLM's expert kernel does its own routing")
    require(type(router).__name__ in _ROUTERS, f"Tenon has no operator for {type(router).__name__}")
    for name, reason in _EXTRAS.items():
        require(getattr(router, name, None) is None, reason)
    require(router.scoring_func in ("softmax", "sigmoid"), f"it scores by {router.scoring_func}")
    require(not getattr(router, "num_fused_shared_experts", 0), "shared experts are fused with the routed")
    require_expert_counts(router.global_num_experts, router.top_k)

    options = {"scoring": router.scoring_func, "renormalize": router.renormalize}
    grouped = layer.routed_experts.use_grouped_topk and getattr(router, "num_expert_group", None)
    if grouped:
        options |= _groups(router)
    if grouped or getattr(router, "e_score_correction_bias", None) is not None:  # vLLM scales only these.
        options["scale"] = router.routed_scaling_factor
    route = functools.partial(_route, router, options, _may_skip_padding(layer))
    check_replacement(route, router._compute_routing)
    joins = _shared_expert.can_join(layer, site)
    if joins:
        options["scale"] = options.get("scale", 1.0) * _shared_expert.join(layer)
    router._compute_routing = route
    detail = f"route ({router.scoring_func}{', in groups' if grouped else ''})"
    return f"{detail}; the shared expert runs with the routed" if joins else detail


def _groups(router: Any) -> dict[str, int]:
    groups, kept = router.num_expert_group, router.topk_group
    size, rest = divmod(router.global_num_experts, groups)
    require(size > 1 and rest == 0, f"vLLM ignores its {groups} groups")
    require(0 < kept <= groups and router.top_k <= kept * size, f"it cannot choose from {kept} of its groups")
    return {"groups": groups, "kept_groups": kept}


def _may_skip_padding(layer: MoERunner) -> bool:
    """Tenon's experts take the id -1. vLLM's are sure to only where its own router would give it."""
    if any(kind.__name__ == "TenonMoeMethod" for kind in type(layer.routed_experts.quant_method).__mro__):
        return True
    return bool(getattr(layer.router, "masks_padding", getattr(layer.router, "skip_padding", False)))


def _route(
    router: Any,
    options: dict[str, Any],
    skips_padding: bool,
    hidden_states: Tensor,
    router_logits: Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    bias = getattr(router, "e_score_correction_bias", None)
    tokens = router_logits.shape[0]
    padding = _padding_mask(tokens) if skips_padding else None
    if padding is not None and padding.shape[0] != tokens:  # Other ranks' tokens have joined this one's.
        padding = None
    return tenon.route(as_rows(router_logits), router.top_k, bias=bias, padding=padding, **options)
