"""Kimi's own MLA layer, which has no RoPE and may have an output gate, wholly on Tenon's operators."""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.attention import get_attention_context

import tenon
from tenon.vllm._mla_layer import attend_absorbed
from tenon.vllm._releases import check_replacement
from tenon.vllm._support import require, require_timed_or_enabled


def take(layer: Any, config: VllmConfig) -> list[str]:
    """Return the operators that the layer now has beside attention."""
    kind = type(layer)
    require(
        (kind.__module__, kind.__name__) == ("vllm.models.kimi_k3.nvidia.mla", "MultiHeadLatentAttention"),
        f"Tenon does not know {kind.__name__}",
    )
    require_timed_or_enabled("mla")
    require(layer.rotary_emb is None and layer.gemm_rs_ar is None, "it rotates, or its product also reduces")
    require(
        layer.dcp_world_size == 1 and not (config.lora_config or config.kv_transfer_config),
        "it has context parallelism, LoRA or a connector",
    )
    forward = functools.partial(_project_and_attend, layer)
    check_replacement(forward, layer.forward)
    layer.forward = forward
    return ["write_mla_cache", "batched_linear", *(["output_gate"] if layer.use_output_gate else [])]


def _project_and_attend(layer: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    q_rank = layer.q_lora_rank or 0
    first = (layer.fused_qkv_a_g_proj or layer.fused_qkv_a_proj) if q_rank else layer.kv_a_proj_with_mqa
    rope_start = q_rank + layer.kv_lora_rank
    edges = [q_rank, rope_start, rope_start + layer.qk_rope_head_dim]
    q_latent, kv_latent, k_rope, gate = first(hidden_states)[0].tensor_split(edges, 1)
    if q_rank:
        q_latent, kv_latent = _both_norms(layer, q_latent, kv_latent)
        q = layer.q_b_proj(q_latent)[0]
    else:
        q, kv_latent = layer.q_proj(hidden_states)[0], layer.kv_a_layernorm(kv_latent)

    out = q.new_empty((len(q), layer.num_local_heads * layer.v_head_dim))
    _attend_outside_graphs(
        layer.layer_name, q.unflatten(1, (layer.num_local_heads, -1)), kv_latent, k_rope[:, None], out
    )
    if layer.use_output_gate:
        tenon.output_gate(out, gate if q_rank else layer.g_proj(hidden_states)[0], out=out)
    return cast(Tensor, layer.o_proj(out)[0])


def _both_norms(layer: Any, q_latent: Tensor, kv_latent: Tensor) -> tuple[Tensor, Tensor]:
    q_out, kv_out, eps = torch.empty_like(q_latent), torch.empty_like(kv_latent), layer.rms_norm_eps
    second = tenon.SecondNorm(kv_latent, layer.kv_a_layernorm.weight, kv_out, eps)
    tenon.rms_norm_quantize(q_latent, layer.q_a_layernorm.weight, None, eps, second=second, normed=q_out)
    return q_out, kv_out


def _attend(name: str, q: Tensor, kv_latent: Tensor, k_rope: Tensor, out: Tensor) -> None:
    batch, layer, cache, slots = get_attention_context(name)
    if batch is None:  # vLLM is measuring memory, and has no cache yet.
        out.zero_()
        return
    impl, decodes = layer.impl, batch.num_decode_tokens
    impl.do_kv_cache_update(kv_latent, k_rope, cache, slots, layer.kv_cache_dtype, layer._k_scale)
    if batch.num_prefills:
        rows = (x[decodes : batch.num_actual_tokens] for x in (q, kv_latent, k_rope))
        impl.forward_mha(
            *rows, impl.typed(cache), batch, layer._k_scale, out[decodes : batch.num_actual_tokens]
        )
    if decodes:
        attend_absorbed(layer, q[:decodes], cache, batch, out[:decodes])


_attend_outside_graphs = eager_break_during_capture(_attend)
