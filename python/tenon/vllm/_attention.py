"""The attention back end: prefill, decode and cache writes, on vLLM's packed cache."""

import dataclasses
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import _encode_layer_name
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

import tenon
from tenon._limits import MAX_HEAD_SIZE
from tenon.vllm import _cache_write, _selector  # noqa: F401  (The first defines operators.)
from tenon.vllm._passes import has_fusion_pass, is_on, require_off
from tenon.vllm._releases import check_overrides, check_replacement
from tenon.vllm._support import CACHE_TYPES, FP8_CACHE_TYPES, Site, require, rotation

# The options of vLLM's layer that Tenon computes, or that do not concern a back end.
_OPTIONS = {
    *("num_heads", "head_size", "head_size_v", "num_kv_heads", "scale", "alibi_slopes", "logits_soft_cap"),
    *("per_layer_sliding_window", "sinks", "attn_type", "kv_sharing_target_layer_name"),
    *(
        "cache_config",
        "quant_config",
        "prefix",
        "attn_backend",
        "use_mm_prefix",
        "mm_prefix_clamp_sliding_window",
    ),
}


def register() -> None:
    check_overrides(TenonAttentionBackend, TenonMetadataBuilder, TenonAttentionImpl)
    _selector.register("attention", TenonAttentionBackend, _check_model, Attention, _OPTIONS)


def _check_model(config: VllmConfig) -> None:
    require(not config.model_config.is_diffusion, "its batches mix causal and non-causal requests")
    require_off(config, "fuse_attn_quant")


def owns(layer: nn.Module, site: Site) -> bool:
    return isinstance(layer, Attention)


def take(layer: Attention, site: Site) -> str:
    """The layer chose its back end as it was built."""
    _selector.require_chosen(layer, TenonAttentionBackend)
    if layer.impl.slopes is not None:  # Sleep keeps a layer's buffers, and may discard its other tensors.
        layer.register_buffer("tenon_slopes", layer.impl.slopes, persistent=False)
    if _may_write_in_graph(layer, site.config):
        forward = functools.partial(_write_and_attend, layer)
        check_replacement(forward, layer.forward)
        layer.forward = forward
    return "paged_attention, write_cache"


def _may_write_in_graph(layer: Attention, config: VllmConfig) -> bool:
    """vLLM's own fusions look for its own write."""
    return (
        has_fusion_pass(config)
        and not (is_on("fuse_rope_kvcache", config) or is_on("fuse_qk_norm_rope_kvcache", config))
        and type(layer).forward is Attention.forward
        and type(layer.impl) is TenonAttentionImpl
        and not (layer.use_direct_call or layer.attn_backend.forward_includes_kv_cache_update)
        and layer.kv_sharing_target_layer_name is None
    )


