"""The attention back end: prefill, decode and cache writes, on vLLM's packed cache."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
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
from tenon.vllm._rope import rotation
from tenon.vllm._support import CACHE_TYPES, FP8_CACHE_TYPES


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
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # A graph fixes max_query_len.

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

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
            batch.max_query_len,
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.causal,
        )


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
        self.sinks = sinks
        self._fp32_sinks: Tensor | None = None
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._reach = -1 if sliding_window is None else sliding_window - 1
        self._soft_cap = logits_soft_cap or 0.0
        self._fp8 = current_platform.fp8_dtype() if kv_cache_dtype in FP8_CACHE_TYPES else None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self._fp32_sinks = None if self.sinks is None else self.sinks.detach().float()

    def _cache(self, layer: Attention, kv_cache: Tensor) -> tenon.KvCache:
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
            self._cache(layer, kv_cache),
            attn_metadata.block_table,
            attn_metadata.seq_lens,
            cu_seqlens_q=attn_metadata.query_start_loc,
            max_query_len=attn_metadata.max_query_len,
            scale=self.scale,
            causal=attn_metadata.causal,
            window=(self._reach, 0 if attn_metadata.causal else self._reach),
            soft_cap=self._soft_cap,
            alibi_slopes=self._slopes,
            sinks=self._fp32_sinks,
            out=output[:tokens],
        )
        return output

    def do_kv_cache_update(
        self, layer: Attention, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tenon.write_cache(key, value, self._cache(layer, kv_cache), slot_mapping)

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
    ) -> None:
        """Rotate the query and key in place and write the cache, in one launch."""
        turn, cache = rotation(positions, cos_sin_cache, is_neox), self._cache(layer, kv_cache)
        tenon.rope_and_cache(query, key, value, turn, cache, layer_slot_mapping, q_out=query, k_out=key)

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
    ) -> None:
        """The same from a packed QKV matrix, with each query and key head normalised first."""
        heads = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
        q, k, v = qkv.unflatten(-1, (sum(heads), self.head_size)).split(heads, 1)
        tenon.rope_and_cache(
            *(q, k, v, rotation(positions, cos_sin_cache, is_neox)),
            *(self._cache(layer, kv_cache), layer_slot_mapping),
            q_norm_weight=q_weight,
            k_norm_weight=k_weight,
            norm_eps=rms_norm_eps,
            q_out=q_out.view(q.shape),
            k_out=k_out.view(k.shape),
        )
