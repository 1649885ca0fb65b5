"""The steps round MLA's attention on Tenon's operators: RoPE with the cache write, W_UK and W_UV.

They replace two of vLLM's methods, and only for a plain layer. Context parallelism, LoRA, sparse attention
and the vendors' own batched products all live in those methods, and keep them.
"""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.utils.torch_utils import _encode_layer_name

import tenon
from tenon.vllm import _cache_write  # noqa: F401  (It defines the operator.)
from tenon.vllm._passes import is_on
from tenon.vllm._releases import check_replacement
from tenon.vllm._support import Site

# Tokens times heads. On an H200, cuBLAS's larger tiles make up for its slower start beyond this.
_MOST_ROWS = 512
_LAYER_EXTRAS = (
    *("hisparse_cache", "kv_sharing_target_layer_name", "q_pad_num_heads", "use_direct_call", "use_pcp"),
    *("is_amx_bmm_enabled", "is_aiter_triton_fp4_bmm_enabled", "is_aiter_triton_fp8_bmm_enabled"),
)
_WRAPPER_EXTRAS = ("indexer", "g_proj", "fuse_qkv_rmsnorm", "dcp_q_replicate")


def take(layer: MLAAttention, site: Site) -> list[str]:
    """Return the operators that the layer now has beside attention."""
    config = site.config
    own_pass = is_on("fuse_rope_kvcache_cat_mla", config)
    writes = [] if own_pass else ["write_mla_cache"]
    is_plain = type(layer) is MLAAttention and not any(getattr(layer, name, None) for name in _LAYER_EXTRAS)
    if (
        not is_plain
        or own_pass
        or config.lora_config
        or config.parallel_config.decode_context_parallel_size > 1
    ):
        return writes
    wrapper = next((each for each in site.model.modules() if getattr(each, "mla_attn", None) is layer), None)
    if wrapper is not None and _is_plain(wrapper):
        forward = functools.partial(_project_and_attend, wrapper)
        check_replacement(forward, wrapper.forward)
        wrapper.forward, writes = forward, ["rope_and_cache"]
    layer.forward_impl = functools.partial(_attend, layer)
    return [*writes, "batched_linear"]


def _is_plain(wrapper: Any) -> bool:
    if type(wrapper) is not MultiHeadLatentAttentionWrapper:
        return False
    rope, layer = wrapper.rotary_emb, wrapper.mla_attn
    return (
        getattr(rope, "tenon_rotates", False)
        and rope.head_size == layer.qk_rope_head_dim
        and getattr(layer, "writes_kv_cache", True)
        and not any(getattr(wrapper, name, None) for name in _WRAPPER_EXTRAS)
    )


def _project_and_attend(
    wrapper: Any,
    positions: Tensor,
    hidden_states: Tensor,
    llama_4_scaling: Tensor | None = None,
    skip_o_proj: bool = False,
) -> Tensor:
    layer, rope = wrapper.mla_attn, wrapper.rotary_emb
    q_rank = wrapper.q_lora_rank or 0
    latents = (wrapper.fused_qkv_a_proj if q_rank else wrapper.kv_a_proj_with_mqa)(hidden_states)[0]
    kv_latent = wrapper.kv_a_layernorm(latents[:, q_rank : q_rank + layer.kv_lora_rank])
    if q_rank:
        queries = wrapper.q_b_proj(wrapper.q_a_layernorm(latents[:, :q_rank]))[0]
    else:
        queries = wrapper.q_proj(hidden_states)[0]

    name = _encode_layer_name(layer.layer_name)
    torch.ops.tenon_vllm.mla_rope_and_cache(
        queries, latents, kv_latent, positions, rope.cos_sin_cache, rope.is_neox_style, name
    )
    q = queries.unflatten(1, (layer.num_heads, -1))
    if llama_4_scaling is not None:
        q *= llama_4_scaling
    out = q.new_empty((q.shape[0], layer.num_heads * layer.v_head_dim))
    k_rope = latents[:, None, q_rank + layer.kv_lora_rank :]
    torch.ops.vllm.unified_mla_attention_with_output(q, kv_latent, k_rope, out, name)
    return out if skip_o_proj else cast(Tensor, wrapper.o_proj(out)[0])


def _attend(
    layer: Any,
    q: Tensor,
    kv_latent: Tensor,
    k_rope: Tensor,
    kv_cache: Tensor,
    batch: Any,
    output: Tensor,
    **extras: Any,
) -> Tensor:
    """A batch of few decodes. Its queries stay in 16 bits, whatever the cache holds."""
    tokens = 0 if batch is None or batch.num_prefills > 0 else batch.num_decode_tokens
    if not 0 < tokens * layer.num_heads <= _MOST_ROWS or any(extra is not None for extra in extras.values()):
        MLAAttention.forward_impl(layer, q, kv_latent, k_rope, kv_cache, batch, output, **extras)
        return output
    attend_absorbed(layer, q[:tokens], kv_cache, batch, output[:tokens])
    return output


def attend_absorbed(layer: Any, q: Tensor, kv_cache: Tensor, batch: Any, output: Tensor) -> None:
    """W_UK, attention and W_UV, for a step's decodes."""
    q_plain, q_rope = q.tensor_split([layer.qk_nope_head_dim], -1)
    q_latent = q.new_empty((*q.shape[:2], layer.kv_lora_rank))
    _project_heads(q_plain, layer.W_UK_T, q_latent)
    attended, _ = layer.impl.forward_mqa((q_latent, q_rope), layer.impl.typed(kv_cache), batch, layer)
    _project_heads(attended, layer.W_UV, output.view(*q.shape[:2], -1))


def _project_heads(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """x is [T, H, K] and `weight` [H, K, N]."""
    if len(x) * len(weight) <= _MOST_ROWS:
        tenon.batched_linear(x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))
    else:
        torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
