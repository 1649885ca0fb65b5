"""One small call of each public operator, for the promises that all of them make."""

import torch

import tenon
from tenon._testing.activation import activation_call
from tenon._testing.attention import merge_call, paged_call, varlen_call
from tenon._testing.cache import write_cache_call
from tenon._testing.gemm import batched_linear_call, linear_call, scaled_linear_call, shuffle_call
from tenon._testing.memory import BF16, FP32
from tenon._testing.mla import merge_parts_call, mla_call, prepare_call, write_mla_call
from tenon._testing.moe import moe_call
from tenon._testing.norm import layer_norm_call, rms_norm_call
from tenon._testing.quant import (
    activation_quantize_call,
    convert_call,
    norm_quantize_call,
    quantize_call,
    shuffle_scales_call,
)
from tenon._testing.rope import rope_and_cache_call, rope_call
from tenon._testing.routing import route_call, sort_call
from tenon.reference._quant import FP4

OPERATORS = [
    name
    for name in tenon.__all__
    if getattr(tenon, name).__module__.startswith("tenon.ops") and name.islower()
]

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
    "quantize": lambda fp8: quantize_call(fp8, group=32, live=(3, 1)),
    "rms_norm_quantize": lambda fp8: norm_quantize_call(
        fp8, norm={"add": True}, normed=True, second=32, group=32
    ),
    "gated_activation_quantize": lambda fp8: activation_quantize_call(fp8, group=32),
    "convert_fp8": lambda _: convert_call(),
    "shuffle_scales": lambda _: shuffle_scales_call(),
    "scaled_linear": lambda fp8: scaled_linear_call(fp8, codes=torch.int8, bias=BF16),
    "batched_linear": lambda fp8: batched_linear_call(fp8, bias=BF16, out_scale=0.5),
    "mla_attention": lambda fp8: mla_call(
        fp8, kv_lens=[10, 80], q_lens=[1, 2], fp8=True, fp8_q=True, shard=(1, 2, 1), global_lens="summed"
    ),
    "write_mla_cache": lambda fp8: write_mla_call(fp8, fp8=True),
    "mla_prepare": lambda fp8: prepare_call(fp8, fp8=True, fp8_q=True, turn={"offsets": True}),
    "merge_parts": lambda _: merge_parts_call(),
    "route": lambda _: route_call(bias=FP32, source_rows=True),
    "sort_experts": lambda _: sort_call(among=8, live=8),
    "moe": lambda fp8: moe_call(
        fp8, size=(64, 32), scheme="tensor", codes=torch.int8, static="xh", bias=BF16, among=6, live=5
    ),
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
    "quantize by a static scale": lambda fp8: quantize_call(fp8, static=0.5),
    "quantize to fp4": lambda fp8: quantize_call(fp8, codes=FP4, group=32, rule="even", by_column=True),
    "rms_norm_quantize in place": lambda fp8: norm_quantize_call(fp8, norm={"add": True, "in_place": True}),
    "rms_norm_quantize of slices": lambda fp8: norm_quantize_call(fp8, second=32, sliced=True),
    "mla_attention by a list of pages": lambda fp8: mla_call(fp8, table="last_page", joined=True),
    "mla_prepare of slices": lambda fp8: prepare_call(fp8, joined=True, turn=None),
    "moe in place": lambda fp8: moe_call(fp8, in_place=True),
    "moe in mxfp4": lambda fp8: moe_call(fp8, scheme="mxfp4", shuffled=True, shuffled_scales=True),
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
