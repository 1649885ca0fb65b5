"""Every function of the facade gives the same bits when it is compiled, or replayed in a CUDA graph."""

import pytest
import torch

from tenon import aiter
from tenon._testing.memory import int32, normal
from tenon.aiter import moonmath
from tenon.aiter.fused_moe import fused_moe, fused_topk, moe_sorting
from tenon.aiter.fused_moe_bf16_asm import asm_moe_tkw1
from tenon.aiter.mla import mla_decode_fwd
from tenon.aiter.ops.shuffle import shuffle_scale, shuffle_weight
from tenon.aiter.ops.triton.activation import act_mul_and_fp8_group_quant
from tenon.aiter.ops.triton.attention.sparse_mla import sparse_mla_fwd
from tenon.aiter.ops.triton.batched_gemm_a16wfp4 import batched_gemm_a16wfp4
from tenon.aiter.ops.triton.causal_conv1d_update_single_token import (
    fused_reshape_causal_conv1d_update_single_token,
)
from tenon.aiter.ops.triton.fused_kv_cache import fused_qk_rope_reshape_and_cache
from tenon.aiter.ops.triton.gated_delta_net import chunk_gated_delta_rule_opt_vk
from tenon.aiter.ops.triton.gated_delta_net.fused_rearrange_sigmoid_gdr import (
    fused_rearrange_sigmoid_gated_delta_rule,
)
from tenon.aiter.ops.triton.moe.moe_op_gemm_a16w4 import moe_gemm_a16w4
from tenon.aiter.ops.triton.moe.moe_routing.routing import routing
from tenon.aiter.ops.triton.quant import dynamic_mxfp4_quant, fused_rms_fp8_group_quant
from tenon.aiter.ops.triton.rope import rope_cached_thd_positions_offsets_2c_fwd_inplace
from tenon.aiter.tuned_gemm import tgemm
from tests.aiter.forms import (
    BLOCKS,
    KV_HEADS,
    PAGE,
    SIZE,
    assert_same,
    dense_cache,
    laid_out,
    mxfp4_experts,
    qkv,
    scaled_latents,
    tables,
)


def dense_layers(x, weight, shuffled):
    out, total, gated = torch.empty_like(x), torch.empty_like(x), torch.empty_like(x[:, :32])
    aiter.rmsnorm2d_fwd_with_add(out, x, aiter.rms_norm(x, weight, 1e-6), total, weight, 1e-6, 0)
    aiter.layernorm2d_fwd_with_add(out, out, total, total, weight, weight, 1e-5)
    y = tgemm.mm(aiter.layer_norm(out, eps=1e-5), shuffled)
    aiter.silu_and_mul(gated, y)
    return total, gated, aiter.situ_and_mul(y, 4.0, 25.0)


def rotations(q, k, cos, sin, positions):
    aiter.rotary_embedding_fwd(positions, q.flatten(1), k.flatten(1), SIZE, cos, sin, True, False)
    aiter.rope_cached_positions_2c_fwd_inplace(q[None], k[None], cos, sin, positions[None], 1, True, False)
    turned = aiter.rope_cached_positions_fwd(q[None], cos, sin, positions[None], 0, True, False)
    return turned, *rope_cached_thd_positions_offsets_2c_fwd_inplace(
        q, k, cos, sin, positions, None, 0, False, True
    )


def prefill(q, k, v, starts):
    out = torch.empty_like(q)
    options = {"return_lse": True, "window_size": (-1, -1)}
    a, b = (
        aiter.flash_attn_varlen_func(q, k, v, starts, starts, 2, 2, causal=c, **options)
        for c in (False, True)
    )
    aiter.merge_attn_states(out, *a, *b)
    return (out,)


def flash_decode(q, k, v, key_cache, value_cache, table, lengths, slots, cos, sin, scale, starts):
    caches = key_cache, value_cache
    aiter.reshape_and_cache_flash(v, k, *caches, slots - 1, "fp8", scale, scale)
    out = fused_qk_rope_reshape_and_cache(
        q, k, v, *caches, slots, slots, cos, sin, scale, scale, True, True, q_out=q, k_out=k
    )[4]
    options = (40, None, "fp8", "NHD", 0.0, scale, scale, None, 256)
    torch.ops.aiter.paged_attention_v1(out, slots, q, *caches, 0.2, table, starts[:3], lengths, *options)
    return (out,)


