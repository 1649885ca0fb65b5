"""Tenon: operators for large-model inference on NVIDIA, AMD Instinct and CPU."""

from tenon._control import Backend, Plan, Step, backends, check_indices, force, plan
from tenon.ops.activation import gated_activation
from tenon.ops.attention import merge_attention, paged_attention, varlen_attention
from tenon.ops.cache import KvCache, write_cache
from tenon.ops.delta import Checkpoints, Decay, GatedNorm, ShortConv, gated_delta_rule
from tenon.ops.gate import attention_residual, gated_rms_norm, output_gate
from tenon.ops.gemm import (
    batched_linear,
    gated_linear,
    linear,
    packed_linear,
    quantizing_linear,
    scaled_linear,
    shuffle_weight,
)
from tenon.ops.mla import PageList, Shard, merge_parts, mla_attention, mla_prepare, write_mla_cache
from tenon.ops.moe import Experts, moe, packed_moe
from tenon.ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from tenon.ops.packed import PackedWeight, pack_weight
from tenon.ops.quant import (
    Quantized,
    Scheme,
    SecondNorm,
    convert_fp8,
    gated_activation_quantize,
    quantize,
    rms_norm_quantize,
    shuffle_scales,
)
from tenon.ops.rope import Rotation, rope, rope_and_cache, section_axes
from tenon.ops.rounding import quantize_weight
from tenon.ops.routing import route, sort_experts
from tenon.ops.sparse import (
    IndexKeys,
    index_logits,
    select_keys,
    sparse_mla_attention,
    top_keys,
    write_index_cache,
    write_scaled_mla_cache,
)

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "Checkpoints",
    "Decay",
    "Experts",
    "GatedNorm",
    "IndexKeys",
    "KvCache",
    "PackedWeight",
    "PageList",
    "Plan",
    "Quantized",
    "Rotation",
    "Scheme",
    "SecondNorm",
    "Shard",
    "ShortConv",
    "Step",
    "add_layer_norm",
    "add_rms_norm",
    "attention_residual",
    "backends",
    "batched_linear",
    "check_indices",
    "convert_fp8",
    "force",
    "gated_activation",
    "gated_activation_quantize",
    "gated_delta_rule",
    "gated_linear",
    "gated_rms_norm",
    "index_logits",
    "layer_norm",
    "linear",
    "merge_attention",
    "merge_parts",
    "mla_attention",
    "mla_prepare",
    "moe",
    "output_gate",
    "pack_weight",
    "packed_linear",
    "packed_moe",
    "paged_attention",
    "plan",
    "quantize",
    "quantize_weight",
    "quantizing_linear",
    "rms_norm",
    "rms_norm_quantize",
    "rope",
    "rope_and_cache",
    "route",
    "scaled_linear",
    "section_axes",
    "select_keys",
    "shuffle_scales",
    "shuffle_weight",
    "sort_experts",
    "sparse_mla_attention",
    "top_keys",
    "varlen_attention",
    "write_cache",
    "write_index_cache",
    "write_mla_cache",
    "write_scaled_mla_cache",
]
