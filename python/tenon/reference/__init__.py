"""What each operator computes, in plain float64 PyTorch, on any device.

The functions have the names and input arguments of the native operators. They validate nothing and return
float64 results that are not yet rounded to an output type; the quantisers return codes and scales, which
`dequantize` multiplies out. Tests and checks compare against them; no operator ever falls back to them.
"""

from tenon.reference._activation import gated_activation
from tenon.reference._attention import merge_attention, paged_attention, varlen_attention
from tenon.reference._cache import read_cache, write_cache
from tenon.reference._gemm import batched_linear, linear, scaled_linear, shuffle_weight
from tenon.reference._mla import merge_parts, mla_attention, mla_prepare, write_mla_cache
from tenon.reference._moe import moe
from tenon.reference._norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from tenon.reference._quant import (
    convert_fp8,
    dequantize,
    gated_activation_quantize,
    quantize,
    rms_norm_quantize,
    shuffle_scales,
)
from tenon.reference._rope import rope, rope_and_cache
from tenon.reference._routing import route, sort_experts

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batched_linear",
    "convert_fp8",
    "dequantize",
    "gated_activation",
    "gated_activation_quantize",
    "layer_norm",
    "linear",
    "merge_attention",
    "merge_parts",
    "mla_attention",
    "mla_prepare",
    "moe",
    "paged_attention",
    "quantize",
    "read_cache",
    "rms_norm",
    "rms_norm_quantize",
    "rope",
    "rope_and_cache",
    "route",
    "scaled_linear",
    "shuffle_scales",
    "shuffle_weight",
    "sort_experts",
    "varlen_attention",
    "write_cache",
    "write_mla_cache",
]
