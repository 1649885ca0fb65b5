"""What Qwen3.5, Kimi-K3, DeepSeek-V3.2 and gpt-oss on gfx942 add to the paths of aiter_paths.py."""

from types import SimpleNamespace

import pytest
import torch

from tenon import Decay, GatedNorm, IndexKeys, Scheme, ShortConv, reference
from tenon._testing.memory import BF16, FP32, int32, normal
from tenon.aiter import QuantType
from tenon.aiter.ops.triton.causal_conv1d_update_single_token import (
    fused_reshape_causal_conv1d_update_single_token,
)
from tenon.aiter.ops.triton.gated_delta_net.fused_rearrange_sigmoid_gdr import (
    fused_rearrange_sigmoid_gated_delta_rule,
)
from tenon.aiter.utility.fp4_utils import e8m0_shuffle
from tests.aiter.forms import alternating, assert_near, chosen_slots, mxfp4_experts, scaled_latents
from tests.vllm.aiter_paths import MXFP4, card, gfx950  # noqa: F401
from tests.vllm.test_aiter_wrappers import EPS, FP8, SLACK, assert_quantises

CHUNK_SLACK = 2**-6


def test_qwens_prefill(ops):
    assert ops.is_gdn_flydsl_prefill_available()
    q, k, v = (normal((1, 45, heads, 128)) for heads in (1, 1, 2))
    g, beta, state, starts = (
        -torch.rand(1, 45, 2),
        torch.rand(1, 45, 2),
        normal((2, 2, 128, 128), FP32),
        int32([0, 5, 45]),
    )
    plan = ops.build_gdn_flydsl_prefill_metadata([5, 40], starts)
    out, final = ops.gdn_flydsl_prefill(q, k, v, g, beta, state, True, starts, plan, True)
    tokens = (x[0] for x in (q, k, v, g, beta))
    expected = reference.gated_delta_rule(*tokens, state, cu_seqlens=starts, sigmoid_beta=False)
    assert_near(out[0], expected, CHUNK_SLACK)
    assert_near(final, state, CHUNK_SLACK)


@pytest.mark.parametrize("layout", ["flat", "interleaved"])
def test_qwens_decode(ops, monkeypatch, layout):
    """Two decodes in a graph that was captured for three, with four rows of inputs."""
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as module

    assert ops.are_gdn_triton_kernels_available()
    # The module binds these two when it is first imported, and only if that probe is true by then.
    for function in (
        fused_reshape_causal_conv1d_update_single_token,
        fused_rearrange_sigmoid_gated_delta_rule,
    ):
        monkeypatch.setattr(module, f"gdn_aiter_{function.__name__}", function, raising=False)
    (q, k), (v, z), (b, a) = normal((2, 4, 2, 128)), normal((2, 4, 4, 128)), normal((2, 4, 4))
    runs = 2 if layout == "interleaved" else 1
    qkvz, ba = (torch.cat([x.view(4, runs, -1) for x in xs], 2).flatten(1) for xs in ((q, k, v, z), (b, a)))
    conv, decay = ShortConv(normal((1024, 4)), normal((3, 3, 1024))), Decay(torch.rand(4), normal((4,)))
    state, slots = normal((3, 4, 128, 128), FP32), int32([2, 1, 0])

    layer = SimpleNamespace(prefix="gdn", kv_cache=(conv.state.clone(), state.clone()), qkvz_layout=layout)
    vars(layer).update(
        num_k_heads=2, num_v_heads=4, head_k_dim=128, head_v_dim=128, key_dim=256, value_dim=512
    )
    vars(layer).update(tp_size=1, activation="silu", A_log=decay.a_log, dt_bias=decay.dt_bias)
    layer.conv1d = SimpleNamespace(weight=conv.weight[:, None], bias=None)
    batch = SimpleNamespace(num_actual_tokens=3, num_decodes=2, non_spec_state_indices_tensor=slots)
    batch.non_spec_query_start_loc = int32([0, 1, 2, 2])
    z_out, out = torch.full((2, 4, 4, 128), torch.nan, dtype=BF16)
    module.QwenGatedDeltaNetAttention._forward_core_decode_aiter(layer, qkvz, ba, z_out, out, batch)

    expected = reference.gated_delta_rule(
        *(x[:2] for x in (q, k, v, a, b)), state, slots[:2], conv=conv, decay=decay
    )
    assert_near(out[:2], expected, SLACK)
    assert torch.equal(z_out[:3], z[:3]) and not z_out[3:].any() and not out[2:].any()
    assert torch.equal(layer.kv_cache[0], conv.state)
    assert_near(layer.kv_cache[1], state, SLACK)


