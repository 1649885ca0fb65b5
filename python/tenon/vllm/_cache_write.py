"""Cache writes as operators inside vLLM's compiled graphs, where they can join RoPE in one launch.

vLLM's own write ends a graph. These find their layer's cache as it does, by name. The first two also name a
dummy, `written`, that attention then reads, so that the compiler keeps them and their order.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

import tenon
from tenon.vllm._support import rotation

_library = torch.library.Library("tenon_vllm", "FRAGMENT")


def write_cache(written: Tensor, k: Tensor, v: Tensor, layer_name: LayerNameType) -> None:
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    if slots is not None:  # Or vLLM is measuring memory, and has no cache yet.
        tenon.write_cache(k, v, layer.impl.cache_view(layer, kv_cache), slots)


def rope_and_cache(
    written: Tensor,
    q_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    style: str,
    width: int,
    tail: bool,
    offsets: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    norm_eps: float,
    axes: Tensor | None,
    layer_name: LayerNameType,
) -> None:
    """What `tenon.fusion` makes of `tenon.rope` and `write_cache`, with the names of their arguments."""
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    turn = tenon.Rotation(
        positions, cos, sin, "neox" if style == "neox" else "gptj", width, tail, offsets, axes
    )
    options: dict[str, Any] = {"q_norm_weight": q_norm_weight, "norm_eps": norm_eps, "q_out": q_out}
    if slots is None:
        tenon.rope(q, None, turn, **options)
        return
    cache = layer.impl.cache_view(layer, kv_cache)
    tenon.rope_and_cache(q, k, v, turn, cache, slots, k_norm_weight=k_norm_weight, **options)


def mla_rope_and_cache(
    queries: Tensor,
    latents: Tensor,
    kv_latent: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    is_neox: bool,
    layer_name: LayerNameType,
) -> None:
    """Rotate the end of each query head and of each row of `latents`, and write the cache.

    They come whole, because a compiled write to a slice costs copies.
    """
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    q = queries.unflatten(1, (layer.num_heads, -1))[..., layer.qk_nope_head_dim :]
    k = latents[:, None, -layer.qk_rope_head_dim :]
    turn = rotation(positions, cos_sin, is_neox)
    if slots is None or kv_cache.numel() == 0:
        tenon.rope(q, k, turn, q_out=q, k_out=k)
        return
    cache = layer.impl.cache_view(layer, kv_cache)
    tenon.rope_and_cache(q, k, kv_latent[:, None], turn, cache, slots.flatten(), q_out=q, k_out=k)


for _operator, _written in (
    (write_cache, ["written"]),
    (rope_and_cache, ["written", "q_out"]),
    (mla_rope_and_cache, ["queries", "latents"]),
):
    direct_register_custom_op(_operator.__name__, _operator, _written, lambda *_, **__: None, _library)
