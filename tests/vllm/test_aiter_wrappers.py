"""vLLM's own AITER code, driven with CPU tensors after `tenon.aiter.install()`.

Only the check for an AMD card is replaced. Every call goes through vLLM's wrapper, and its `torch.ops`
operator if it has one.
"""

import importlib
from types import SimpleNamespace

import pytest
import torch
from vllm._aiter_ops import _check_aiter_mla_fp8_support
from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe
from vllm.v1.attention.backends import rocm_aiter_fa as fa

import tenon.aiter
from tenon import Experts, KvCache, Quantized, Rotation, Scheme, reference
from tenon._testing.memory import BF16, int32, normal
from tests.aiter.forms import (
    HEADS,
    KV_HEADS,
    PAGE,
    SIZE,
    assert_near,
    dense_cache,
    laid_out,
    qkv,
    tables,
    transposed,
)

FP8 = torch.float8_e4m3fn
TOKENS, GROUPS = Scheme(FP8), Scheme(FP8, 128)
EPS = 1e-5
SLACK = 2**-7  # Attention's weights are rounded to bf16.


def assert_quantises(codes, scales, values):
    """A code is within half a step of its value: an eighth of a binade, or 1 / 254 of int8's range."""
    error = (reference.dequantize(Quantized(codes, scales)) - values).abs()
    assert (error <= values.abs() / 16 + values.abs().max() / 250).all()


def test_the_probes_of_signatures(ops):
    assert _check_aiter_mla_fp8_support()
    assert ops.mla_decode_supports_non_causal()
    assert ops.topk_softmax_supports_fused_sigmoid()
    assert ops.fused_moe_supports_gate_mode()
    assert ops.fused_moe_supports_quant_dtype_a()
    assert ops.get_aiter_activation_type("situ") == tenon.aiter.ActivationType.Situv2
    assert ops.get_aiter_quant_type("per_128x128") == tenon.aiter.QuantType.per_128x128
    assert ops.are_gdn_triton_kernels_available()
    # What Tenon lacks must read as absent, so that vLLM takes another path.
    assert not ops.fused_moe_supports_heterogeneous_shared_expert(8)
    assert not ops.is_per_token_w8a8_gemm_tuned(128, 128, FP8)


def test_norms(ops):
    importlib.import_module("vllm.kernels.aiter_ops")
    x, residual, gain = normal((5, 256)), normal((5, 256)), normal((256,))
    alone, added = reference.rms_norm(x, gain, EPS), reference.add_rms_norm(x, residual, gain, EPS)
    for norm in (ops.rms_norm, torch.ops.vllm_aiter.rms_norm):
        assert_near(norm(x, gain, EPS), alone)
    for norm in (ops.rms_norm2d_with_add, torch.ops.vllm_aiter.fused_add_rms_norm):
        for got, expected in zip(norm(x, residual, gain, EPS), added, strict=True):
            assert_near(got, expected)

    assert_quantises(*ops.get_rmsnorm_fused_dynamic_quant_op()(x, gain, EPS, torch.int8), alone)
    assert_quantises(*ops.get_rmsnorm_group_fused_quant_op()(x, gain, EPS, 128), alone)
    for codes, total, scales in (
        ops.get_rmsnorm_fused_add_dynamic_quant_op()(x, residual, gain, EPS, FP8),
        ops.get_rmsnorm_group_add_fused_quant_op()(x, residual, gain, EPS, 128),
    ):
        assert_quantises(codes, scales, added[0])
        assert_near(total, added[1])


def test_mlas_paired_norms(ops):
    (q, kv), q_gain, kv_gain = normal((5, 384)).split([256, 128], 1), normal((256,)), normal((128,))
    expected = reference.rms_norm(q, q_gain, EPS), reference.rms_norm(kv, kv_gain, EPS)
    arguments = q, q_gain, kv, kv_gain, EPS, EPS
    for got, want in zip(ops.get_fused_mla_dual_rms_norm_op()(*arguments), expected, strict=True):
        assert_near(got, want)
    for codes, scales, second in (
        ops.get_fused_mla_dual_rms_norm_per_token_quant_op()(*arguments),
        ops.get_fused_mla_dual_rms_norm_group_quant_op()(*arguments, 128, False),
    ):
        assert_quantises(codes, scales, expected[0])
        assert_near(second, expected[1])