def shuffled_decode(q, k, v, key_cache, value_cache, table, lengths, slots, k_scales, v_scales):
    caches, out = (key_cache, value_cache), torch.empty_like(q)
    aiter.reshape_and_cache_with_pertoken_quant(k, v, *caches, k_scales, v_scales, slots, True)
    options = (PAGE, 40, None, "fp8", k_scales, v_scales)
    aiter.paged_attention_rocm(out, slots, slots, slots, q, *caches, KV_HEADS, 0.2, table, lengths, *options)
    return out, aiter.pa_fwd_asm(q, *caches, table, lengths, 3, 1, k_scales, v_scales)


def row_scaled_layers(x, weight, shuffled, w_scale):
    fp8, total = shuffled.dtype, torch.empty_like(x)
    codes, scales = torch.empty_like(x, dtype=fp8), x.new_empty((x.shape[0], 1), dtype=torch.float32)
    aiter.rmsnorm2d_fwd_with_add_dynamicquant(codes, x, x, total, scales, weight, 1e-6)
    y = aiter.gemm_a8w8_bpreshuffle(codes, shuffled, scales, w_scale)
    codes, scale = aiter.per_tensor_quant_hip(y, quant_dtype=fp8)
    narrow, scales = aiter.get_hip_quant(aiter.QuantType.per_Token)(y)
    return (
        tgemm.mm(codes, shuffled, None, x.dtype, scale, w_scale[0]),
        aiter.gemm_a8w8_CK(narrow, narrow, scales, scales, None, x.dtype),
    )


def block_scaled_layers(x, weight, shuffled, w_scale):
    (codes, scales), _, k, _ = fused_rms_fp8_group_quant(x, weight, 1e-6, x, weight, transpose_scale=True)
    y = aiter.gemm_a8w8_blockscale_bpreshuffle(codes, shuffled, scales, w_scale)
    aiter.fused_qk_rmsnorm_group_quant(codes, scales, y, weight, transpose_scale=True)
    grouped = aiter.per_group_quant_hip(k, quant_dtype=codes.dtype, transpose_scale=True)
    return codes, scales, *grouped, *act_mul_and_fp8_group_quant(y, "silu", 128)


def mxfp4_layers(x):
    w, scales = dynamic_mxfp4_quant(x)
    y = batched_gemm_a16wfp4(x[None], w[None], scales[None], transpose_bm=True)
    return y, *aiter.per_1x32_f4_quant_hip(x, shuffle=True)


def latent_decode(q, k, cache, slots, cos, sin, scale, starts, page_starts, pages, ones, work, reduce):
    joined, out = torch.empty_like(q), q.new_empty((*q.shape[:2], 512))
    q, k = (q[..., :512], q[..., 512:]), (k[:, :512], k[:, 512:])
    aiter.concat_and_cache_mla(*k, cache, slots - 1, "fp8", scale)
    aiter.fused_qk_rope_concat_and_cache_mla(
        *q, *k, cache, joined, slots, scale, scale, slots, cos, sin, False, True
    )
    aiter.get_mla_metadata_v1(starts, page_starts, ones, 12, 1, True, ones, ones, work, reduce, ones, ones)
    batch = joined, cache.view(-1, 1, 1, 576), out, starts, page_starts, pages, ones, 1
    _, lse = mla_decode_fwd(*batch, 0.05, q_scale=scale, kv_scale=scale, return_lse=True)

    other, other_lse, merged = torch.empty_like(out), torch.empty_like(lse), torch.empty_like(out)
    moonmath.mla_decode_a16w8(*q, cache, other, ones, pages, page_starts, 0.05, 0.5, other_lse)
    moonmath.mla_dcp_lse_merge_ranks(torch.stack([out, other]), torch.stack([lse, other_lse]), merged, lse)
    return merged, lse


