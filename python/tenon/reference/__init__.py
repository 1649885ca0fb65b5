"""What each operator computes, in plain float64 PyTorch, on any device.

The functions have the names and input arguments of the native operators. They validate nothing and return
float64 results that are not yet rounded to an output type. Tests and checks compare against them; no
operator ever falls back to them.
"""

from tenon.reference._activation import gated_activation
from tenon.reference._attention import merge_attention, paged_attention, varlen_attention
from tenon.reference._cache import read_cache, write_cache
from tenon.reference._gemm import linear, shuffle_weight
from tenon.reference._norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from tenon.reference._rope import rope, rope_and_cache

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "gated_activation",
    "layer_norm",
    "linear",
    "merge_attention",
    "paged_attention",
    "read_cache",
    "rms_norm",
    "rope",
    "rope_and_cache",
    "shuffle_weight",
    "varlen_attention",
    "write_cache",
]
