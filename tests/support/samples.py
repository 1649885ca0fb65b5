"""One small call of each public operator, for the promises that all of them make."""

from tests.support.attention import merge_call, paged_call, varlen_call
from tests.support.gemm import linear_call, shuffle_call
from tests.support.rope import rope_and_cache_call, rope_call, write_cache_call
from tests.support.rowwise import activation_call, layer_norm_call, rms_norm_call

# Each takes `Target.fp8_type`, and gives every optional tensor that it can.
SAMPLES = {
    "rms_norm": lambda _: rms_norm_call(),
    "add_rms_norm": lambda _: rms_norm_call(add=True),
    "layer_norm": lambda _: layer_norm_call(x_bias=True),
    "add_layer_norm": lambda _: layer_norm_call(add=True, x_bias=True),
    "gated_activation": lambda _: activation_call(),
    "linear": lambda _: linear_call(bias=True),
    "shuffle_weight": lambda _: shuffle_call(),
    "rope": lambda _: rope_call(offsets=True),
    "write_cache": lambda fp8: write_cache_call(fp8, scales="scalar"),
    "rope_and_cache": lambda fp8: rope_and_cache_call(
        fp8, norm="qk", zeros=True, offsets=True, scales="scalar"
    ),
    "varlen_attention": lambda _: varlen_call(alibi=True, sinks=True),
    "paged_attention": lambda fp8: paged_call(
        fp8, q_lens=[1, 2], scales="scalar", out_scale=0.5, alibi=True, sinks=True
    ),
    "merge_attention": lambda fp8: merge_call(fp8, out_scale=0.5),
}

# Calls whose arguments share memory, or hold fp8
ENTANGLED = {
    "rms_norm in place": lambda _: rms_norm_call(in_place=True),
    "add_rms_norm in place": lambda _: rms_norm_call(add=True, in_place=True),
    "add_layer_norm crossed": lambda _: layer_norm_call(add=True, in_place="crossed"),
    "rope in a QKV matrix": lambda _: rope_call(qkv=True, in_place=True),
    "write_cache packed": lambda fp8: write_cache_call(fp8, layout="packed"),
    "write_cache token scales": lambda fp8: write_cache_call(
        fp8, layout="shuffled", fp8=True, scales="token"
    ),
    "rope_and_cache packed": lambda fp8: rope_and_cache_call(fp8, layout="packed", qkv=True, in_place=True),
    "paged_attention packed fp8": lambda fp8: paged_call(fp8, layout="packed", fp8=True, scales="scalar"),
    "merge_attention in place": lambda fp8: merge_call(fp8, in_place="a"),
}

_CORE_NAMES = {
    "add_rms_norm": "rms_norm",
    "add_layer_norm": "layer_norm",
    "varlen_attention": "attention",
    "paged_attention": "attention",
}


def core_name(call):
    """The name of the C++ operator behind a call, with which its errors begin."""
    return _CORE_NAMES.get(call.operator.__name__, call.operator.__name__)