def test_quantisers(ops):
    x = normal((5, 512))
    assert_quantises(*ops.per_tensor_quant(x, FP8), x)
    assert_quantises(*ops.per_tensor_quant(x, FP8, torch.tensor([0.02])), x)
    assert_quantises(*ops.per_token_quant(x, torch.int8), x)
    assert_quantises(*ops.group_fp8_quant(x), x)
    assert_quantises(*ops.get_act_mul_fused_fp8_group_quant_op()(x, 128), reference.gated_activation(x))


def test_products(ops):
    x, bias = normal((5, 256)), normal((128,))
    for dtype in (torch.int8, FP8):
        a, w = Quantized(*ops.per_token_quant(x, dtype)), tenon.quantize(normal((128, 256)), Scheme(dtype))
        got = ops.w8a8_gemm(a.codes, w.codes, a.scales, w.scales, bias, BF16)
        assert_near(got, reference.scaled_linear(a, w, bias))
    got = ops.preshuffled_per_token_w8a8_gemm(a.codes, ops.shuffle_weight(w.codes), a.scales, w.scales)
    assert_near(got, reference.scaled_linear(a, w))

    a, w = Quantized(*ops.group_fp8_quant(x)), Quantized(normal((128, 256), FP8), torch.rand(1, 2))
    expected = reference.scaled_linear(a, w)
    for product in (ops.gemm_a8w8_blockscale, ops.triton_gemm_a8w8_blockscale):
        assert_near(product(a.codes, w.codes, a.scales, w.scales, [128, 128]), expected)
    codes, scales = ops.group_fp8_quant(x, transpose_scale=True)
    assert torch.equal(scales, transposed(a.scales))
    assert_near(
        ops.gemm_a8w8_blockscale_bpreshuffle(codes, ops.shuffle_weight(w.codes), scales, w.scales), expected
    )


def test_batched_products(ops):
    x, w = normal((4, 5, 128)), Quantized(normal((4, 32, 128), FP8), torch.tensor(0.1))
    got = ops.triton_fp8_bmm(x, *w, transpose_bm=True)
    assert_near(got.transpose(0, 1), reference.batched_linear(x, w))

    codes, scales = tenon.quantize(normal((4 * 32, 128)), Scheme(torch.float4_e2m1fn_x2, 32, "even"))
    w = Quantized(codes.view(4, 32, 64), scales.view(4, 32, 4))
    out = torch.empty(5, 4, 32, dtype=BF16)
    ops.batched_gemm_a16wfp4(
        x, *(each.view(torch.uint8) for each in w), out, transpose_bm=True, prequant=True
    )
    assert_near(out.transpose(0, 1), reference.batched_linear(x, w))


def test_routers(ops):
    logits, bias = torch.randn(5, 32), torch.randn(32)
    weights, ids, spare = torch.empty(5, 4), *torch.empty(2, 5, 4, dtype=torch.int32)

    def assert_routed(**options):
        expected = reference.route(logits, 4, **options)
        assert_near(weights, expected[0])
        assert torch.equal(ids, expected[1].int())

    groups = {"groups": 4, "kept_groups": 2, "renormalize": True, "scale": 2.5}
    ops.topk_softmax(weights, ids, spare, logits, True)
    assert_routed(renormalize=True)
    ops.topk_sigmoid(weights, ids, spare, logits, False)
    assert_routed(scoring="sigmoid")
    ops.grouped_topk(logits, weights, ids, 4, 2, True, "softmax", 2.5)
    assert_routed(**groups)
    ops.biased_grouped_topk(logits, bias, weights, ids, 4, 2, True, 2.5)
    assert_routed(scoring="sigmoid", bias=bias, **groups)
    weights, ids = ops.fused_topk(normal((5, 8)), logits, 4, False)
    assert_routed()


