"""Tenon: operators for large-model inference on NVIDIA, AMD Instinct and CPU."""

from tenon._control import Backend, Plan, backends, check_indices, force, plan
from tenon.ops.activation import gated_activation
from tenon.ops.attention import merge_attention, paged_attention, varlen_attention
from tenon.ops.cache import KvCache, write_cache
from tenon.ops.gemm import linear, shuffle_weight
from tenon.ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from tenon.ops.rope import Rotation, rope, rope_and_cache

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "KvCache",
    "Plan",
    "Rotation",
    "add_layer_norm",
    "add_rms_norm",
    "backends",
    "check_indices",
    "force",
    "gated_activation",
    "layer_norm",
    "linear",
    "merge_attention",
    "paged_attention",
    "plan",
    "rms_norm",
    "rope",
    "rope_and_cache",
    "shuffle_weight",
    "varlen_attention",
    "write_cache",
]
