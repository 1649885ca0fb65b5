"""The plugin's parts, called as vLLM calls them, where no engine on a CPU gets to them.

vLLM's layers are imported only as a test runs: the tests of its AITER wrappers must import those first.
"""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from tenon import KvCache, Quantized, Rotation, reference

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
HEADS, KV_HEADS, SIZE, PAGE, TOKENS = 4, 2, 64, 16, 7


@pytest.fixture(autouse=True)
def config():
    from vllm.config import VllmConfig, set_current_vllm_config

    torch.manual_seed(0)
    config = VllmConfig()
    config.model_config = SimpleNamespace(dtype=BF16, head_dtype=BF16, get_head_size=lambda: SIZE)
    with set_current_vllm_config(config):
        yield config


def normal(*shape):
    return torch.randn(shape).to(BF16)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_near(actual, expected, tolerance=0.02):
    assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


class Step:
    """An attention layer with an empty cache, and one sequence's new tokens as slices of a QKV matrix."""

    def __init__(self, cache_type, **options):
        from tenon.vllm._attention import TenonAttentionImpl

        self.impl = TenonAttentionImpl(HEADS, SIZE, 0.2, KV_HEADS, kv_cache_dtype=cache_type, **options)
        self.layer = SimpleNamespace(_k_scale=torch.tensor(0.02), _v_scale=torch.tensor(0.05))
        self.cache = torch.zeros(
            3, KV_HEADS, PAGE, 2 * SIZE, dtype=BF16 if cache_type == "auto" else torch.uint8
        )
        self.qkv = normal(TOKENS, (HEADS + 2 * KV_HEADS) * SIZE)
        self.q, self.k, self.v = self.qkv.view(TOKENS, -1, SIZE).split([HEADS, KV_HEADS, KV_HEADS], 1)
        self.positions, self.table = torch.arange(TOKENS), normal(32, SIZE)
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
    s, gains = Step("auto"), normal(2, SIZE)
    normed = (reference.rms_norm(x, gain, 1e-5).to(BF16) for x, gain in zip((s.q, s.k), gains, strict=True))
    q, k = reference.rope(*normed, Rotation(s.positions, *s.table.chunk(2, -1)))
    q_out, k_out = normal(*s.q.shape), normal(*s.k.shape)
    assert s.impl.fused_qk_norm_rope_kvcache_supported()
    s.impl.do_qk_norm_rope_kvcache_update(
        s.layer, s.qkv, q_out, k_out, s.positions, *gains, 1e-5, s.table, True, s.cache, s.slots
    )
    assert_near(q_out, q)
    assert_near(k_out, k)
    s.assert_cached(k, s.v)


def test_attention_applies_the_caches_scales_and_alibi_and_leaves_padding_alone():
    from tenon.vllm._attention import TenonMetadata

    slopes = [0.5, 0.25, 0.125, 0.0625]
    s, live = Step("fp8", alibi_slopes=slopes), TOKENS - 2
    s.impl.do_kv_cache_update(s.layer, s.k, s.v, s.cache, s.slots)
    s.assert_cached(s.k, s.v)
    batch = TenonMetadata(live, live, int32(0, live), int32(live), int32(2)[None], causal=True)
    out = s.impl.forward(s.layer, s.q, s.k, s.v, s.cache, batch, torch.ones_like(s.q))

    cache = KvCache(*s.cache.view(FP8).chunk(2, -1), "hnd", s.layer._k_scale, s.layer._v_scale)
    expected = reference.paged_attention(
        s.q[:live], cache, batch.block_table, batch.seq_lens, scale=0.2, alibi_slopes=torch.tensor(slopes)
    )
    assert_near(out[:live], expected)
    assert (out[live:] == 1).all()


def mla_layer(cache_type):
    from tenon.vllm._mla import TenonMlaImpl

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


def decode(impl, q, rows, layer):
    """Cache one sequence's rows [keys, 576], and attend its last token's query to them."""
    cache = torch.zeros(2, PAGE, 576, dtype=BF16 if impl.kv_cache_dtype == "auto" else FP8)
    latent, rope = rows.split([512, 64], -1)
    slots = PAGE + torch.arange(len(rows))
    impl.do_kv_cache_update(latent, rope[:, None], cache, slots, impl.kv_cache_dtype, layer._k_scale)
    batch = SimpleNamespace(decode=SimpleNamespace(block_table=int32(1)[None], seq_lens=int32(len(rows))))
    return impl.forward_mqa(q, cache, batch, layer)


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


