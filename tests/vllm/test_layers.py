"""The plugin's parts, called as vLLM calls them, where no engine on a CPU gets to them."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from vllm.model_executor.models.transformers.fusers.rms_norm import TPAwareRMSNorm
from vllm.models.deepseek_v32.nvidia.glm52_low_latency_gemm import GLM52LowLatencyLinearMethod
from vllm.platforms import current_platform

from tenon import KvCache, Quantized, Rotation, reference
from tenon._control import count_calls
from tenon._testing.memory import BF16, int32, normal
from tenon.vllm import _activation, _linear, _norm, _paired_rows, _rope, _routing
from tenon.vllm._attention import (
    TenonAttentionBackend,
    TenonAttentionImpl,
    TenonMetadata,
    TenonMetadataBuilder,
)
from tenon.vllm._bypass import bypassed_layers
from tenon.vllm._mla import TenonMlaBackend, TenonMlaImpl
from tenon.vllm._quant import _silu_and_quantise
from tenon.vllm._releases import find
from tenon.vllm._scaled_kernels import TenonInt8Kernel

FP8 = torch.float8_e4m3fn
HEADS, KV_HEADS, SIZE, PAGE, TOKENS = 4, 2, 64, 16, 7


pytestmark = pytest.mark.usefixtures("config")


def assert_near(actual, expected, tolerance=0.02):
    assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


class Step:
    """An attention layer with an empty cache, and one sequence's new tokens as slices of a QKV matrix."""

    def __init__(self, cache_type, **options):
        self.impl = TenonAttentionImpl(HEADS, SIZE, 0.2, KV_HEADS, kv_cache_dtype=cache_type, **options)
        self.layer = SimpleNamespace(_k_scale=torch.tensor(0.02), _v_scale=torch.tensor(0.05))
        self.cache = torch.zeros(
            3, KV_HEADS, PAGE, 2 * SIZE, dtype=BF16 if cache_type == "auto" else torch.uint8
        )
        self.qkv = normal((TOKENS, (HEADS + 2 * KV_HEADS) * SIZE))
        self.q, self.k, self.v = self.qkv.view(TOKENS, -1, SIZE).split([HEADS, KV_HEADS, KV_HEADS], 1)
        self.positions, self.table = torch.arange(TOKENS), normal((32, SIZE))
        self.slots = 2 * PAGE + self.positions

    def cached(self):
        rows = self.cache[2, :, :TOKENS].transpose(0, 1)
        if rows.dtype == BF16:
            return rows.chunk(2, -1)
        k, v = rows.view(FP8).float().chunk(2, -1)
        return k * self.layer._k_scale, v * self.layer._v_scale

    def assert_cached(self, k, v):
        for found, expected in zip(self.cached(), (k, v), strict=True):
            assert_near(found, expected, 0.02 if self.cache.dtype == BF16 else 0.07)


@pytest.mark.parametrize("cache_type", ["auto", "fp8"])
@pytest.mark.parametrize("style", ["neox", "gptj"])
def test_the_fused_write_rotates_in_place_and_fills_the_cache(cache_type, style):
    s = Step(cache_type)
    q, k = reference.rope(s.q, s.k, Rotation(s.positions, *s.table.chunk(2, -1), style))
    assert s.impl.fused_rope_kvcache_supported()
    s.impl.do_rope_and_kv_cache_update(
        s.layer, s.q, s.k, s.v, s.positions, s.table, style == "neox", s.cache, s.slots
    )
    assert_near(s.q, q)
    assert_near(s.k, k)
    s.assert_cached(k.clamp(-448 * 0.02, 448 * 0.02) if cache_type == "fp8" else k, s.v)


def test_the_fused_write_normalises_each_head():
    s, gains = Step("auto"), normal((2, SIZE))
    normed = (reference.rms_norm(x, gain, 1e-5).to(BF16) for x, gain in zip((s.q, s.k), gains, strict=True))
    q, k = reference.rope(*normed, Rotation(s.positions, *s.table.chunk(2, -1)))
    q_out, k_out = normal(s.q.shape), normal(s.k.shape)
    assert s.impl.fused_qk_norm_rope_kvcache_supported()
    s.impl.do_qk_norm_rope_kvcache_update(
        s.layer, s.qkv, q_out, k_out, s.positions, *gains, 1e-5, s.table, True, s.cache, s.slots
    )
    assert_near(q_out, q)
    assert_near(k_out, k)
    s.assert_cached(k, s.v)