def routers(logits, bias, weights, ids):
    rows = torch.empty_like(ids[:, :2])
    aiter.topk_softmax(weights[:, :3], ids[:, :2], rows, logits, True, 1, "sigmoid")
    aiter.topk_sigmoid(weights[:, 3:5], ids[:, 2:4], logits)
    aiter.grouped_topk(logits, weights[:, 5:7], ids[:, 4:6], 4, 2, True, scoring_func="sigmoid")
    aiter.biased_grouped_topk(logits, bias, weights[:, 7:], ids[:, 6:], 4, 2, True, 2.5)
    pairs, _, _, totals, zeros = moe_sorting(ids, weights[:, :8], 8, 16, torch.bfloat16, 4)
    return rows, pairs[:24], totals, zeros


def expert_layers(x, w1, w2, s1, s2, fp4_w1, fp4_w2, fp4_s1, fp4_s2):
    routed = fused_topk(x, x[:, :4], 2, True)
    y = asm_moe_tkw1(x, w1, w2, *routed, s1, s2)
    options = None, aiter.ActivationType.Situv2, aiter.QuantType.per_1x32, False, fp4_s1, fp4_s2
    return (fused_moe(y, fp4_w1, fp4_w2, *routed, *options, beta=4.0, linear_beta=25.0, swiglu_limit=0.0),)


def hybrid_layers(q, k, v, g, state, starts, latents, slots, logits):
    out, state = chunk_gated_delta_rule_opt_vk(
        q, k, v, None, g, g.exp(), None, state, True, True, cu_seqlens=starts
    )
    queries = out[0, :2].repeat(1, 1, 18)
    values, chosen = logits.new_empty((2, 2)), slots.new_empty((2, 2))
    aiter.top_k_per_row_decode(logits, 1, starts[1:], chosen, 2, 8, 1, 2, values=values)
    return state, values, *sparse_mla_fwd(queries, latents, starts, slots, 0.1, return_lse=True)


def qwens_decode(x, ba, history, weight, a_log, state, starts, slots):
    z, out = torch.empty_like(x[:, :64]), torch.empty_like(x[:, :64])
    qkv, b, a = fused_reshape_causal_conv1d_update_single_token(
        x, 2, 1, 2, 32, 32, ba, z, out, history, weight, None, "silu", slots
    )
    batch = {"initial_state": state, "cu_seqlens": starts, "ssm_state_indices": slots}
    result, _ = fused_rearrange_sigmoid_gated_delta_rule(
        A_log=a_log,
        a=a,
        b=b,
        dt_bias=a_log,
        qkv=qkv,
        key_dim=32,
        value_dim=64,
        head_k_dim=32,
        head_v_dim=32,
        **batch,
    )
    codes, scales = aiter.pertoken_quant(z, x_scale=z[0])
    return result, out, codes, *aiter.pertoken_quant(z, scales), *aiter.per_tensor_quant(z)


def expert_stages(x, w1, w1_scales, w2, w2_scales):
    data, gather, scatter = routing(x[:, :4], 2)
    swiglu = {"apply_swiglu": True, "alpha": 1.702}
    h = moe_gemm_a16w4(x, w1, None, w1_scales, routing_data=data, gather_indx=gather, **swiglu)
    return (moe_gemm_a16w4(h, w2, None, w2_scales, routing_data=data, scatter_indx=scatter),)