def test_qwens_gated_norm(ops):
    x, z, weight = normal((5, 128)), normal((5, 128)), normal((128,))
    got = ops.get_fused_rms_gated_fp8_group_quant_op()(x, weight, None, z, EPS, True, "silu", 128)
    assert_quantises(*got, reference.gated_rms_norm(x, z, weight, EPS))


def test_kimi_k3s_decode_and_prefill(ops):
    from vllm.models.kimi_k3.amd.ops.kda_prefill import chunk_kda_prefill

    assert ops.is_kda_gluon_decode_available() and ops.is_kda_gluon_prefill_available()
    mixed, (a, z), b, slots = normal((2, 3 * 64)), normal((2, 2, 2, 32)), normal((2, 2)), int32([2, 1])
    tokens, decay = (*mixed.view(2, 3, 2, 32).unbind(1), a, b), Decay(torch.rand(2), torch.randn(2, 32), -5.0)
    conv, norm = (
        ShortConv(torch.randn(192, 4), normal((3, 3, 192))),
        GatedNorm(z, normal((32,)), EPS, "sigmoid"),
    )
    state, out = normal((3, 2, 32, 32), FP32), torch.empty_like(z)
    expected_state, history = state.clone(), conv.state.clone()
    ops.kda_fused_recurrent_packed_decode(
        *(mixed, a, b, decay.a_log, decay.dt_bias.flatten(), -5.0, state, slots, history.mT),
        *(conv.weight.view(3, 64, 4).mT.contiguous(), z, norm.weight, EPS, out),
    )
    expected = reference.gated_delta_rule(*tokens, expected_state, slots, conv=conv, decay=decay, norm=norm)
    assert_near(out, expected, SLACK)
    assert torch.equal(history, conv.state)

    batch = {"cu_seqlens": int32([0, 2])}
    out, _ = chunk_kda_prefill(
        *(x[None] for x in tokens),
        A_log=decay.a_log,
        g_bias=decay.dt_bias.flatten(),
        lower_bound=-5.0,
        backend="gluon",
        state_cache=state,
        state_indices=slots[:1],
        has_initial_state=torch.tensor([True]),
        **batch,
    )
    expected = reference.gated_delta_rule(*tokens, expected_state, slots[:1], decay=decay, **batch)
    assert_near(out[0], expected, CHUNK_SLACK)
    assert_near(state, expected_state, CHUNK_SLACK)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_indexer(ops, monkeypatch, arch):
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse as sparse

    card(monkeypatch, arch)
    monkeypatch.setattr("vllm.utils.platform_utils.num_compute_units", lambda *_: 304)
    monkeypatch.setattr(sparse, f"_ON_{arch.upper()}", True)
    monkeypatch.setattr(sparse, "_USE_FUSED_PAGED_MQA_LOGITS", True)
    monkeypatch.setattr(sparse, "get_cdna_version", lambda: 3 if arch == "gfx942" else 4)
    monkeypatch.setattr(sparse, "_decode_logits_workspace", lambda *shape: torch.empty(shape))
    q, weights, ends = normal((2, 8, 128), FP8), torch.rand(2, 8), int32([40, 5])

    def assert_logits(got, keys):
        expected = reference.index_logits(q, weights, keys, ends)
        assert_near(got.where(~expected.isnan(), 0), expected.nan_to_num(), 2**-7)

    keys = IndexKeys(normal((48, 128), FP8), scales=torch.rand(48))
    assert_logits(
        sparse.rocm_fp8_mqa_logits(q, (keys.codes, keys.scales[:, None]), weights, 0 * ends, ends), keys
    )

    keys = IndexKeys(torch.zeros(6, 16, 132).to(FP8), torch.randperm(6).int().view(2, 3), shuffled=True)
    reference.write_index_cache(normal((96, 128)), keys.codes, torch.arange(96), shuffled=True)
    cache = keys.codes.view(torch.uint8)[:, :, None]
    logits = sparse.rocm_fp8_paged_mqa_logits(q[:, None], cache, weights, ends, keys.block_table, None, 48)
    assert_logits(logits, keys)
    chosen = torch.empty(2, 8, dtype=torch.int32)
    ops.indexer_top_k_decode(logits, 1, ends[:, None], chosen, 8)
    assert torch.equal(chosen, reference.top_keys(logits, ends, 8))