def test_the_fused_write_can_leave_its_inputs_alone():
    s = Step("auto")
    before, q_out, k_out = s.qkv.clone(), normal(s.q.shape), normal(s.k.shape)
    s.impl.do_rope_and_kv_cache_update(
        s.layer, s.q, s.k, s.v, s.positions, s.table, True, s.cache, s.slots, query_out=q_out, key_out=k_out
    )
    assert torch.equal(s.qkv, before)
    expected = reference.rope(s.q, s.k, Rotation(s.positions, *s.table.chunk(2, -1)))
    assert_near(torch.cat([q_out, k_out], 1), torch.cat(expected, 1))


def test_the_fused_write_normalises_values_and_quantises_queries():
    s, gains = Step("auto"), normal((2, SIZE))
    q_out, k_out, codes = normal(s.q.shape), normal(s.k.shape), torch.zeros(s.q.shape, dtype=FP8)
    s.impl.do_qk_norm_rope_kvcache_update(
        *(s.layer, s.qkv.mul_(3), q_out, k_out, s.positions, *gains, 1e-5, s.table, True, s.cache, s.slots),
        q_out_fp8=codes,
        q_scale=torch.tensor(0.25),
        v_norm=True,
    )
    s.assert_cached(k_out, reference.rms_norm(s.v, None, 1e-5))
    assert torch.equal(codes.float(), (q_out.float() * 4).to(FP8).float())


@pytest.mark.parametrize("wrap", [torch.nn.Parameter, torch.clone])
@torch.no_grad()
def test_a_non_causal_draft_sees_all_its_keys_and_the_sinks_as_they_now_are(wrap):
    sinks = wrap(normal((HEADS,)))
    s = Step("auto", sinks=sinks)
    s.impl.do_kv_cache_update(s.layer, s.k, s.v, s.cache, s.slots)
    sinks.copy_(normal((HEADS,)) + 4)
    batch = TenonMetadata(TOKENS, TOKENS, int32([0, TOKENS]), int32([TOKENS]), int32([[2]]), causal=False)
    out = s.impl.forward(s.layer, s.q, s.k, s.v, s.cache, batch, torch.ones_like(s.q))
    starts = batch.query_start_loc
    assert TenonAttentionBackend.supports_non_causal()
    assert_near(
        out, reference.varlen_attention(s.q, s.k, s.v, starts, starts, scale=0.2, sinks=sinks.float())
    )


@pytest.mark.parametrize(("mode", "bound"), [("FULL_AND_PIECEWISE", 3), ("FULL", 0)])
def test_a_full_graph_of_a_mixed_step_sets_no_bound_on_its_queries(mode, bound):
    config = SimpleNamespace(compilation_config=SimpleNamespace(cudagraph_mode=CUDAGraphMode[mode]))
    unread = dict.fromkeys(("num_actual_tokens", "query_start_loc", "seq_lens", "block_table_tensor"))
    batch = SimpleNamespace(max_query_len=3, causal=True, **unread)
    assert TenonMetadataBuilder(None, [], config, "cpu").build(0, batch).max_query_len == bound


@pytest.mark.parametrize("max_query_len", [TOKENS - 2, 0], ids=["eager", "in a full graph"])
def test_attention_applies_the_caches_scales_and_alibi_and_leaves_padding_alone(max_query_len):
    slopes = [0.5, 0.25, 0.125, 0.0625]
    s, live = Step("fp8", alibi_slopes=slopes), TOKENS - 2
    s.impl.do_kv_cache_update(s.layer, s.k, s.v, s.cache, s.slots)
    s.assert_cached(s.k, s.v)
    batch = TenonMetadata(live, max_query_len, int32([0, live]), int32([live]), int32([[2]]), causal=True)
    out = s.impl.forward(s.layer, s.q, s.k, s.v, s.cache, batch, torch.ones_like(s.q))

    cache = KvCache(*s.cache.view(FP8).chunk(2, -1), "hnd", s.layer._k_scale, s.layer._v_scale)
    expected = reference.paged_attention(
        s.q[:live], cache, batch.block_table, batch.seq_lens, scale=0.2, alibi_slopes=torch.tensor(slopes)
    )
    assert_near(out[:live], expected)
    assert (out[live:] == 1).all()