def arguments_of(step):
    """The same arguments on every call."""
    torch.manual_seed(0)
    q, k, v = (x.contiguous() for x in qkv(3))
    batch = int32([[4, 1, 6], [2, -1, -1], [0, 5, -1]]), int32([40, 5, 17]), torch.tensor([103, 36, 80])
    if step is dense_layers:
        return normal((3, 64)), normal((64,)), shuffle_weight(normal((64, 64)))
    if step in (row_scaled_layers, block_scaled_layers):
        w_scale = torch.rand((256, 1) if step is row_scaled_layers else (2, 2))
        return normal((3, 256)), normal((256,)), shuffle_weight(normal((256, 256), aiter.dtypes.fp8)), w_scale
    if step is mxfp4_layers:
        return (normal((3, 64)),)
    if step is latent_decode:
        cache = normal((3, 16, 576), aiter.dtypes.fp8).view(torch.uint8)
        lists = [0, 1, 2, 3], [0, 6, 9, 30], list(range(30)), [1, 1, 1], [7, 7], [7, 7, 7, 7]
        inputs = normal((3, 12, 576)), normal((3, 576)), cache, torch.tensor([5, 8, 29])
        return *inputs, *tables(32), torch.tensor(0.5), *map(int32, lists)
    if step is routers:
        return normal((3, 8)), normal((8,)), torch.zeros(3, 9), torch.zeros(3, 8, dtype=torch.int32)
    if step is expert_layers:
        fp8 = (shuffle_weight(normal((4, n, 128), aiter.dtypes.fp8)) for n in (256, 128))
        fp4 = (shuffle_weight(torch.randint(256, (4, n, 64), dtype=torch.uint8)) for n in (256, 128))
        powers = (shuffle_scale(torch.randint(121, 125, (4 * n, 4), dtype=torch.uint8)) for n in (256, 128))
        return normal((3, 128)), *fp8, torch.rand(4, 256) / 8, torch.rand(4, 128) / 8, *fp4, *powers
    if step is hybrid_layers:
        delta = *normal((3, 1, 3, 2, 32)), -torch.rand(1, 3, 2), torch.randn(2, 2, 32, 32), int32([0, 1, 3])
        return *delta, scaled_latents().view(torch.uint8), int32([40, 2, 7]), torch.randn(2, 8)
    if step is qwens_decode:
        layer = normal((3, 3, 128)).mT, normal((128, 4)), torch.rand(2), torch.randn(3, 2, 32, 32)
        return normal((3, 192)), normal((3, 4)), *layer, int32([0, 1, 2]), int32([2, 1])
    if step is expert_stages:
        return normal((3, 64)), *(x.mT for n in (128, 64) for x in mxfp4_experts(4, n, 64)[:2])
    if step is rotations:
        return q, k, *tables(16), torch.tensor([3, 0, 9])
    if step is prefill:
        return q, k, v, int32([0, 1, 3])
    if step is flash_decode:
        caches = (side.view(torch.uint8) for side in laid_out(dense_cache(fp8=True), "NHD"))
        return q, k, v, *caches, *batch, *tables(32, rows=112), torch.tensor(0.5), int32([0, 1, 2, 3])
    scales = (torch.rand(BLOCKS, KV_HEADS, PAGE) for _ in "kv")
    return q, k, v, *laid_out(dense_cache(fp8=True), "shuffled"), *batch, *scales


@pytest.fixture(
    params=[
        dense_layers,
        rotations,
        prefill,
        flash_decode,
        shuffled_decode,
        row_scaled_layers,
        block_scaled_layers,
        mxfp4_layers,
        latent_decode,
        routers,
        expert_layers,
        hybrid_layers,
        qwens_decode,
        expert_stages,
    ]
)
def step(request):
    aiter.install()
    torch.compiler.reset()
    return request.param


def assert_as_eager(step, arguments, results):
    eager_arguments = arguments_of(step)
    expected = (*step(*eager_arguments), *eager_arguments)
    for got, want in zip((*results, *arguments), expected, strict=True):
        assert_same(got, want)


@pytest.mark.usefixtures("device")
def test_compiles_whole(step):
    arguments = arguments_of(step)
    assert_as_eager(step, arguments, torch.compile(step, fullgraph=True, backend="aot_eager")(*arguments))


def test_compiles_with_symbolic_sizes(step):
    arguments = arguments_of(step)
    compiled = torch.compile(step, fullgraph=True, backend="eager", dynamic=True)
    assert_as_eager(step, arguments, compiled(*arguments))


def test_replays_in_a_cuda_graph(step, device):
    if device.type == "cpu":
        pytest.skip("a CUDA graph needs a GPU")
    step(*arguments_of(step))
    arguments, graph = arguments_of(step), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*arguments)
    graph.replay()
    assert_as_eager(step, arguments, results)
