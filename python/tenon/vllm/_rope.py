"""Rotary embeddings that look a position up in one table: plain, Llama 3, YaRN, NTK and DeepSeek's."""

import functools

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding, RotaryEmbedding

import tenon
from tenon._limits import MAX_HEAD_SIZE
from tenon.vllm._support import require, require_stock_forward


def matches(layer: nn.Module) -> bool:
    return any("RotaryEmbedding" in kind.__name__ for kind in type(layer).__mro__)


def take(layer: RotaryEmbedding, config: VllmConfig) -> str:
    require_stock_forward(layer, RotaryEmbedding, DeepseekScalingRotaryEmbedding)
    require(layer.dtype in (config.model_config.dtype, torch.float32), f"its table is {layer.dtype}")
    require(layer.head_size <= MAX_HEAD_SIZE, f"its head size is over {MAX_HEAD_SIZE}")
    require(layer.rotary_dim > 0, "it rotates nothing")
    # These passes find only vLLM's own RoPE, and put the attention back end's fused write in its place.
    for name in ("fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache"):
        require(not getattr(config.compilation_config.pass_config, name), f"kept for vLLM's {name} pass")
    layer._forward_method = functools.partial(_forward, layer)
    return "rope"


def rotation(
    positions: Tensor, cos_sin: Tensor, is_neox: bool, offsets: Tensor | None = None
) -> tenon.Rotation:
    """Describe a rotation by vLLM's table, whose rows are [cos | sin]."""
    cos, sin = cos_sin.chunk(2, -1)
    offsets = None if offsets is None else offsets.flatten().long()
    return tenon.Rotation(
        positions.flatten().long(), cos, sin, "neox" if is_neox else "gptj", offsets=offsets
    )


def _forward(
    layer: RotaryEmbedding,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    turn = rotation(positions, layer.cos_sin_cache, layer.is_neox_style, offsets)
    shape = (positions.numel(), -1, layer.head_size)
    q, k = query.view(shape), None if key is None else key.view(shape)
    # As in vLLM, the rotation is in place, unless compiled: there, a write to a slice of QKV costs copies.
    if not torch.compiler.is_compiling():
        tenon.rope(q, k, turn, q_out=q, k_out=k)
        return query, key
    q, k = tenon.rope(q, k, turn)
    return q.view(query.shape), None if key is None or k is None else k.view(key.shape)
