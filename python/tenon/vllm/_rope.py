"""Rotary embeddings that look a position up in one table: plain, Llama 3, YaRN, NTK and DeepSeek's."""

import functools

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding, RotaryEmbedding

import tenon
from tenon._limits import MAX_HEAD_SIZE
from tenon.vllm._passes import require_off
from tenon.vllm._support import Site, replace_forward, require, require_stock_forward, rotation


def owns(layer: nn.Module, site: Site) -> bool:
    return any("RotaryEmbedding" in kind.__name__ for kind in type(layer).__mro__)


def take(layer: RotaryEmbedding, site: Site) -> str:
    config = site.config
    require_stock_forward(layer, RotaryEmbedding, DeepseekScalingRotaryEmbedding)
    require(layer.dtype in (config.model_config.dtype, torch.float32), f"its table is {layer.dtype}")
    require(layer.head_size <= MAX_HEAD_SIZE, f"its head size is over {MAX_HEAD_SIZE}")
    require(layer.rotary_dim > 0, "it rotates nothing")
    if config.model_config.use_mla:
        require_off(config, "fuse_rope_kvcache_cat_mla")
    else:
        require_off(config, "fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache", "enable_qk_norm_rope_fusion")
    # Where vLLM's own layer promises to rotate in place, a caller may discard the result.
    promised = layer.enabled() and getattr(layer, "rope_is_inplace", True)
    replace_forward(layer, functools.partial(_forward, layer, promised))
    layer.tenon_rotates = True
    return "rope"


def _forward(
    layer: RotaryEmbedding,
    in_place: bool,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    turn = rotation(positions, layer.cos_sin_cache, layer.is_neox_style, offsets)
    shape = (positions.numel(), -1, layer.head_size)
    q, k = query.view(shape), None if key is None else key.view(shape)
    # Compiled, a write to a slice of QKV costs copies.
    if in_place or not torch.compiler.is_compiling():
        tenon.rope(q, k, turn, q_out=q, k_out=k)
        return query, key
    q, k = tenon.rope(q, k, turn)
    return q.view(query.shape), None if key is None or k is None else k.view(key.shape)