@pytest.mark.parametrize("keys", [1, 9])
def test_context_parallel_ranks_return_what_vllm_joins(keys):
    """Each rank has every other key, or none. vLLM weighs results [T, H, L] by natural LSEs [T, H]."""
    impl, layer = mla_layer("auto"), SimpleNamespace(_k_scale=None)
    assert impl.supports_dcp and impl.can_return_lse_for_decode and impl.lse_base_on_e
    impl.need_to_return_lse_for_decode = True
    q, rows = normal(1, 2 * HEADS, 576), normal(keys, 576)  # vLLM gathers both ranks' heads.
    parts, lses = map(torch.stack, zip(*(decode(impl, q, rows[r::2], layer) for r in range(2)), strict=True))
    assert_near((parts * lses.softmax(0)[..., None]).sum(0), attended(q, rows))


def test_int8_with_static_inputs_and_a_scale_for_each_matrix():
    from vllm.model_executor.kernels.linear import Int8ScaledMMLinearLayerConfig as Settings

    from tenon.vllm._scaled_linear import TenonInt8Kernel

    codes, x = torch.randint(-127, 128, (24, 64), dtype=torch.int8), normal(2, 3, 64)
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
def test_an_activation_matches_vllms_even_on_a_permuted_view(config, name, arguments):
    from vllm.model_executor.layers import activation

    from tenon.vllm import _activation

    layer, x = getattr(activation, name)(*arguments), 2 * normal(2, 64, 3, 5).permute(0, 2, 3, 1)
    _activation.take(layer, config)
    assert_near(layer(x), layer.forward_native(x.float()))


def test_a_layer_with_other_maths_is_left_to_vllm_with_the_reason(config):
    from vllm.model_executor.layers import activation, layernorm, rotary_embedding

    from tenon.vllm import _activation, _norm, _rope
    from tenon.vllm._support import Declined

    cases = [
        (_activation, activation.MulAndSilu(), "no operator for MulAndSilu"),
        (_activation, activation.SiluAndMulWithClamp(7.0, 2.0), "no SwiGLU with alpha 2.0"),
        (_norm, layernorm.RMSNorm(8, dtype=torch.float32), "its weight is torch.float32"),
        (_norm, layernorm.RMSNorm(8, var_hidden_size=4, dtype=BF16), "only part of a row"),
        (_rope, rotary_embedding.RotaryEmbedding(512, 512, 8, 1e4, True, BF16), "over 256"),
        (_rope, rotary_embedding.MRotaryEmbedding(8, 8, 8, 1e4, True, BF16), "no operator for MRotary"),
    ]
    for family, layer, reason in cases:
        forward = layer._forward_method
        assert family.matches(layer)
        with pytest.raises(Declined, match=reason):
            family.take(layer, config)
        assert layer._forward_method is forward


@pytest.mark.parametrize(
    ("selected", "needs", "reason"),
    [
        (None, {"head_size": 512}, "head_size not supported"),
        (None, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        (None, {"kv_cache_dtype": "float16"}, "its cache is float16"),
        (None, {"attn_type": "encoder_only"}, "encoder_only not supported"),
        (None, {"use_dcp": True}, "DCP not supported"),
        (None, {"use_mla": True, "head_size": 576, "use_sparse": True}, "sparse not supported"),
        (SimpleNamespace(name="FLASH_ATTN"), {}, "FLASH_ATTN was asked for"),
    ],
)
def test_attention_that_tenon_cannot_serve_is_left_to_vllm(selected, needs, reason):
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from tenon.vllm._backends import _backend_for
    from tenon.vllm._support import Declined

    plain = AttentionSelectorConfig(SIZE, BF16, "auto", None)
    assert _backend_for(None, plain).get_name() == "TENON"
    with pytest.raises(Declined, match=reason):
        _backend_for(selected, plain._replace(**needs))
