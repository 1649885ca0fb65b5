"""The latent attention back end: absorbed decode, expanded prefill, and the cache write.

vLLM's common MLA code splits the batch, projects, gathers cached context for a prefill and, under decode
context parallelism, exchanges the queries and joins the ranks' results by the LSEs returned here.
"""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import tenon
from tenon._limits import MAX_HEAD_SIZE, MAX_LATENT, MAX_ROPE
from tenon.vllm import _kimi_mla, _mla_layer, _selector
from tenon.vllm._releases import Declined, check_overrides, declining_drift
from tenon.vllm._support import CACHE_TYPES, FP8_CACHE_TYPES, Site, require

_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
# The options of vLLM's layer that Tenon computes, or that the selector or vLLM's common code deal with.
OPTIONS = {
    *(*_SIZES, "num_heads", "scale", "q_lora_rank", "kv_b_proj", "non_causal_multi_token_decode"),
    *("cache_config", "quant_config", "prefix", "attn_backend", "prefill_backend_cls", "dcp_q_replicate"),
    *("use_sparse", "indexer", "topk_indices_buffer", "index_group_builder", "shardq_eligible"),
}


def register() -> None:
    check_overrides(TenonMlaBackend, TenonMlaMetadataBuilder, TenonMlaImpl, TenonMlaPrefill)
    _selector.register("mla", TenonMlaBackend, check_model, MLAAttention, OPTIONS)


def check_model(config: VllmConfig) -> None:
    latent, plain, rope, value = (getattr(config.model_config.hf_text_config, name, 0) for name in _SIZES)
    require(latent <= MAX_LATENT and rope <= MAX_ROPE, f"its rows are over {MAX_LATENT} + {MAX_ROPE}")
    require(max(plain + rope, value) <= MAX_HEAD_SIZE, f"its heads are over {MAX_HEAD_SIZE}")


def owns(layer: nn.Module, site: Site) -> bool:
    """Some models have an MLA layer of their own, which still lets the selector choose its back end."""
    if isinstance(layer, MLAAttention):
        return not layer.use_sparse
    return getattr(layer, "attn_backend", None) is TenonMlaBackend


def take(layer: MLAAttention, site: Site) -> str:
    """The layer chose its back end for decode as it was built."""
    if isinstance(layer, MLAAttention):
        _selector.require_chosen(layer, TenonMlaBackend)
        others = _mla_layer.take(layer, site)
    else:
        try:
            with declining_drift():
                others = _kimi_mla.take(layer, site.config)
        except Declined as reason:
            return f"mla_attention; the rest is the model's own: {reason}"
    return ", ".join(["mla_attention", *others]) + take_prefill(layer, site.config)


def take_prefill(layer: MLAAttention, config: VllmConfig) -> str:
    """Return the end of the layer's row in the table."""
    settings = config.attention_config
    if settings.mla_prefill_backend is not None or settings.use_prefill_query_quantization:
        return "; vLLM's prefill was asked for"
    sizes = {name: getattr(layer, name) for name in _SIZES}
    layer.prefill_backend = TenonMlaPrefill(layer.impl.num_heads, layer.scale, **sizes, vllm_config=config)
    return ", varlen_attention"


class TenonMlaBackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = list(CACHE_TYPES)

    @staticmethod
    def get_name() -> str:
        return "TENON_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return TenonMlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return TenonMlaMetadataBuilder

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        """Decode divides its tokens evenly between its sequences."""
        return False


class TenonMlaMetadataBuilder(MLACommonMetadataBuilder):
    """Decodes all have the same number of queries, and under context parallelism vLLM makes it one."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # vLLM's common code plans prefills on the host.
    query_len_support = QueryLenSupport.UNIFORM
    supports_non_causal_multi_token_decode = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        """Without context parallelism, decode reads only vLLM's own buffers."""


@dataclasses.dataclass
class Projection:
    """kv_b_proj without its weight. vLLM casts cached latents to the weight's type, even to int8."""

    layer: Any
    params_dtype: torch.dtype

    def __call__(self, latents: Tensor) -> Any:
        return self.layer(latents)


class TenonMlaImpl(MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, *, kv_b_proj: Any, **settings: Any) -> None:
        if settings["sliding_window"] is not None:  # Only a model's own layer can hide it from the selector.
            raise NotImplementedError("Tenon's MLA has no sliding window; set VLLM_TENON_DISABLE=mla")
        self._dtype = get_current_vllm_config().model_config.dtype
        super().__init__(kv_b_proj=Projection(kv_b_proj, self._dtype), **settings)
        self._fp8 = current_platform.fp8_dtype() if self.kv_cache_dtype in FP8_CACHE_TYPES else None

    def typed(self, kv_cache: Tensor) -> Tensor:
        """vLLM keeps fp8 as bytes."""
        return kv_cache if self._fp8 is None else kv_cache.view(self._fp8)

    def cache_view(self, layer: MLAAttention, kv_cache: Tensor) -> tenon.KvCache:
        """View the rope parts as the keys of one head, and the latents as its values."""
        latents, ropes = self.typed(kv_cache)[:, :, None].tensor_split([self.kv_lora_rank], -1)
        scale = None if self._fp8 is None else layer._k_scale
        return tenon.KvCache(ropes, latents, "nhd", scale, scale)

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
        """`skip_scale` says that the scale is 1, so to apply it changes nothing."""
        if kv_cache.numel() == 0:  # vLLM is measuring memory, and has no cache yet.
            return
        cache, scale = self.typed(kv_cache), None if self._fp8 is None else k_scale
        tenon.write_mla_cache(kv_c_normed, k_pe.squeeze(1), cache, slot_mapping.flatten(), kv_scale=scale)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: MLAAttention,
    ) -> tuple[Tensor, Tensor | None]:
        """With an fp8 cache, vLLM's query comes in fp8 too. The result has the model's type all the same."""
        q_latent, q_rope = q if isinstance(q, tuple) else q.tensor_split([self.kv_lora_rank], -1)
        tokens, heads, _ = q_latent.shape
        lse = None
        if self.need_to_return_lse_for_decode:
            lse = q_latent.new_empty((tokens, heads), dtype=torch.float32)
        out = tenon.mla_attention(
            *(q_latent, q_rope, kv_c_and_k_pe_cache),
            *(attn_metadata.decode.block_table, attn_metadata.decode.seq_lens),
            scale=self.scale,
            causal=attn_metadata.causal,
            q_scale=layer._q_scale if q_latent.dtype == self._fp8 else None,
            kv_scale=None if self._fp8 is None else layer._k_scale,
            out=q_latent.new_empty(q_latent.shape, dtype=self._dtype),
            lse=None if lse is None else lse.T,
        )
        return out, lse


class TenonMlaPrefill(MLAPrefillBackend):
    """Attention over keys and values that vLLM has expanded from the latents."""

    @staticmethod
    def get_name() -> str:
        return "TENON"

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        batch = self._prefill_metadata
        out, lse = self._attend(q, k, v, batch, batch.query_start_loc, causal=True, out=out)
        return (out, lse) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._attend(q, k, v, chunk, chunk.cu_seq_lens, causal=False, out=out)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: Any,
        key_starts: Tensor,
        causal: bool,
        out: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
        out = tenon.varlen_attention(
            *(q, k, v, batch.query_start_loc, key_starts),
            max_query_len=batch.max_query_len,
            scale=self.scale,
            causal=causal,
            out=q.new_empty((*q.shape[:2], v.shape[2])) if out is None else out,
            lse=lse,
        )
        return out, lse
