"""A drawer takes `Dice`, and returns a builder of tests/support with settings that make a valid call."""

import functools

from tests.property.drawers import attention, gemm, mla, moe, quant, rope, rowwise

DRAWERS = {
    "rms_norm": functools.partial(rowwise.rms_norm, add=False),
    "add_rms_norm": functools.partial(rowwise.rms_norm, add=True),
    "layer_norm": functools.partial(rowwise.layer_norm, add=False),
    "add_layer_norm": functools.partial(rowwise.layer_norm, add=True),
    "gated_activation": rowwise.gated_activation,
    "linear": gemm.linear,
    "scaled_linear": gemm.scaled_linear,
    "batched_linear": gemm.batched_linear,
    "shuffle_weight": gemm.shuffle_weight,
    "quantize": quant.quantize,
    "rms_norm_quantize": quant.rms_norm_quantize,
    "gated_activation_quantize": quant.gated_activation_quantize,
    "convert_fp8": quant.convert_fp8,
    "shuffle_scales": quant.shuffle_scales,
    "rope": rope.rope,
    "write_cache": rope.write_cache,
    "rope_and_cache": rope.rope_and_cache,
    "varlen_attention": attention.varlen_attention,
    "paged_attention": attention.paged_attention,
    "merge_attention": attention.merge_attention,
    "mla_attention": mla.mla_attention,
    "write_mla_cache": mla.write_mla_cache,
    "mla_prepare": mla.mla_prepare,
    "merge_parts": mla.merge_parts,
    "route": moe.route,
    "sort_experts": moe.sort_experts,
    "moe": moe.moe,
}