def mla_layer(cache_type):
    unused = (
        "alibi_slopes",
        "sliding_window",
        "logits_soft_cap",
        "kv_sharing_target_layer_name",
        "q_lora_rank",
    )
    return TenonMlaImpl(
        **dict.fromkeys(unused),
        num_heads=HEADS,
        head_size=576,
        scale=0.05,
        num_kv_heads=1,
        attn_type="decoder",
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        qk_head_dim=192,
        v_head_dim=128,
        kv_b_proj=None,
        kv_cache_dtype=cache_type,
    )


def decode(impl, q, rows, layer, causal=True):
    """Cache one sequence's rows [keys, 576], and attend its last tokens' queries to them."""
    cache = torch.zeros(2, PAGE, 576, dtype=BF16 if impl.kv_cache_dtype == "auto" else FP8)
    latent, rope = rows.split([512, 64], -1)
    slots = PAGE + torch.arange(len(rows))
    impl.do_kv_cache_update(latent, rope[:, None], cache, slots, impl.kv_cache_dtype, layer._k_scale, False)
    batch = SimpleNamespace(block_table=int32([[1]]), seq_lens=int32([len(rows)]))
    return impl.forward_mqa(q, cache, SimpleNamespace(decode=batch, causal=causal), layer)


def attended(q, rows):
    return (0.05 * q.double() @ rows.double().T).softmax(-1) @ rows[:, :512].double()


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_an_fp8_query_gives_a_result_of_the_models_type(config, dtype):
    config.model_config.dtype = dtype
    layer = SimpleNamespace(_q_scale=torch.tensor(0.5), _k_scale=torch.tensor(0.25))
    q, rows = torch.randn(1, HEADS, 576).to(FP8), torch.randn(9, 576).to(FP8).to(dtype)
    out, lse = decode(mla_layer("fp8"), q, rows, layer)
    assert (out.dtype, lse) == (dtype, None)
    assert_near(out, attended(q.float() * 0.5, rows))


def test_mla_serves_non_causal_drafts_of_equal_lengths():
    q, rows = normal((3, HEADS, 576)), normal((5, 576))
    out, _ = decode(mla_layer("auto"), q, rows, SimpleNamespace(_k_scale=None), causal=False)
    assert_near(out, attended(q, rows))
    assert TenonMlaBackend.supports_non_causal()
    assert not TenonMlaBackend.supports_device_cpu_query_lens_mismatch()


@pytest.mark.parametrize("keys", [1, 9])
def test_context_parallel_ranks_return_what_vllm_joins(keys):
    """Each rank has every other key, or none. vLLM weighs results [T, H, L] by natural LSEs [T, H]."""
    impl, layer = mla_layer("auto"), SimpleNamespace(_k_scale=None)
    assert impl.supports_dcp and impl.can_return_lse_for_decode and impl.lse_base_on_e
    impl.need_to_return_lse_for_decode = True
    q, rows = normal((1, 2 * HEADS, 576)), normal((keys, 576))  # vLLM gathers both ranks' heads.
    parts, lses = map(torch.stack, zip(*(decode(impl, q, rows[r::2], layer) for r in range(2)), strict=True))
    assert_near((parts * lses.softmax(0)[..., None]).sum(0), attended(q, rows))


