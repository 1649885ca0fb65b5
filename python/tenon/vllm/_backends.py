"""Puts Tenon first in the platform's choice of an attention back end, for each layer that it can serve."""

from typing import Any

from torch import nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from tenon._limits import MAX_HEAD_SIZE, MAX_LATENT, MAX_ROPE
from tenon.vllm._attention import TenonAttentionBackend
from tenon.vllm._mla import TenonMlaBackend, TenonMlaPrefill
from tenon.vllm._support import FP8_CACHE_TYPES, Declined, require, require_family

# Why Tenon was passed over, by a layer's head size and kind of attention.
_reasons: dict[tuple[int, str], str] = {}


def register() -> None:
    for backend in (TenonAttentionBackend, TenonMlaBackend):
        register_backend(backend.get_name(), _path(backend))
    choose = current_platform.get_attn_backend_cls

    def choose_tenon_first(selected: Any, attn_selector_config: AttentionSelectorConfig, **rest: Any) -> str:
        needs = attn_selector_config
        try:
            return _path(_backend_for(selected, needs))
        except Declined as reason:
            _reasons[needs.head_size, needs.attn_type] = str(reason)
        return str(choose(selected, attn_selector_config=needs, **rest))

    current_platform.get_attn_backend_cls = choose_tenon_first


def is_attention(layer: nn.Module) -> bool:
    return isinstance(layer, Attention)


def is_mla(layer: nn.Module) -> bool:
    """Some models have an MLA layer of their own, which still lets the platform choose its back end."""
    return isinstance(layer, MLAAttention) or getattr(layer, "attn_backend", None) is TenonMlaBackend


def take_attention(layer: Attention, config: VllmConfig) -> str:
    _require_chosen(layer, TenonAttentionBackend, layer.attn_type)
    return "paged_attention, write_cache"


def take_mla(layer: MLAAttention, config: VllmConfig) -> str:
    _require_chosen(layer, TenonMlaBackend, AttentionType.DECODER)
    settings = config.attention_config
    if not isinstance(layer, MLAAttention):
        return "mla_attention; the model has its own prefill"
    if settings.mla_prefill_backend is not None or settings.use_prefill_query_quantization:
        return "mla_attention, write_mla_cache; vLLM's prefill was asked for"
    dimensions = (layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim)
    layer.prefill_backend = TenonMlaPrefill(layer.num_heads, layer.scale, *dimensions, config)
    return "mla_attention, write_mla_cache, varlen_attention"


def _backend_for(selected: Any, needs: AttentionSelectorConfig) -> type:
    config = get_current_vllm_config()
    require_family("mla" if needs.use_mla else "attention", config)
    if selected is not None:
        raise Declined(f"{selected.name} was asked for")
    backend = TenonMlaBackend if needs.use_mla else TenonAttentionBackend
    problems = backend.validate_configuration(device_capability=None, **needs._asdict())
    require(not problems, ", ".join(problems))
    cache_types = (None, "auto", str(needs.dtype).removeprefix("torch."), *FP8_CACHE_TYPES)
    require(needs.kv_cache_dtype in cache_types, f"its cache is {needs.kv_cache_dtype}, unlike the model")
    if needs.use_mla:
        _require_mla_sizes(config.model_config.hf_text_config)
    return backend


def _require_mla_sizes(model: Any) -> None:
    names = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    latent, rope, plain, value = (getattr(model, name, 0) for name in names)
    require(latent <= MAX_LATENT and rope <= MAX_ROPE, f"its rows are over {MAX_LATENT} + {MAX_ROPE}")
    require(max(plain + rope, value) <= MAX_HEAD_SIZE, f"its heads are over {MAX_HEAD_SIZE}")


def _require_chosen(layer: Any, backend: type, attn_type: str) -> None:
    reason = _reasons.get((layer.head_size, attn_type), "the model names its own back end")
    require(issubclass(layer.attn_backend, backend), reason)


def _path(backend: type) -> str:
    return f"{backend.__module__}.{backend.__name__}"
