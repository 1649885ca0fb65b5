"""Sparse MLA's back end: each token attends to the keys that its layer's indexer chose.

It extends the `mla` family. vLLM sends prompts that fit in the top k to that one's dense prefill.
"""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    CommonAttentionMetadata,
    MultipleOf,
)

import tenon
from tenon._limits import MAX_CHOSEN_KEYS, MAX_LATENT, MAX_ROPE
from tenon.vllm import _indexer, _mla, _selector
from tenon.vllm._releases import Declined, check_overrides, declining_drift
from tenon.vllm._support import CACHE_TYPES, FP8_CACHE_TYPES, Site, require
from tenon.vllm._token_map import TokenMap, Tokens

_SCALED = "fp8_ds_mla"
_MODELS = ("deepseek_v32", "glm_moe_dsa")  # Others pool their keys, or read more of vLLM's own back ends.
# To expand a cached key costs as many FLOPs as 170 queries save by it, at DeepSeek's sizes.
_MOST_ABSORBED_QUERIES = 128


def register() -> None:
    check_overrides(TenonSparseBackend, TenonSparseBuilder, TenonSparseImpl)
    stock = mla_attention._canonicalize_sparse_mla_kv_cache_dtype

    def cache_type(attn_backend: type, kv_cache_dtype: str) -> Any:
        """As for vLLM's own kernels on Hopper, fp8 means rows with their scales."""
        is_scaled = attn_backend is TenonSparseBackend and kv_cache_dtype in FP8_CACHE_TYPES
        return _SCALED if is_scaled else stock(attn_backend, kv_cache_dtype)

    _selector.register("sparse", TenonSparseBackend, _check_model, MLAAttention, _mla.OPTIONS)
    mla_attention._canonicalize_sparse_mla_kv_cache_dtype = cache_type


def _check_model(config: VllmConfig) -> None:
    _mla.check_model(config)
    model = config.model_config.hf_text_config
    require(model.model_type in _MODELS, f"Tenon has no sparse attention for {model.model_type}")
    require(model.index_topk <= MAX_CHOSEN_KEYS, f"it chooses over {MAX_CHOSEN_KEYS:,} keys")
    if config.cache_config.cache_dtype.startswith("fp8"):
        form = config.model_config.dtype, model.kv_lora_rank, model.qk_rope_head_dim
        require(
            form == (torch.bfloat16, MAX_LATENT, MAX_ROPE),
            f"an fp8 cache needs rows of {MAX_LATENT} + {MAX_ROPE} in bf16",
        )


def owns(layer: nn.Module, site: Site) -> bool:
    return isinstance(layer, MLAAttention) and layer.use_sparse


def take(layer: MLAAttention, site: Site) -> str:
    """The layer chose its back end as it was built. Its indexer may be vLLM's all the same."""
    _selector.require_chosen(layer, TenonSparseBackend)
    operators = "sparse_mla_attention"
    if layer.prefill_backend is not None:
        operators += _mla.take_prefill(layer, site.config)
    if layer.indexer is None:
        return operators
    try:
        with declining_drift():
            return ", ".join([*_indexer.take(layer, site.config), operators])
    except Declined as reason:
        return f"{operators}; the indexer is vLLM's, since {reason}"


class TenonSparseBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = [*CACHE_TYPES, _SCALED]

    @staticmethod
    def get_name() -> str:
        return "TENON_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type:
        return TenonSparseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return TenonSparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return _indexer.block_sizes()

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True


@dataclasses.dataclass
class TenonSparseMetadata(SparseMLACommonMetadata):
    ends: Tensor = dataclasses.field(init=False)


class TenonSparseBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = TenonSparseMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    _tokens: Tokens

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(_MOST_ABSORBED_QUERIES, supports_spec_as_decode=True)
        self._map = TokenMap(vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> TenonSparseMetadata:
        self._tokens = self._map(common_attn_metadata)
        metadata: TenonSparseMetadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        metadata.ends = self._tokens.ends
        return metadata

    def _build_req_id_per_token(self, common_attn_metadata: CommonAttentionMetadata) -> Tensor:
        return self._tokens.sequences


class TenonSparseImpl(SparseMLACommonImpl):
    supports_dcp = supports_pcp = False

    def __init__(
        self,
        *,
        kv_b_proj: Any,
        indexer: Any,
        topk_indices_buffer: Tensor | None,
        index_group_builder: Any = None,
        **settings: Any,
    ) -> None:
        """vLLM's index groups turn places into slots on a stream of their own. The kernel reads the table."""
        dtype = get_current_vllm_config().model_config.dtype
        super().__init__(kv_b_proj=_mla.Projection(kv_b_proj, dtype), **settings)
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)
        self._is_scaled = self.kv_cache_dtype == _SCALED
        self.masked_mha_available = False
        # On a CPU, vLLM cannot gather a prompt's context from an fp8 cache.
        self.supports_dense_mha_prefill = not (self._is_scaled and current_platform.is_cpu())

    def _typed(self, kv_cache: Tensor) -> Tensor:
        return kv_cache.view(current_platform.fp8_dtype()) if self._is_scaled else kv_cache

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() > 0:  # Or vLLM is measuring memory, and has no cache yet.
            write = tenon.write_scaled_mla_cache if self._is_scaled else tenon.write_mla_cache
            write(kv_c_normed, k_pe.squeeze(1), self._typed(kv_cache), slot_mapping.flatten())

    def forward_mqa(
        self,
        q: tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: TenonSparseMetadata,
        layer: MLAAttention,
    ) -> tuple[Tensor, None]:
        batch, count = attn_metadata, len(q[0])
        out = tenon.sparse_mla_attention(
            *q,
            self._typed(kv_c_and_k_pe_cache),
            self.topk_indices_buffer[:count],
            scale=self.scale,
            counts=batch.ends[:count],
            block_table=batch.block_table,
            sequences=batch.req_id_per_token[:count],
            out=q[0].new_empty(q[0].shape),
        )
        return out, None
