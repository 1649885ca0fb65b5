"""vLLM's kernels on the CPU. Each takes vLLM's arguments, holds them to its rules and runs the reference."""

from types import SimpleNamespace

import torch

from tenon import Experts, KvCache, Quantized, reference
from tests.bench import frontier_stand_in as frontier

FP4_ID, UINT4B8, PLAN = 4, "uint4b8", "plan"


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None, *,
    softmax_scale=None, causal=False, window_size=(-1, -1), block_table=None, scheduler_metadata=None,
    q_descale=None, k_descale=None, v_descale=None, fa_version=2,
):  # fmt: skip
    assert fa_version == 3 and q.dtype == k.dtype == v.dtype and scheduler_metadata in (None, PLAN)
    assert (cu_seqlens_k is None) != (seqused_k is None) and (block_table is None) == (seqused_k is None)
    keys = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    assert max_seqlen_q == cu_seqlens_q.diff().max() and max_seqlen_k >= keys.max()
    assert all(x is None or x.dtype == torch.int32 for x in (cu_seqlens_q, keys, block_table))
    if q.itemsize == 1:
        scales = q_descale, k_descale, v_descale
        assert all(scale.shape == (len(keys), k.shape[-2]) for scale in scales)
        q, k, v = (x.float() * scale[0, 0] for x, scale in zip((q, k, v), scales, strict=True))
    if q_v is not None:
        q, k = torch.cat([q, q_v], -1), torch.cat([k, v], -1)
    options = {"scale": softmax_scale, "causal": causal, "window": tuple(window_size)}
    if block_table is None:
        return reference.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    return reference.paged_attention(
        q, KvCache(k, v), block_table, keys, cu_seqlens_q=cu_seqlens_q, **options
    )


def get_scheduler_metadata(
    batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens, *,
    cu_seqlens_q=None, page_size=None,
):  # fmt: skip
    assert len(cache_seqlens) == batch_size == len(cu_seqlens_q) - 1
    return PLAN


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None,
    softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None,
):  # fmt: skip
    if is_fp8_kvcache:
        return frontier.sparse_decode(q, k_cache, indices, softmax_scale), None
    assert (k_cache.shape[1:], tile_scheduler_metadata, num_splits) == ((64, 1, 576), PLAN, None)
    parts = q.flatten(0, 1).split([head_dim_v, 64], -1)
    out = reference.mla_attention(
        *parts, k_cache[:, :, 0], block_table, cache_seqlens, scale=softmax_scale, causal=causal
    )
    return out.unflatten(0, q.shape[:2]), None


def cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype):
    assert a.stride(1) == b.stride(0) == 1 and scale_a.is_contiguous() and scale_b.is_contiguous()
    return (a.float() @ b.float() * scale_a * scale_b.T).to(out_dtype)


def fp8_gemm_nt(a, b, d, *, is_deep_gemm_e8m0_used):
    assert not is_deep_gemm_e8m0_used and b[1].is_contiguous()
    assert a[1].stride() == (1, len(d) + -len(d) % 4)
    d.copy_(reference.scaled_linear(Quantized(*a), Quantized(*b)))


def fused_experts_impl(
    hidden_states, w1, w2, topk_weights, topk_ids, *, use_fp8_w8a8=False, w1_scale=None, w2_scale=None,
    block_shape=None,
):  # fmt: skip
    assert block_shape == ([128, 128] if use_fp8_w8a8 else None)
    matrices = Experts(w1, w1_scale), Experts(w2, w2_scale)
    return reference.moe(
        hidden_states, topk_weights, topk_ids, *matrices, scheme="block" if use_fp8_w8a8 else "none"
    )


