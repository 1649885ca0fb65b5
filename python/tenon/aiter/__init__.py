"""AITER's functions, module paths and enums over Tenon's operators. See docs/aiter.md."""

# ruff: noqa: F401  (What is imported here is the package's own, as in AITER.)

from tenon.aiter import mla
from tenon.aiter._install import install
from tenon.aiter._logger import logger
from tenon.aiter._sglang import placeholder_for_sglang as __getattr__
from tenon.aiter._vllm import merge_attn_states
from tenon.aiter.jit.utils.chip_info import get_gfx
from tenon.aiter.ops.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul, situ_and_mul
from tenon.aiter.ops.attention import (
    get_mla_decode_shape_support,
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
    pa_fwd_asm,
    paged_attention_common,
    paged_attention_ragged,
    paged_attention_rocm,
    paged_attention_v1,
)
from tenon.aiter.ops.cache import (
    concat_and_cache_mla,
    cp_gather_indexer_k_quant_cache,
    fused_qk_rope_concat_and_cache_mla,
    indexer_k_quant_and_cache,
    reshape_and_cache,
    reshape_and_cache_flash,
    reshape_and_cache_with_pertoken_quant,
)
from tenon.aiter.ops.enum import ActivationType, QuantType
from tenon.aiter.ops.fused_qk_rmsnorm_group_quant import (
    fused_qk_rmsnorm,
    fused_qk_rmsnorm_group_quant,
    fused_qk_rmsnorm_per_token_quant,
)
from tenon.aiter.ops.gemm_op_a8w8 import (
    gemm_a8w8,
    gemm_a8w8_blockscale,
    gemm_a8w8_blockscale_bpreshuffle,
    gemm_a8w8_blockscale_CK,
    gemm_a8w8_bpreshuffle,
    gemm_a8w8_CK,
)
from tenon.aiter.ops.mha import (
    flash_attn_varlen_fp8_pertensor_func,
    flash_attn_varlen_func,
    mha_batch_prefill_func,
)
from tenon.aiter.ops.moe_op import ck_moe, topk_sigmoid, topk_softmax
from tenon.aiter.ops.norm import layer_norm, layernorm2d_fwd, layernorm2d_fwd_with_add
from tenon.aiter.ops.pos_encoding import rotary_embedding_fwd
from tenon.aiter.ops.quant import (
    dynamic_per_group_scaled_quant,
    dynamic_per_tensor_quant,
    dynamic_per_token_scaled_quant,
    get_hip_quant,
    get_torch_quant,
    per_1x32_f4_quant,
    per_1x32_f4_quant_hip,
    per_1x32_mx_quant_hip,
    per_group_quant_hip,
    per_tensor_quant,
    per_tensor_quant_hip,
    per_token_quant_hip,
    pertoken_quant,
    static_per_tensor_quant,
)
from tenon.aiter.ops.rmsnorm import (
    add_rmsnorm,
    add_rmsnorm_quant,
    fused_add_rms_norm_cu,
    rms_norm,
    rms_norm_cu,
    rmsnorm,
    rmsnorm2d_fwd,
    rmsnorm2d_fwd_with_add,
    rmsnorm2d_fwd_with_add_dynamicquant,
    rmsnorm2d_fwd_with_dynamicquant,
    rmsnorm_quant,
)
from tenon.aiter.ops.rope import rope_cached_positions_2c_fwd_inplace, rope_cached_positions_fwd
from tenon.aiter.ops.topk import (
    biased_grouped_topk,
    grouped_topk,
    top_k_per_row_decode,
    top_k_per_row_prefill,
    topk_gating,
)
from tenon.aiter.utility import dtypes

__all__ = [
    name
    for name, value in list(globals().items())
    if name[0] != "_" and (callable(value) or name in ("dtypes", "logger", "mla"))
]
