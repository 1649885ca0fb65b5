"""Sparse MLA's indexer: its cache's back end, and the choice of keys for decodes and prompts in one call.

vLLM has two indexers. The common one is a layer, whose forward is replaced. The one for CUDA has no forward:
its attention layer fills the cache and makes the queries by hand, and then calls a function.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache, Indexer
from vllm.platforms import current_platform
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

import tenon
from tenon._limits import INDEX_SIZE, MAX_INDEX_HEADS, MAX_LOGIT_BYTES
from tenon.vllm._releases import check_overrides, check_replacement
from tenon.vllm._support import require, rotation
from tenon.vllm._token_map import TokenMap, Tokens

_library = torch.library.Library("tenon_vllm", "FRAGMENT")


def take(attention: Any, config: VllmConfig) -> list[str]:
    """Return the operators that the indexer of this attention layer now has."""
    indexer, is_common = attention.indexer, type(attention.indexer) is Indexer
    cache = indexer.k_cache
    check_overrides(TenonIndexerBuilder)
    require(
        type(cache) is DeepseekV32IndexerCache
        and (is_common or type(indexer).__name__ == "DeepseekV32Indexer"),
        f"Tenon has no operator for {type(indexer).__name__}",
    )
    require(
        indexer.head_dim == INDEX_SIZE and indexer.n_head <= MAX_INDEX_HEADS,
        f"it has over {MAX_INDEX_HEADS} heads, or they are not of {INDEX_SIZE}",
    )
    require(
        is_common or not current_platform.is_device_capability_family(100),
        "on this card vLLM writes its cache with other scales",
    )
    if is_common:
        forward = functools.partial(_project_and_choose, indexer)
        check_replacement(forward, indexer.forward)
        indexer.forward = forward
        # Like attention, it must stay out of a mixed step's graphs.
        cuts = config.compilation_config.splitting_ops
        if cuts and "tenon_vllm::index" not in cuts:
            cuts.append("tenon_vllm::index")
    else:
        _intercept(sys.modules[type(indexer).__module__])
    cache.get_attn_backend = lambda: TenonIndexerBackend
    cache.__dict__["tenon_attention"] = attention  # It is no child of the cache.
    return ["select_keys", *(["write_index_cache"] if is_common else [])]


def block_sizes() -> list[MultipleOf]:
    """Tenon takes any. These are what vLLM's own writers and gathers get on the platform."""
    return [MultipleOf(16 if current_platform.is_cpu() else 64)]


class TenonIndexerBackend(DeepseekV32IndexerBackend):
    @staticmethod
    def get_name() -> str:
        return "TENON_INDEXER"

    @staticmethod
    def get_builder_cls() -> type:
        return TenonIndexerBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return block_sizes()

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True


@dataclasses.dataclass
class TenonIndexerMetadata:
    tokens: Tokens
    block_table: Tensor
    slot_mapping: Tensor
    most_blocks: int


class TenonIndexerBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._map = TokenMap(vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> TenonIndexerMetadata:
        batch = common_attn_metadata
        most_blocks = -(-batch.max_seq_len // self.kv_cache_spec.block_size)
        return TenonIndexerMetadata(
            self._map(batch), batch.block_table_tensor, batch.slot_mapping, most_blocks
        )


def _project_and_choose(
    indexer: Any, hidden_states: Tensor, qr: Tensor, positions: Tensor, rotary_emb: Any
) -> Any:
    q = indexer.wq_b(qr)[0].unflatten(1, (indexer.n_head, INDEX_SIZE))
    k, weights = indexer.wk_weights_proj(hidden_states)[0].tensor_split([INDEX_SIZE], 1)
    turn = rotation(positions, rotary_emb.cos_sin_cache, rotary_emb.is_neox_style)
    q, rotated_k = tenon.rope(q, indexer.k_norm(k)[:, None], turn)
    codes, scales = tenon.quantize(
        q.flatten(0, 1), tenon.Scheme(current_platform.fp8_dtype(), rule="round_up")
    )
    weights = weights * scales.view(weights.shape).float() * (indexer.softmax_scale * indexer.n_head_scale)
    chosen, name = indexer.topk_indices_buffer, _encode_layer_name(indexer.k_cache.prefix)
    torch.ops.tenon_vllm.index(chosen, codes.view(q.shape), weights, rotated_k, name)
    return chosen


def index(chosen: Tensor, q: Tensor, weights: Tensor, k: Tensor | None, layer_name: LayerNameType) -> None:
    """Add k [T, 1, 128] to the cache, if it is given, and fill `chosen` for the tokens that will read it."""
    context, name = get_forward_context(), _resolve_layer_name(layer_name)
    layer = context.no_compile_layers[name]
    attention, indexer = layer.tenon_attention, layer.tenon_attention.indexer
    if not isinstance(context.attn_metadata, dict):  # vLLM is measuring memory, which the logits will need.
        q.new_empty(min(4 * len(q) * indexer.max_model_len, MAX_LOGIT_BYTES))
        return
    batch, cache = context.attn_metadata[name], layer.kv_cache.view(q.dtype)
    if k is not None:
        tenon.write_index_cache(k[:, 0], cache, batch.slot_mapping[: len(k)])
    count = len(batch.tokens.ends)
    # Prompts that fit in the top k take dense attention. A draft layer lacks this name: it reuses its keys.
    if getattr(attention, "_dense_mha_metadata_layer_name", indexer.indexer_op.dense_mha_metadata_layer_name):
        step = context.attn_metadata[attention.layer_name]
        count = step.num_decode_tokens if attention._use_sparse_mha(step) else count
    sequences, ends = (each[:count] for each in batch.tokens)
    # The table's width sizes a token's logits. A graph will be replayed with longer sequences.
    is_captured = q.is_cuda and torch.cuda.is_current_stream_capturing()
    table = batch.block_table if is_captured else batch.block_table[:, : batch.most_blocks]
    keys, top = tenon.IndexKeys(cache, table, sequences), indexer.topk_tokens
    tenon.select_keys(q[:count], weights[:count], keys, ends, top, out=chosen[:count, :top])


direct_register_custom_op("index", index, ["chosen"], lambda *_, **__: None, _library)


@functools.cache
def _intercept(module: Any) -> None:
    check_replacement(_choose, module.sparse_attn_indexer)
    module.sparse_attn_indexer = functools.partial(_choose, module.sparse_attn_indexer)


def _choose(stock: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    _, name, _, q, _, _, weights, *_ = args
    attention = getattr(get_forward_context().no_compile_layers[name], "tenon_attention", None)
    if attention is None:
        return stock(*args, **options)
    chosen: Tensor = attention.topk_indices_buffer
    index(chosen, q, weights, None, name)
    return chosen