@pytest.mark.parametrize(
    ("method", "scheme", "scale_shapes"),
    [
        ("NO", "none", None),
        ("PER_TENSOR", "tensor", [(4, 1, 1), (4, 1, 1)]),
        ("PER_TOKEN", "token", [(4, 256, 1), (4, 256, 1)]),
        ("BLOCK_128x128", "block", [(4, 2, 2), (4, 2, 1)]),
    ],
)
def test_experts(ops, method, scheme, scale_shapes):
    x, routing = normal((5, 256)), tenon.route(torch.randn(5, 4), 2)
    w1, w2 = ((normal((4, 256, k)) / 16).to(FP8 if scale_shapes else BF16) for k in (256, 128))
    scales = [torch.rand(shape) + 0.5 for shape in scale_shapes] if scale_shapes else [None, None]
    layer = x, *routing, Experts(w1, scales[0]), Experts(w2, scales[1])
    got = ops.fused_moe(
        *(x, *ops.shuffle_weights(w1, w2), *routing),
        quant_method=rocm_aiter_moe.QuantMethod[method].value,
        w1_scale=scales[0],
        w2_scale=scales[1],
    )
    assert_near(got, reference.moe(*layer, scheme=scheme), 2**-6)
    if scheme == "token":
        got = ops.asm_moe_tkw1(x, *ops.shuffle_weights(w1, w2), *routing, *scales)
        assert_near(got, reference.moe(*layer, scheme=scheme, weight_first=True), 2**-6)