def test_int8_with_static_inputs_and_a_scale_for_each_matrix():
    Settings = find("Int8LinearLayerConfig")
    codes, x = torch.randint(-127, 128, (24, 64), dtype=torch.int8), normal((2, 3, 64))
    layer = torch.nn.Module()
    layer.weight, layer.logical_widths = codes, [16, 8]
    layer.weight_scale, layer.input_scale = torch.tensor([0.01, 0.002]), torch.tensor([0.03125])
    kernel = TenonInt8Kernel(
        Settings(is_static_input_scheme=True, is_channelwise=False, input_symmetric=True)
    )
    kernel.process_weights_after_loading(layer)

    inputs = Quantized(
        (x.float() * 32).round().clamp(-127, 127).to(torch.int8).view(6, 64), torch.tensor([1 / 32])
    )
    weight = Quantized(codes, torch.tensor([0.01] * 16 + [0.002] * 8)[:, None])
    assert_near(kernel.apply_weights(layer, x), reference.scaled_linear(inputs, weight).view(2, 3, 24))
    asymmetric = Settings(is_static_input_scheme=True, is_channelwise=False, input_symmetric=False)
    assert TenonInt8Kernel.can_implement(asymmetric) == (False, "declines: its inputs have a zero point")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GeluAndMul", ["none"]),
        ("SiluAndMulWithClamp", [1.5]),
        ("SiluAndMulWithClamp", [1.5, 1.702, 1.0]),
        ("SituAndMul", [2.0, 3.0]),
        ("SituAndMul", [2.0]),
    ],
)
def test_an_activation_matches_vllms_even_on_a_permuted_view(site, name, arguments):
    layer, x = getattr(activation, name)(*arguments), 2 * normal((2, 64, 3, 5)).permute(0, 2, 3, 1)
    _activation.take(layer, site())
    assert_near(layer(x), layer.forward_native(x.float()))


def test_the_norms_of_the_transformers_back_end_are_taken(site):
    layer, x = TPAwareRMSNorm(SIZE, dtype=BF16).requires_grad_(False), normal((1, TOKENS, HEADS, SIZE))
    _norm.take(layer, site())
    with count_calls() as calls:
        assert_near(layer(x), reference.rms_norm(x, None))
    assert set(calls) == {"cpu.norm"}


@pytest.mark.parametrize("enabled", [True, False])
def test_compiled_rope_is_in_place_where_vllm_promises_that(site, monkeypatch, enabled):
    layer, positions = RotaryEmbedding(SIZE, SIZE, 16, 1e4, True, BF16), torch.arange(TOKENS)
    layer.rope_is_inplace = True
    monkeypatch.setattr(layer, "enabled", lambda: enabled)
    _rope.take(layer, site())
    q, k = normal((2, TOKENS, 2 * SIZE))
    before, expected = q.clone(), layer.forward_native(positions, q.clone(), k.clone())[0]
    out, _ = torch.compile(layer, backend="aot_eager", fullgraph=True)(positions, q, k)
    assert_near(out, expected)
    assert torch.equal(q, out if enabled else before)


@pytest.mark.parametrize(
    ("sections", "interleaved"), [([4, 6, 6], False), ([6, 5, 5], True), ([10, 3, 3], True)]
)
@pytest.mark.parametrize("axes", [(), (3,)])
def test_multimodal_rope_matches_vllms(site, sections, interleaved, axes):
    layer = MRotaryEmbedding(SIZE, 32, 64, 10.0, True, BF16, sections, interleaved)
    _rope.take(layer, site())
    positions = torch.randint(256, (*axes, TOKENS + 1))[..., :TOKENS]  # The runner's buffer is wider.
    q, k = normal((2, TOKENS, 2 * SIZE))
    expected = layer.forward_native(positions, q.clone(), k.clone())
    with count_calls() as calls:
        assert_near(torch.stack(layer(positions, q, k)), torch.stack(expected))
    assert set(calls) == {"cpu.rope"}


def test_qwen3_5s_own_norm_adds_one_to_its_weight(site):
    """A stand-in for the layer of vLLM 0.35 and 0.36."""
    layer = type("Qwen3_5RMSNorm", (torch.nn.Module,), {"variance_epsilon": 0.5})()
    layer.weight, (x, residual) = normal((SIZE,)), normal((2, TOKENS, SIZE))
    _norm.take(layer, site())
    assert_near(layer(x), reference.rms_norm(x, 1 + layer.weight.float(), 0.5))
    normed, total = layer(x, residual)
    assert torch.equal(total, x + residual)
    assert_near(normed, reference.rms_norm(total, 1 + layer.weight.float(), 0.5))


def test_a_linear_method_with_kernels_for_a_few_shapes_is_taken(site):
    layer, x = mock.Mock(LinearBase, weight=normal((32, SIZE))), normal((TOKENS, SIZE))
    layer.quant_method = object.__new__(GLM52LowLatencyLinearMethod)
    assert _linear.take(layer, site()) == "linear"
    assert_near(layer.quant_method.apply(layer, x), x.float() @ layer.weight.float().T)


