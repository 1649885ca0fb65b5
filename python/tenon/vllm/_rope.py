"""Rotary embeddings that look a position up in one table: plain, scaled, DeepSeek's and multimodal."""

import functools

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    MRotaryEmbedding,
    RotaryEmbedding,
)

import tenon
from tenon._limits import MAX_HEAD_SIZE
from tenon.vllm._passes import require_off
from tenon.vllm._support import (
    Site,
    replace_forward,
    require,
    require_cpu_or_enabled,
    require_stock_forward,
    rotation,
)


def owns(layer: nn.Module, site: Site) -> bool:
    return any("RotaryEmbedding" in kind.__name__ for kind in type(layer).__mro__)


def take(layer: RotaryEmbedding, site: Site) -> str:
    config = site.config
    kind = require_stock_forward(layer, RotaryEmbedding, DeepseekScalingRotaryEmbedding, MRotaryEmbedding)
    if kind is MRotaryEmbedding:
        require_cpu_or_enabled("rope")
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
    layer.tenon_rotates = kind is not MRotaryEmbedding
    sections, axes = getattr(layer, "mrope_section", None), None
    if kind is MRotaryEmbedding and sections:
        axes = tenon.section_axes(sections, interleaved=layer.mrope_interleaved)
        axes = axes.to(layer.cos_sin_cache.device)
    layer.register_buffer("tenon_axes", axes, persistent=False)
    return "rope"


def _forward(
    layer: RotaryEmbedding,
    in_place: bool,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    axes = layer.tenon_axes if positions.dim() == 2 else None
    turn = rotation(positions, layer.cos_sin_cache, layer.is_neox_style, offsets, axes)
    shape = (turn.positions.shape[-1], -1, layer.head_size)
    q, k = query.view(shape), None if key is None else key.view(shape)
    # Compiled, a write to a slice of QKV costs copies.
    if in_place or not torch.compiler.is_compiling():
        tenon.rope(q, k, turn, q_out=q, k_out=k)
        return query, key
    q, k = tenon.rope(q, k, turn)
    return q.view(query.shape), None if key is None or k is None else k.view(key.shape)
