"""The default AITER paths of vLLM 0.35 and 0.36, driven with CPU tensors by test_aiter_releases.py.

Only the questions about the card are answered for vLLM: it is a gfx950.
"""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from vllm.model_executor.kernels.linear.mxfp4.aiter import AiterMxfp4LinearKernel
from vllm.model_executor.layers.fused_moe.oracle import mxfp4
from vllm.v1.attention.backends.mla import rocm_aiter_mla as mla

import tenon
from tenon import Experts, KvCache, Quantized, Scheme, reference
from tenon._testing.memory import BF16, int32, normal
from tests.aiter.forms import HEADS, KV_HEADS, PAGE, SIZE, alternating, assert_near, mxfp4_experts
from tests.vllm.test_aiter_wrappers import (  # noqa: F401  (These wrappers have not changed since 0.32.)
    EPS,
    FP8,
    SLACK,
    assert_quantises,
    test_batched_products,
    test_decode_from_a_shuffled_cache,
    test_mla_decode,
    test_mlas_paired_norms,
    test_norms,
    test_products,
    test_quantisers,
    test_rope,
)

MXFP4 = Scheme(torch.float4_e2m1fn_x2, 32, "even")


def card(monkeypatch, arch):
    def question(name):
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda: name in ("on_gfx9", f"on_{arch}", "on_mi3xx")

    platform = ModuleType("vllm.platforms.rocm")
    vars(platform).update(__getattr__=question, get_cdna_version=lambda: 4 if arch == "gfx950" else 3)
    monkeypatch.setitem(sys.modules, platform.__name__, platform)


@pytest.fixture(autouse=True)
def gfx950(monkeypatch):
    card(monkeypatch, "gfx950")
    monkeypatch.setattr("vllm.platforms.current_platform.fp8_dtype", lambda: FP8)


def test_probes_for_what_tenon_lacks_are_false(ops, monkeypatch):
    monkeypatch.setattr("vllm.platforms.current_platform.is_rocm", lambda: True)
    assert not ops.is_triton_gemm_w8a8_tuned(7168, 2048)
    assert not ops.is_triton_blockscale_bpreshuffle_gemm_tuned(7168, 2048)
    assert not ops.is_triton_gemm_afp4wfp4_presh_ws_tuned(8192, 4096)
    assert not ops.is_asm_fp4_gemm_tuned(8192, 4096)
    assert not ops.is_shuffled_per_token_w8a8_gemm_tuned(128, 128, FP8)
    assert not ops.is_fused_gdn_decode_enabled()
    assert not mla._fp8_mla_prefill_supported()
    assert not mla._segmented_mla_decode_supported()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_default_router(ops, scoring):
    logits, weights, (ids, spare) = (
        normal((5, 32)),
        torch.empty(5, 4),
        torch.empty(2, 5, 4, dtype=torch.int32),
    )
    ops.topk_gating(weights, ids, spare, logits, True, score_func=scoring)
    expected = reference.route(logits, 4, scoring=scoring, renormalize=True)
    assert_near(weights, expected[0])
    assert torch.equal(ids, expected[1].int())


@pytest.mark.parametrize("cache_type", ["auto", "fp8"])
def test_unified_attention_with_gpt_oss_sinks(ops, cache_type):
    from vllm.v1.attention.backends.rocm_aiter_unified_attn import RocmAiterUnifiedAttentionImpl

    q, sinks = normal((7, HEADS, SIZE)), normal((HEADS,))
    backend = RocmAiterUnifiedAttentionImpl(HEADS, SIZE, 0.1, KV_HEADS, None, 4, cache_type, sinks=sinks)
    layer = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(0.25))
    packed = normal((3, KV_HEADS, PAGE, 2 * SIZE), FP8 if cache_type == "fp8" else BF16)
    table, lengths, starts = int32([[2, 0], [1, 0]]), int32([20, 6]), int32([0, 1, 7])
    batch = SimpleNamespace(query_start_loc=starts, seq_lens=lengths, block_table=table, causal=True)
    vars(batch).update(num_actual_tokens=7, max_query_len=6, max_seq_len=20)
    out = backend.forward(layer, q, None, None, packed, batch, torch.empty_like(q))
    cache = KvCache(*packed.chunk(2, -1), "hnd", *(vars(layer).values() if cache_type == "fp8" else ()))
    options = {"cu_seqlens_q": starts, "scale": 0.1, "window": (3, 0), "sinks": sinks.float()}
    assert_near(out, reference.paged_attention(q, cache, table, lengths, **options), SLACK)


@pytest.mark.parametrize("heads", [32, 48, 128])
def test_mla_pads_no_heads(heads):
    shape = {"dcp": False, "non_causal": True, "q_dtype": BF16, "kv_dtype": FP8, "v_head_dim": 512}
    assert mla.AiterMLAHelper.resolve_padded_mla_num_heads(heads, 4, **shape) == heads