def test_mxfp4_experts_with_situ(ops):
    def experts(n, k):
        codes, scales = tenon.quantize(normal((4 * n, k)) / 16, Scheme(torch.float4_e2m1fn_x2, 32, "even"))
        return Experts(codes.view(4, n, k // 2), scales.view(4, n, k // 32))

    x, routing = normal((5, 256)), tenon.route(torch.randn(5, 4), 2)
    w1, w2 = experts(512, 256), experts(256, 256)
    got = ops.fused_moe(
        *(x, ops.shuffle_weight_a16w4(w1.weight, 16, True), ops.shuffle_weight_a16w4(w2.weight, 16, False)),
        *routing,
        activation_method=ops.get_aiter_activation_type("situ").value,
        quant_method=ops.get_aiter_quant_type("per_1x32").value,
        w1_scale=ops.shuffle_scale_a16w4(w1.scales.flatten(0, 1), 4, True),
        w2_scale=ops.shuffle_scale_a16w4(w2.scales.flatten(0, 1), 4, False),
        gate_mode="interleave",
        beta=4.0,
        linear_beta=25.0,
    )
    situ = {"scheme": "mxfp4", "activation": "situ", "beta": 4.0, "linear_beta": 25.0}
    assert_near(got, reference.moe(x, *routing, w1, w2, **situ), 2**-6)


def test_rope(ops):
    (q, k, _), (cos, sin), positions = qkv(5), tables(SIZE // 2), torch.arange(5) * 3
    expected = reference.rope(q, k, Rotation(positions, cos, sin, "gptj"))
    table = torch.cat([cos, sin], 1)
    ops.get_triton_rotary_embedding_op()(positions, q.flatten(1), k.flatten(1), SIZE, table, False)
    assert_near(q, expected[0])
    assert_near(k, expected[1])


@pytest.mark.parametrize("cache_type", ["auto", "fp8"])
@pytest.mark.parametrize("window", [None, 4])
def test_the_attention_back_end_on_a_decode_and_a_prefill(ops, monkeypatch, cache_type, window):
    """With no window the decode goes to `torch.ops.aiter`, and with one to `unified_attention`."""
    monkeypatch.setattr(fa.current_platform, "fp8_dtype", lambda: FP8)
    backend = fa.AiterFlashAttentionImpl(HEADS, SIZE, 0.1, KV_HEADS, None, window, cache_type)
    layer = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(0.25))
    packed = normal((3, KV_HEADS, PAGE, 2 * SIZE), FP8 if cache_type == "fp8" else BF16)
    stored = packed.view(torch.uint8) if cache_type == "fp8" else packed
    (q, k, v), (cos, sin) = qkv(7), tables(SIZE // 2)
    table, lengths, starts = int32([[2, 0], [1, 0]]), int32([20, 6]), int32([0, 1, 7])
    positions, slots = torch.tensor([19, *range(6)]), torch.tensor([3, *range(16, 22)])

    rotated = reference.rope(q, k, Rotation(positions, cos, sin, "neox"))
    assert backend.fused_rope_kvcache_supported()
    backend.do_rope_and_kv_cache_update(
        layer, q, k, v, positions, torch.cat([cos, sin], 1), True, stored, slots
    )
    assert_near(q, rotated[0])
    cache = KvCache(*packed.chunk(2, -1), "hnd", *(vars(layer).values() if cache_type == "fp8" else ()))
    written = cache.k[1, :, :6].double().transpose(0, 1) * (0.5 if cache_type == "fp8" else 1)
    torch.testing.assert_close(written, rotated[1][1:], rtol=2**-4, atol=2**-7)

    metadata = fa.AiterFlashAttentionMetadata(
        *(7, starts, 20, lengths, slots, table, True),
        *(1, 1, 1, 0, 0),  # One decode of one token, one prefill, and no extension
        fa.AiterFlashAttentionDecodeMetadata(1),
        fa.AiterFlashAttentionPrefillMetadata(6, 6, starts[1:] - 1),
        *(None, None, None),
    )
    out = torch.empty(7, HEADS, SIZE, dtype=BF16)
    backend.forward(layer, q, k, v, stored, metadata, out)
    options = {"scale": 0.1, "causal": True, "window": (window - 1, 0) if window else (-1, -1)}
    assert_near(out[:1], reference.paged_attention(q[:1], cache, table[:1], lengths[:1], **options), SLACK)
    prefill = reference.varlen_attention(q[1:], k[1:], v[1:], int32([0, 6]), int32([0, 6]), **options)
    assert_near(out[1:], prefill, SLACK)


def test_decode_from_a_shuffled_cache(ops):
    q, dense, table, lengths = qkv(2)[0], dense_cache(), int32([[4, 1], [2, 0]]), int32([30, 5])
    (k, v), one = laid_out(dense, "shuffled"), torch.ones(1)
    out = torch.empty(2, HEADS, SIZE, dtype=BF16)
    ops.pa_fwd_asm(q, k, v, table, lengths, 2, one, one, out)
    assert_near(out, reference.paged_attention(q, dense, table, lengths), SLACK)
    ops.paged_attention_common(q, k, v, *[one] * 3, 30, table, lengths, 2, 0.3, *[one] * 4, out, "auto")
    assert_near(out, reference.paged_attention(q, dense, table, lengths, scale=0.3), SLACK)


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_mla_decode(ops, dtype):
    q, cache, scale = normal((3, 12, 576), dtype), normal((40, 1, 576), dtype), torch.tensor(0.5)
    starts = int32([0, 2, 3])
    pages = tenon.PageList(torch.randperm(40).int(), int32([0, 31, 40]), int32([1, 1]))
    scales = {"q_scale": scale, "kv_scale": scale}
    expected_lse = torch.empty(12, 3, dtype=torch.float64)
    expected = reference.mla_attention(
        *(*q.split(512, -1), cache, pages, None),
        **{"scale": 0.05, "cu_seqlens_q": starts, "lse": expected_lse, **(scales if dtype == FP8 else {})},
    )
    outs = torch.empty(2, 3, 12, 512, dtype=BF16)
    batch = 0.05, starts, 2, pages[1], pages[0], pages[2]
    ops.mla_decode_fwd(q, cache, outs[0], *batch, **scales)
    lse = ops.mla_decode_fwd_lse(q, cache, outs[1], *batch, **scales)
    assert_near(outs, expected.expand_as(outs), SLACK)
    assert_near(lse.T, expected_lse)