def prepare_moe_mxfp4_layer_for_marlin(layer, w13, w2, w13_scale, w2_scale, w13_bias, w2_bias):
    """A transposition stands for Marlin's layout."""
    assert layer.params_dtype == torch.bfloat16
    for weight, scales in ((w13, w13_scale), (w2, w2_scale)):
        assert weight.dtype == torch.uint8 and scales.shape == (*weight.shape[:2], weight.shape[2] // 16)
    return w13.mT, w2.mT, w13_scale.mT, w2_scale.mT, w13_bias, w2_bias


def fused_marlin_moe(
    hidden_states, w1, w2, bias1, bias2, w1_scale, w2_scale, topk_weights, topk_ids, quant_type_id, *,
    moe_sum, workspace,
):  # fmt: skip
    assert (quant_type_id, topk_weights.dtype, workspace.dtype) == (FP4_ID, torch.float32, torch.int32)
    matrices = Experts(w1.mT, w1_scale.mT, bias1), Experts(w2.mT, w2_scale.mT, bias2)
    columns = zip(topk_weights.split(1, 1), topk_ids.split(1, 1), strict=True)
    parts = torch.stack(
        [reference.moe(hidden_states, *column, *matrices, scheme="mxfp4") for column in columns], 1
    )
    return moe_sum(parts, torch.empty_like(hidden_states), topk_ids, None)


def marlin_make_workspace_new(device, max_blocks_per_sm=1):
    return torch.zeros(max_blocks_per_sm, dtype=torch.int32, device=device)


def _int4_product(a, words, scales, group):
    """`words` [K/8, N] are GPTQ's, and `scales` [K/group, N]."""
    codes = (words[:, None] >> 4 * torch.arange(8)[:, None] & 15).flatten(0, 1)
    return (a.float() @ ((codes - 8) * scales.float().repeat_interleave(group, 0))).to(a.dtype)


def gptq_marlin_repack(b_q_weight, size_k, size_n, num_bits):
    """Flips stand for Marlin's layouts."""
    assert b_q_weight.is_contiguous() and b_q_weight.shape == (size_k * num_bits // 32, size_n)
    return b_q_weight.flip(0)


def marlin_permute_scales(s, size_k, size_n, group_size):
    assert s.shape == (size_k // group_size, size_n)
    return s.flip(1)


def apply_gptq_marlin_linear(
    input, weight, weight_scale, weight_zp, workspace, wtype, output_size_per_partition,
    input_size_per_partition,
):  # fmt: skip
    assert (wtype, weight_zp.numel(), workspace.dtype) == (UINT4B8, 0, torch.int32)
    assert (input_size_per_partition, output_size_per_partition) == (input.shape[1], weight.shape[1])
    return _int4_product(input, weight.flip(0), weight_scale.flip(1), input.shape[1] // len(weight_scale))


def machete_prepack_B(b_q_weight, a_type, b_type, group_scales_type):
    assert b_q_weight.stride(0) == 1 and b_type == UINT4B8 and a_type == group_scales_type
    return b_q_weight.flip(1)


def machete_mm(a, b_q, b_type, *, b_group_scales, b_group_size):
    assert b_type == UINT4B8 and b_group_scales.is_contiguous() and b_q.shape[1] % 128 == 0
    return _int4_product(a, b_q.flip(1), b_group_scales, b_group_size)


def moe_sum(input, output):
    output.copy_(input.sum(1))


def fused_add_rms_norm(input, residual, weight, epsilon):
    for target, value in zip(
        (input, residual), reference.add_rms_norm(input, residual, weight, epsilon), strict=True
    ):
        target.copy_(value)


def grouped_topk(
    scores, num_expert_group, topk_group, topk, renormalize, routed_scaling_factor, bias, scoring_func=0
):
    return reference.route(
        *(scores, topk),
        scoring="sigmoid" if scoring_func == 1 else "softmax",
        bias=bias,
        renormalize=renormalize,
        scale=routed_scaling_factor,
        groups=num_expert_group,
        kept_groups=topk_group,
    )


def topk_softmax(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize=False):
    assert topk_ids.dtype == token_expert_indices.dtype == torch.int32
    topk_weights[:], topk_ids[:] = reference.route(gating_output, topk_ids.shape[1], renormalize=renormalize)


def _module(*functions, **others):
    return SimpleNamespace(**{function.__name__: function for function in functions}, **others)


_MOE, _UTILS = "vllm.model_executor.layers.fused_moe", "vllm.model_executor.layers.quantization.utils"
_DELTA = "vllm.third_party.flash_linear_attention.ops"
MODULES = {
    "vllm": _module(__version__="0.0.1"),
    "vllm.platforms": _module(current_platform=_module(is_cuda=lambda: True)),
    "vllm.scalar_type": _module(scalar_types=_module(float4_e2m1f=_module(id=FP4_ID), uint4b8=UINT4B8)),
    "vllm._custom_ops": _module(
        *(cutlass_scaled_mm, moe_sum, fused_add_rms_norm, grouped_topk, topk_softmax),
        *(gptq_marlin_repack, machete_prepack_B, machete_mm, frontier.fused_kda_decode),
    ),
    "vllm.vllm_flash_attn": _module(
        flash_attn_varlen_func, get_scheduler_metadata, is_fa_version_supported=lambda version: version == 3
    ),
    "vllm.v1.attention.ops.flashmla": _module(
        flash_mla_with_kvcache,
        get_mla_metadata=lambda *_: (PLAN, None),
        is_flashmla_dense_supported=lambda: (True, None),
    ),
    "vllm.utils.deep_gemm": _module(
        *(fp8_gemm_nt, frontier.fp8_fp4_mqa_logits, frontier.fp8_fp4_paged_mqa_logits),
        fp8_m_grouped_gemm_nt_masked=None,
        is_deep_gemm_supported=lambda: True,
        get_paged_mqa_logits_metadata=lambda lengths, page, sms: "schedule",
    ),
    "vllm.utils.platform_utils": _module(num_compute_units=lambda device: 132),
    "vllm.v1.worker.workspace": _module(init_workspace_manager=lambda device: None),
    "vllm.model_executor.layers.indexer_topk": _module(get_indexer_topk=lambda backend: frontier.TopK()),
    "vllm._flashkda_C": _module(frontier.fwd, get_workspace_size=lambda tokens, heads, sequences: 1),
    "vllm.model_executor.layers.mamba.ops.causal_conv1d": _module(frontier.causal_conv1d_update),
    _DELTA: _module(frontier.fused_recurrent_gated_delta_rule_packed_decode, frontier.chunk_gated_delta_rule),
    f"{_DELTA}.layernorm_guard": _module(frontier.rmsnorm_fn),
    f"{_MOE}.fused_moe": _module(fused_experts_impl),
    f"{_MOE}.experts.marlin_moe": _module(fused_marlin_moe),
    f"{_UTILS}.marlin_utils_fp4": _module(prepare_moe_mxfp4_layer_for_marlin),
    f"{_UTILS}.marlin_utils": _module(
        marlin_make_workspace_new, marlin_permute_scales, apply_gptq_marlin_linear
    ),
}
