"""AITER's functions, module paths and enums over Tenon's operators. See docs/aiter.md."""

from tenon.aiter._install import install
from tenon.aiter._vllm import merge_attn_states
from tenon.aiter.ops.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul, situ_and_mul
from tenon.aiter.ops.attention import pa_fwd_asm, paged_attention_rocm, paged_attention_v1
from tenon.aiter.ops.cache import (
    reshape_and_cache,
    reshape_and_cache_flash,
    reshape_and_cache_with_pertoken_quant,
)
from tenon.aiter.ops.enum import ActivationType, QuantType
from tenon.aiter.ops.mha import flash_attn_varlen_func
from tenon.aiter.ops.norm import layer_norm, layernorm2d_fwd, layernorm2d_fwd_with_add
from tenon.aiter.ops.pos_encoding import rotary_embedding_fwd
from tenon.aiter.ops.rmsnorm import rms_norm, rmsnorm2d_fwd, rmsnorm2d_fwd_with_add
from tenon.aiter.ops.rope import rope_cached_positions_2c_fwd_inplace
from tenon.aiter.utility import dtypes

__all__ = [
    "ActivationType",
    "QuantType",
    "dtypes",
    "flash_attn_varlen_func",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "install",
    "layer_norm",
    "layernorm2d_fwd",
    "layernorm2d_fwd_with_add",
    "merge_attn_states",
    "pa_fwd_asm",
    "paged_attention_rocm",
    "paged_attention_v1",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "reshape_and_cache_with_pertoken_quant",
    "rms_norm",
    "rmsnorm2d_fwd",
    "rmsnorm2d_fwd_with_add",
    "rope_cached_positions_2c_fwd_inplace",
    "rotary_embedding_fwd",
    "silu_and_mul",
    "situ_and_mul",
]