def test_sparse_mla(ops):
    """The back end gives a plain cache to `mla_decode_fwd`, and one of `fp8_ds_mla` to `sparse_mla_fwd`."""
    from vllm.v1.attention.backends.mla.rocm_aiter_mla_sparse import ROCMAiterMLASparseImpl

    q, cache, (table, starts, slots) = normal((3, 16, 576)), normal((48, 1, 576)), chosen_slots([9, 20, 1])
    backend = SimpleNamespace(num_heads=16, sinks=None, kv_lora_rank=512, scale=0.05, kv_cache_dtype="auto")
    layer = SimpleNamespace(_q_scale=torch.ones(()), _k_scale=torch.ones(()))
    batch = SimpleNamespace(paged_kv_indptr=starts, paged_kv_indices=slots, qo_indptr=int32([0, 1, 2, 3]))
    vars(batch).update(paged_kv_last_page_len=int32([1, 1, 1]), attn_out_dtype=BF16, work_meta_data=None)
    vars(batch).update(num_prefills=0, num_decodes=3, num_decode_tokens=3, max_query_len=1)
    out, _ = ROCMAiterMLASparseImpl._forward_mla(backend, layer, q, cache, batch)
    assert_near(out, reference.sparse_mla_attention(*q.split(512, 2), cache, table, scale=0.05), SLACK)

    cache = scaled_latents().view(48, 1, -1)
    ops.triton_sparse_mla_fwd(q, cache.view(torch.uint8), out, 0.05, starts, slots, has_invalid=False)
    assert_near(out, reference.sparse_mla_attention(*q.split(512, 2), cache, table, scale=0.05), 2 * SLACK)


@pytest.mark.parametrize(("model", "tokens"), [("gpt-oss", 1), ("gpt-oss", 9), ("DeepSeek-V3", 9)])
def test_mxfp4_experts_on_gfx942(ops, monkeypatch, model, tokens):
    """The weights are as triton_kernels holds them there: transposed views of the checkpoint's."""
    from vllm.model_executor.layers.fused_moe.experts import aiter_mxfp4_w4a16_moe as layer
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils

    def held(x):
        return SimpleNamespace(storage=SimpleNamespace(data=x.mT))

    card(monkeypatch, "gfx942")
    monkeypatch.setattr(mxfp4_utils, "weight_mx_scale", held)
    monkeypatch.setattr("vllm.distributed.get_tensor_model_parallel_world_size", lambda: 1)
    x, logits, w1, w2 = (
        normal((tokens, 128)),
        normal((tokens, 8)),
        mxfp4_experts(8, 128, 128),
        mxfp4_experts(8, 128, 64),
    )
    first = alternating(w1)
    settings = SimpleNamespace(w1_precision=first.scales, w2_precision=w2.scales, gemm1_alpha=1.702)
    vars(settings).update(w1_bias=first.bias, w2_bias=w2.bias, gemm1_clamp_limit=None)
    options, router, activation = {}, {}, {"activation": "swiglu", "limit": 7.0}
    if model == "DeepSeek-V3":
        settings.gemm1_alpha, bias, activation = None, torch.rand(8), {}
        options = {"activation": layer.MoEActivation.SILU, "score_mode": "sigmoid"}
        options |= {"num_expert_group": 4, "topk_group": 2, "e_score_correction_bias": bias}
        router = {"scoring": "sigmoid", "groups": 4, "kept_groups": 2, "bias": bias}
    got = layer.aiter_triton_kernel_w4a16_moe_forward(
        x, held(first.weight), held(w2.weight), logits, 4, True, quant_config=settings, **options
    )
    chosen = reference.route(logits, 4, renormalize=True, **router)
    assert_near(got, reference.moe(x, *chosen, w1, w2, scheme="mxfp4", **activation), 2**-6)