def _write_and_attend(
    layer: Attention,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    output_shape: torch.Size | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention reads only the cache, so the write is the one reader of the keys, as the pass needs."""
    name, written = _encode_layer_name(layer.layer_name), query.new_empty(1)
    if key is not None and value is not None:
        k, v = (
            key.view(-1, layer.num_kv_heads, layer.head_size),
            value.view(-1, layer.num_kv_heads, layer.head_size_v),
        )
        torch.ops.tenon_vllm.write_cache(written, k, v, name)
    q = query.view(-1, layer.num_heads, layer.head_size)
    out = q.new_empty((q.shape[0], layer.num_heads, layer.head_size_v), dtype=output_dtype)
    torch.ops.vllm.unified_attention_with_output(q, written, written, out, name)
    return out.view(-1, layer.num_heads * layer.head_size_v if output_shape is None else output_shape[-1])


class TenonAttentionBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = list(CACHE_TYPES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "TENON"

    @staticmethod
    def get_impl_cls() -> type:
        return TenonAttentionImpl

    @staticmethod
    def get_builder_cls() -> type:
        return TenonMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_SIZE

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True


@dataclasses.dataclass
class TenonMetadata:
    """One step's batch. The tensors are vLLM's own buffers, so a captured graph sees each step's values."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    causal: bool


class TenonMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A graph of a mixed step is replayed with other queries than it was captured with.
        self._bound_holds = vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.FULL

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> TenonMetadata:
        batch = common_attn_metadata
        if not isinstance(batch.causal, bool):
            raise NotImplementedError(
                "Tenon's attention cannot mix causal and non-causal requests in a batch"
            )
        return TenonMetadata(
            batch.num_actual_tokens,
            batch.max_query_len if self._bound_holds else 0,
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.causal,
        )

    def update_draft_decode_metadata(self, metadata: TenonMetadata) -> None:
        """Nothing is derived from vLLM's buffers: the kernels plan on the device."""


class TenonAttentionImpl(AttentionImpl):
    """Queries stay in the model's type, and so does the result, whatever the cache holds."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        if isinstance(sinks, nn.Parameter):  # Loaders now widen it, so there is no copy to keep up to date.
            sinks.data = sinks.data.float()
        self.sinks = sinks
        self.slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._reach = -1 if sliding_window is None else sliding_window - 1
        self._soft_cap = logits_soft_cap or 0.0
        self._fp8 = current_platform.fp8_dtype() if kv_cache_dtype in FP8_CACHE_TYPES else None

    def cache_view(self, layer: Attention, kv_cache: Tensor) -> tenon.KvCache:
        """View [blocks, heads, page, K | V]. vLLM keeps fp8 as bytes."""
        if self._fp8 is None:
            return tenon.KvCache(kv_cache[..., : self.head_size], kv_cache[..., self.head_size :], "hnd")
        k, v = kv_cache.view(self._fp8).tensor_split([self.head_size], -1)
        return tenon.KvCache(k, v, "hnd", layer._k_scale, layer._v_scale)

    def forward(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: TenonMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Tenon's attention back end does not quantise its result")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        tokens = attn_metadata.num_actual_tokens
        tenon.paged_attention(
            query[:tokens],
            self.cache_view(layer, kv_cache),
            attn_metadata.block_table,
            attn_metadata.seq_lens,
            cu_seqlens_q=attn_metadata.query_start_loc,
            max_query_len=attn_metadata.max_query_len,
            scale=self.scale,
            causal=attn_metadata.causal,
            window=(self._reach, 0 if attn_metadata.causal else self._reach),
            soft_cap=self._soft_cap,
            alibi_slopes=self.slopes,
            sinks=None if self.sinks is None else self.sinks.float(),
            out=output[:tokens],
        )
        return output

    def do_kv_cache_update(
        self, layer: Attention, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tenon.write_cache(key, value, self.cache_view(layer, kv_cache), slot_mapping)

    def fused_rope_kvcache_supported(self) -> bool:
        return True

    def do_rope_and_kv_cache_update(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        positions: Tensor,
        cos_sin_cache: Tensor,
        is_neox: bool,
        kv_cache: Tensor,
        layer_slot_mapping: Tensor,
        query_out: Tensor | None = None,
        key_out: Tensor | None = None,
    ) -> None:
        """Rotate the query and key, by default in place, and write the cache, in one launch."""
        tenon.rope_and_cache(
            *(query, key, value, rotation(positions, cos_sin_cache, is_neox)),
            *(self.cache_view(layer, kv_cache), layer_slot_mapping),
            q_out=query if query_out is None else query_out,
            k_out=key if key_out is None else key_out,
        )

    def fused_qk_norm_rope_kvcache_supported(self) -> bool:
        return True

    def do_qk_norm_rope_kvcache_update(
        self,
        layer: Attention,
        qkv: Tensor,
        q_out: Tensor,
        k_out: Tensor,
        positions: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        rms_norm_eps: float,
        cos_sin_cache: Tensor,
        is_neox: bool,
        kv_cache: Tensor,
        layer_slot_mapping: Tensor,
        q_out_fp8: Tensor | None = None,
        q_scale: Tensor | None = None,
        v_norm: bool = False,
    ) -> None:
        """The same from a packed QKV matrix, with each query and key head normalised first.

        `v_norm`, which has no weight, and `q_out_fp8` take a launch each.
        """
        qk_heads = self.num_heads + self.num_kv_heads
        qk, v = qkv.tensor_split([qk_heads * self.head_size], -1)
        q, k = qk.unflatten(-1, (qk_heads, -1)).tensor_split([self.num_heads], 1)
        v = v.unflatten(-1, (self.num_kv_heads, -1))
        tenon.rope_and_cache(
            *(q, k, tenon.rms_norm(v, None, rms_norm_eps) if v_norm else v),
            *(
                rotation(positions, cos_sin_cache, is_neox),
                self.cache_view(layer, kv_cache),
                layer_slot_mapping,
            ),
            q_norm_weight=q_weight,
            k_norm_weight=k_weight,
            norm_eps=rms_norm_eps,
            q_out=q_out.view(q.shape),
            k_out=k_out.view(k.shape),
        )
        if q_out_fp8 is not None and q_scale is not None:
            scheme = tenon.Scheme(q_out_fp8.dtype, "tensor", static_scale=q_scale)
            tenon.quantize(q_out.flatten(1), scheme, out=tenon.Quantized(q_out_fp8.flatten(1), q_scale))