def test_a_router_gives_unrounded_fp32_logits_from_tenon(site):
    layer, x = GateLinear.__new__(GateLinear), normal((TOKENS, SIZE))
    torch.nn.Module.__init__(layer)
    layer.weight, layer.quant_method = normal((8, SIZE)), UnquantizedLinearMethod()
    with mock.patch.object(ReplicatedLinear, "__init__", return_value=None):  # It needs a process group.
        layer.__init__(SIZE, 8, out_dtype=torch.float32)
    layer.__dict__.update(bias=None, skip_bias_add=False, return_bias=True, allow_cublas_router_gemm=True)
    assert bypassed_layers(layer) == {layer}

    assert _linear.take(layer, site()) == "linear"
    with count_calls() as calls:
        logits, _ = layer(x)
    assert set(calls) == {"cpu.linear"}
    assert_near(logits, x.double() @ layer.weight.double().T, 1e-5)
    assert bypassed_layers(layer) == set()


def test_padding_tokens_go_to_no_expert(site, experts, monkeypatch):
    layer, padding, logits = experts(), torch.tensor([False, True, False]), normal((3, 8))
    monkeypatch.setattr(_routing, "_padding_mask", lambda tokens: padding[:tokens])
    _routing.take(layer, site())
    weights, ids = layer.router._compute_routing(None, logits, None)
    assert torch.equal(ids, reference.route(logits, 2)[1].masked_fill(padding[:, None], -1))
    assert weights.sum(1).bool().tolist() == [True, False, True]
    _, gathered = layer.router._compute_routing(None, normal((6, 8)), None)
    assert (gathered >= 0).all()


@pytest.mark.parametrize("key", ["kFp8StaticTensorSym", "kFp8DynamicTokenSym", "kFp8Dynamic128Sym"])
def test_a_model_may_quantise_a_layers_input_itself(quantised, monkeypatch, key):
    layer, x = quantised(key), normal((2, 3, 512))
    kernel = layer.quant_method.fp8_linear
    monkeypatch.setattr(current_platform, "is_cuda_alike", lambda: True)
    layer._input_quant_key, layer.tenon_kernel, layer.tenon_activates = kernel.input_quant_key(), kernel, True
    assert layer._input_quant_key == kernel.config.activation_quant_key

    producer = functools.partial(_silu_and_quantise, None)
    monkeypatch.setitem(fused_act_quant._FUSED_ACT_QUANT, (SiluAndMul, layer._input_quant_key), producer)
    activate = functools.partial(fused_act_quant.maybe_fused_act_quant, SiluAndMul(), linear=layer)
    given = activate(x)
    assert isinstance(given, QuantizedActivation)
    weight, _ = kernel._get_layer_params(layer)
    expected = reference.scaled_linear(Quantized(given.data, given.scale), weight).view(2, 3, -1)
    compiled = torch.compile(
        lambda x: kernel.apply_weights(layer, activate(x)), backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert_near(compiled(x), expected)
    assert_near(kernel.apply_weights(layer, reference.gated_activation(x).to(BF16)), expected, 0.1)
    layer.tenon_activates = False
    assert _silu_and_quantise(lambda *arguments: "stock", x, layer) == "stock"


def test_paired_rows_keep_the_checkpoints_order_for_loaders_and_savers():
    class Model(torch.nn.Module):
        def load_weights(self, row):
            self.experts.w13_bias.data[0, row] = -1
            yield "w13_bias"

    model = Model()
    model.experts = torch.nn.Module()
    model.experts.w13_bias = torch.nn.Parameter(torch.arange(6.0)[None])
    _paired_rows.hide_from_loaders(model.experts, model)
    for _ in range(2):
        _paired_rows.put_gates_first(model.experts)
    assert model.load_weights(1) == ["w13_bias"]
    assert model.experts.w13_bias.tolist() == [[0, 2, 4, -1, 3, 5]]
    assert model.state_dict()["experts.w13_bias"].tolist() == [[0, -1, 2, 3, 4, 5]]
