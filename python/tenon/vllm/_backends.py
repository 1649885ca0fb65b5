"""Puts Tenon first in the platform's choice of an attention back end, for each layer that it can serve."""

from typing import Any

from torch import nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from tenon.vllm._attention import TenonAttentionBackend
from tenon.vllm._support import Declined, require, require_family

# Why Tenon was passed over, by a layer's head size, cache type and kind of attention.
_reasons: dict[tuple[int, str, str], str] = {}


def register() -> None:
    register_backend(TenonAttentionBackend.get_name(), _path(TenonAttentionBackend))
    choose = current_platform.get_attn_backend_cls

    def choose_tenon_first(selected: Any, attn_selector_config: AttentionSelectorConfig, **rest: Any) -> str:
        needs = attn_selector_config
        try:
            return _path(_backend_for(selected, needs))
        except Declined as reason:
            _reasons[needs.head_size, needs.kv_cache_dtype, needs.attn_type] = str(reason)
        return str(choose(selected, attn_selector_config=needs, **rest))

    current_platform.get_attn_backend_cls = choose_tenon_first


def is_attention(layer: nn.Module) -> bool:
    return isinstance(layer, Attention)


def take_attention(layer: Attention, config: VllmConfig) -> str:
    _require_chosen(layer, TenonAttentionBackend, layer.attn_type)
    return "paged_attention, write_cache"


def _backend_for(selected: Any, needs: AttentionSelectorConfig) -> type:
    backend = TenonAttentionBackend
    require_family("attention", get_current_vllm_config())
    if selected is not None:
        raise Declined(f"{selected.name} was asked for")
    problems = backend.validate_configuration(device_capability=None, **needs._asdict())
    require(not problems, ", ".join(problems))
    return backend


def _require_chosen(layer: Any, backend: type, attn_type: str) -> None:
    reason = _reasons.get((layer.head_size, layer.kv_cache_dtype, attn_type))
    require(issubclass(layer.attn_backend, backend), reason or "the model names its own back end")


def _path(backend: type) -> str:
    return f"{backend.__module__}.{backend.__name__}"