@pytest.mark.parametrize("ranks", [1, 4])
def test_gpt_oss_with_fp8_activations_on_gfx950(ops, monkeypatch, ranks):
    """With up to two ranks, vLLM swizzles the scales."""
    from vllm.model_executor.layers.fused_moe.experts import aiter_mxfp4_w4a8_moe as layer
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils

    def held(x, **more):
        return SimpleNamespace(storage=SimpleNamespace(data=x.mT), **more)

    def precision(scales):
        if ranks == 1:  # By row // 32, column // 8, column % 4, row % 16, column // 4 % 2 and row // 16 % 2
            tiles = scales.view(len(scales), -1, 2, 16, scales.shape[2] // 8, 2, 4)
            scales = tiles.permute(0, 1, 4, 6, 3, 5, 2).flatten(2)
        return held(scales, flex_ctx=SimpleNamespace(lhs_data=SimpleNamespace(scale=scale)))

    card(monkeypatch, "gfx950")
    monkeypatch.setattr(mxfp4_utils, "weight_mx_scale", lambda given: given)
    monkeypatch.setattr("vllm.distributed.get_tensor_model_parallel_world_size", lambda: ranks)
    x, logits, scale = normal((9, 256)), normal((9, 4)), torch.tensor(2.0**-7)
    w1, w2 = mxfp4_experts(4, 512, 256), mxfp4_experts(4, 256, 256)
    first = alternating(w1)
    settings = SimpleNamespace(w1_precision=precision(first.scales), w2_precision=precision(w2.scales))
    vars(settings).update(w1_bias=first.bias.float(), w2_bias=w2.bias.float(), use_mxfp4_w4a8=True)
    got = layer.aiter_triton_kernel_w4a8_moe_forward(
        *(x, held(first.weight, shape=(4, 256, 512)), held(w2.weight, shape=(4, 256, 256)), logits, 2, True),
        quant_config=settings,
        unpadded_N_w1=512,
        unpadded_K_w1=256,
    )
    rounded = reference.dequantize(reference.quantize(x, Scheme(FP8, "tensor", static_scale=scale))).to(BF16)
    chosen = reference.route(logits, 2, renormalize=True)
    expected = reference.moe(rounded, *chosen, w1, w2, scheme="mxfp4", activation="swiglu", limit=7.0)
    assert_near(got, expected, 2**-6)


def test_kimi_k3s_experts_on_gfx950(ops):
    """By default gate and up stay apart. A rank's 384 columns have 12 scales, which the shuffle pads."""
    x, routing = normal((5, 256)), reference.route(torch.randn(5, 4), 2)
    w1, w2 = (mxfp4_experts(4, n, k)._replace(bias=None) for n, k in ((768, 256), (256, 384)))
    first, second = (ops.shuffle_weight_a16w4(w.weight.view(MXFP4.dtype), 16, False) for w in (w1, w2))
    got = ops.fused_moe(
        *(x, first, second, routing[0].float(), routing[1].int()),
        activation_method=ops.get_aiter_activation_type("situ").value,
        quant_method=QuantType.per_1x32,
        w1_scale=ops.shuffle_scale_a16w4(w1.scales.flatten(0, 1), 4, False),
        w2_scale=e8m0_shuffle(w2.scales.flatten(0, 1)),
        gate_mode="separated",
        beta=4.0,
        linear_beta=25.0,
    )
    situ = {"scheme": "mxfp4", "activation": "situ", "beta": 4.0, "linear_beta": 25.0}
    assert_near(got, reference.moe(x, *routing, w1, w2, **situ), 2**-6)