def test_mla_gathers_a_prefills_context():
    cache, weight, slots = normal((4, 16, 576)), normal((2 * 256, 512)) / 16, torch.randperm(64)[:9].int()
    backend = SimpleNamespace(num_heads=2, kv_lora_rank=512, qk_nope_head_dim=128, v_head_dim=128)
    backend.kv_b_proj = SimpleNamespace(weight=weight)
    chunk = SimpleNamespace(num_context_tokens=9, cu_seq_lens=int32([0, 4, 4, 9]))
    k, v = mla.AiterMLAImpl._gather_context_chunk(backend, chunk, cache, slots, torch.ones(1), BF16)
    rows = cache.flatten(0, 1)[slots]
    assert_near(torch.cat([k[..., :128], v], -1).flatten(1), reference.linear(rows[:, :512], weight))
    assert torch.equal(k[..., 128:], rows[:, None, 512:].expand(-1, 2, -1))


def test_the_norm_fusions(ops):
    x, residual, weight, scale = normal((5, 2880)), normal((5, 2880)), normal((2880,)), torch.tensor([0.05])
    normed, total = reference.add_rms_norm(x, residual, weight, EPS)
    padded, summed = ops.get_triton_add_rmsnorm_pad_op()(x, weight, EPS, residual, 256)
    assert_near(padded, torch.nn.functional.pad(normed, (0, 192)), 2**-5)
    assert_near(summed, total)
    codes, summed = ops.get_fused_add_rms_fp8_per_tensor_static_quant_op()(
        x, residual, weight, EPS, scale, FP8
    )
    assert_quantises(codes, scale, normed)
    assert_near(summed, total)


def test_an_mxfp4_linear_layer(ops):
    x, weight = normal((5, 256)), tenon.quantize(normal((64, 256)), MXFP4)
    expected = reference.batched_linear(x[None], Quantized(weight.codes[None], weight.scales[None]))
    layer = torch.nn.Module()
    layer.weight, layer.weight_scale = (torch.nn.Parameter(t.view(torch.uint8), False) for t in weight)
    kernel = AiterMxfp4LinearKernel.__new__(AiterMxfp4LinearKernel)
    vars(kernel).update(asm_gemm_supported=True, use_asm_gemm=False, is_hadamard_fused=False, out_dtype=BF16)
    kernel.process_weights_after_loading(layer)
    assert_near(kernel.apply_weights(layer, x), expected[0])


def test_gpt_oss_experts(ops):
    """The checkpoint's rows alternate between gate and up, and vLLM reorders and shuffles them."""
    x, routing = normal((5, 256)), tenon.route(torch.randn(5, 4), 2)
    w1, w2 = mxfp4_experts(4, 512, 256), mxfp4_experts(4, 256, 256)
    stored = [
        torch.nn.Parameter(t.clone(), False) for pair in zip(alternating(w1), w2, strict=True) for t in pair
    ]
    first, second, *scales, bias1, bias2 = mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
        mxfp4.Mxfp4MoeBackend.AITER_MXFP4_BF16, torch.nn.Module(), *stored
    )
    got = ops.fused_moe(
        *(
            x,
            first,
            second,
            *routing,
            None,
            tenon.aiter.ActivationType.Swiglu,
            tenon.aiter.QuantType.per_1x32,
        ),
        *(False, *scales),
        gate_mode="interleave",
        bias1=bias1,
        bias2=bias2,
        q_dtype_a=FP8,
    )
    typed = (
        Experts(w.weight.view(MXFP4.dtype), w.scales.view(torch.float8_e8m0fnu), w.bias) for w in (w1, w2)
    )
    assert_near(
        got, reference.moe(x, *routing, *typed, scheme="mxfp4", activation="swiglu", limit=7.0), 2**-5
    )


@pytest.mark.parametrize(("quant_type", "scheme"), [("No", "none"), ("per_128x128", "block")])
def test_experts(ops, quant_type, scheme):
    x, routing = normal((5, 128)), tenon.route(torch.randn(5, 4), 2)
    w1, w2 = ((normal((4, n, 128)) / 16).to(FP8 if scheme == "block" else BF16) for n in (256, 128))
    scales = [torch.rand(4, n, 1) + 0.5 if scheme == "block" else None for n in (2, 1)]
    shuffled, method = ops.shuffle_weights(w1, w2), tenon.aiter.QuantType[quant_type]
    got = ops.fused_moe(x, *shuffled, *routing, quant_method=method, w1_scale=scales[0], w2_scale=scales[1])
    assert_near(got, reference.moe(x, *routing, *map(Experts, (w1, w2), scales), scheme=scheme), 2**-6)
