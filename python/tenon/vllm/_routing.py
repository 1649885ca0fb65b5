"""The choice of each token's experts. vLLM's router keeps its load balancing and its record of choices."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

import tenon
from tenon.vllm._support import as_rows, require, require_expert_counts

# By name, since each platform has only some of them.
_ROUTERS = ("CPURouter", "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
_EXTRAS = {
    "custom_routing_function": "the model has its own routing function",
    "_hash_indices_table": "it routes by token id",
    "bias_vl": "image tokens have their own bias",
}


def matches(layer: nn.Module) -> bool:
    return isinstance(layer, MoERunner)


def take(layer: MoERunner, config: VllmConfig) -> str:
    router = layer.router
    require(not layer.is_monolithic, "vLLM's expert kernel does its own routing")
    require(type(router).__name__ in _ROUTERS, f"Tenon has no operator for {type(router).__name__}")
    for name, reason in _EXTRAS.items():
        require(getattr(router, name, None) is None, reason)
    require(router.scoring_func in ("softmax", "sigmoid"), f"it scores by {router.scoring_func}")
    require(not getattr(router, "num_fused_shared_experts", 0), "shared experts are fused with the routed")
    require(not getattr(router, "skip_padding", False), "it marks padding tokens")
    require_expert_counts(router.global_num_experts, router.top_k)

    options = {"scoring": router.scoring_func, "renormalize": router.renormalize}
    grouped = layer.routed_experts.use_grouped_topk and getattr(router, "num_expert_group", None)
    if grouped:
        options |= {"groups": router.num_expert_group, "kept_groups": router.topk_group}
    if grouped or getattr(router, "e_score_correction_bias", None) is not None:  # vLLM scales only these.
        options["scale"] = router.routed_scaling_factor
    router._compute_routing = functools.partial(_route, router, options)
    return f"route ({router.scoring_func}{', in groups' if grouped else ''})"


def _route(
    router: Any,
    options: dict[str, Any],
    hidden_states: Tensor,
    router_logits: Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    bias = getattr(router, "e_score_correction_bias", None)
    return tenon.route(as_rows(router_logits), router.top_k, bias=bias, **options)
