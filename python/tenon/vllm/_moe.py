"""Decides, as vLLM builds an expert layer, whether Tenon runs it.

It must be then: vLLM's methods choose a kernel in their constructors, and fail if the platform has none.
"""

from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts

from tenon.vllm import _paired_rows
from tenon.vllm._moe_formats import format_of
from tenon.vllm._moe_method import PlainMoeMethod, TenonMoeMethod
from tenon.vllm._packed import Parts
from tenon.vllm._packed_moe import PackedMoeMethod
from tenon.vllm._releases import Declined, check_overrides, check_replacement, declining_drift
from tenon.vllm._support import (
    Site,
    require,
    require_expert_counts,
    require_family,
    require_half,
    sigmoid_gate,
)


def register() -> None:
    """Wrap the base class's choice. Replacing the class would miss the models that subclass it."""
    check_overrides(PlainMoeMethod, PackedMoeMethod)
    choose = RoutedExperts._get_quant_method

    def choose_tenon_first(
        layer: RoutedExperts, prefix: str, quant_config: Any, moe_config: FusedMoEConfig
    ) -> Any:
        try:
            with declining_drift():
                return _method_for(layer, quant_config, moe_config)
        except Declined as reason:
            layer.tenon_declined = str(reason)
        try:
            return choose(layer, prefix, quant_config, moe_config)
        except Exception as error:
            error.add_note(f"Tenon left {prefix} to vLLM: {layer.tenon_declined}")
            raise

    check_replacement(choose_tenon_first, choose)
    RoutedExperts._get_quant_method = choose_tenon_first


def owns(layer: nn.Module, site: Site) -> bool:
    return isinstance(layer, RoutedExperts)


def take(layer: RoutedExperts, site: Site) -> str:
    if not isinstance(layer.quant_method, TenonMoeMethod):
        raise Declined(getattr(layer, "tenon_declined", f"the model has its own {type(layer).__name__}"))
    # As a buffer, the mask keeps its address through a reload and its values through sleep.
    mask = None if layer.expert_map is None else (layer.expert_map >= 0).int()
    layer.register_buffer("tenon_expert_mask", mask, persistent=False)
    if isinstance(layer.quant_method, PackedMoeMethod):
        return f"packed_moe ({layer.quant_method.label})"
    if layer.quant_method.paired_rows:
        _paired_rows.hide_from_loaders(layer, site.model)
    return f"moe ({layer.quant_method.label})"


def _method_for(layer: RoutedExperts, quant_config: Any, moe: FusedMoEConfig) -> TenonMoeMethod:
    require_family("moe", get_current_vllm_config())
    for name in ("_get_quant_method", "forward_modular"):
        stock = getattr(type(layer), name) is getattr(RoutedExperts, name)
        require(stock, f"{type(layer).__name__} has its own kernels")
    require_half(layer.params_dtype, "the layer")
    require(moe.moe_backend == "auto", f"{moe.moe_backend} was asked for")
    require(not moe.is_lora_enabled, "LoRA is on")
    require(not moe.moe_parallel_config.use_all2all_kernels, "its tokens travel through all-to-all kernels")
    require(not moe.moe_parallel_config.enable_eplb, "experts move between ranks")
    require(not layer.expert_map_manager.num_fused_shared_experts, "shared experts are fused with the routed")
    require_expert_counts(moe.num_experts, moe.experts_per_token)

    activation, stored = _activation(moe), format_of(layer, quant_config)
    paired_rows = moe.activation.value == "swigluoai"
    if isinstance(stored, Parts):
        return PackedMoeMethod(moe, stored, activation, paired_rows)
    return PlainMoeMethod(moe, stored, activation, paired_rows)


def _activation(moe: FusedMoEConfig) -> dict[str, Any]:
    match name := moe.activation.value:
        case "silu":
            return {"activation": name, "limit": moe.swiglu_limit or 0.0}
        case "gelu" | "gelu_tanh":
            return {"activation": name}
        case "swigluoai":
            return {"activation": "swiglu", "limit": 7.0}
        case "swigluoai_uninterleave":
            gate = sigmoid_gate(moe.swiglu_alpha or 1.0, moe.swiglu_beta or 0.0)
            return {"activation": gate, "limit": moe.swiglu_limit or 0.0}
        case "situ":
            linear_beta = moe.activation_situ_linear_beta or 0.0
            return {"activation": name, "beta": moe.activation_situ_beta, "linear_beta": linear_beta}
        case _:
            raise Declined(f"Tenon's experts have no {name} activation")
