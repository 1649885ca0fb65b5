"""The layers that Tenon leaves to vLLM, each with its reason and unchanged."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from vllm.config import CompilationMode
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import activation, layernorm, rotary_embedding
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention, MLAAttention, mla_attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Names
from vllm.v1.attention.selector import AttentionSelectorConfig

from tenon._checkpoint.formats import integers
from tenon._control import count_calls
from tenon.vllm import (
    _activation,
    _attention,
    _card,
    _mla,
    _norm,
    _packed,
    _packed_linear,
    _quant,
    _rope,
    _routing,
    _selector,
    _sparse,
    _support,
    _switches,
)
from tenon.vllm._bypass import bypassed_layers
from tenon.vllm._releases import Declined
from tenon.vllm._selector import backend_for
from tenon.vllm._support import require_family
from tenon.vllm._switches import FAMILIES

BF16 = torch.bfloat16

pytestmark = pytest.mark.usefixtures("config")


def declined(reason):
    return pytest.raises(Declined, match=reason)


def norm(width):
    return RMSNorm(width, dtype=BF16)


def rope():
    return RotaryEmbedding(64, 64, 8, 1e4, True, BF16)


def turn_on(config, name):
    config.compilation_config.mode = CompilationMode.VLLM_COMPILE
    setattr(config.compilation_config.pass_config, name, True)


class TurnsBack(RotaryEmbedding):
    def forward_native(self, positions, query, key=None):
        return super().forward_native(-positions, query, key)


def test_a_layer_with_other_maths(site):
    cases = [
        (_activation, activation.MulAndSilu(), "no operator for MulAndSilu"),
        (_activation, activation.SiluAndMulWithClamp(7.0, 2.0), "no SwiGLU with alpha 2.0"),
        (_norm, layernorm.RMSNorm(8, dtype=torch.float32), "its weight is torch.float32"),
        (_norm, layernorm.RMSNorm(8, var_hidden_size=4, dtype=BF16), "only part of a row"),
        (_rope, rotary_embedding.RotaryEmbedding(576, 576, 8, 1e4, True, BF16), "over 512"),
        (_rope, TurnsBack(8, 8, 8, 1e4, True, BF16), "no operator for TurnsBack"),
    ]
    for family, layer, reason in cases:
        forward = layer._forward_method
        assert family.owns(layer, site())
        with declined(reason):
            family.take(layer, site())
        assert layer._forward_method is forward


@pytest.fixture
def backends(monkeypatch):
    """Register Tenon's attention, and take its hooks out afterwards."""
    monkeypatch.setattr(_selector, "_backends", {})
    if "TENON" in Names.__members__:  # A name can be registered only once.
        monkeypatch.setattr(_selector, "register_backend", mock.Mock())
    monkeypatch.setattr(selector, "_cached_get_attn_backend", selector._cached_get_attn_backend)
    for layer in (Attention, MLAAttention):
        monkeypatch.setattr(layer, "__init__", layer.__init__)
    name = "_canonicalize_sparse_mla_kv_cache_dtype"
    monkeypatch.setattr(mla_attention, name, getattr(mla_attention, name))
    _selector._watch_options.cache_clear()
    for family in (_attention, _mla, _sparse):
        family.register()


@pytest.mark.parametrize(
    ("selected", "needs", "reason"),
    [
        (None, {"head_size": 576}, "head_size not supported"),
        (None, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        (None, {"kv_cache_dtype": "float16"}, "its cache is float16"),
        (None, {"attn_type": "encoder_only"}, "encoder_only not supported"),
        (None, {"use_dcp": True}, "DCP not supported"),
        (None, {"use_mla": True, "head_size": 576, "use_sparse": True, "use_dcp": True}, "DCP not supported"),
        (None, {"use_mla": True, "head_size": 576, "use_adaptive_verification": True}, "lens mismatch"),
        (SimpleNamespace(name="FLASH_ATTN"), {}, "FLASH_ATTN was asked for"),
    ],
)
def test_attention_that_tenon_cannot_serve(backends, selected, needs, reason):
    plain = AttentionSelectorConfig(64, BF16, "auto", None)
    assert backend_for(None, plain._replace(use_non_causal=True)).get_name() == "TENON"
    with declined(reason):
        backend_for(selected, plain._replace(**needs))


@pytest.mark.parametrize(
    ("cache", "changes", "reason"),
    [
        ("auto", {"model_type": "deepseek_v4"}, "no sparse attention for deepseek_v4"),
        ("auto", {"index_topk": 16385}, "over 16,384 keys"),
        ("fp8", {"kv_lora_rank": 256}, "an fp8 cache needs rows of 512"),
    ],
)
def test_sparse_attention_that_tenon_cannot_serve(config, backends, cache, changes, reason):
    model = {"model_type": "deepseek_v32", "index_topk": 2048, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    needs = AttentionSelectorConfig(576, BF16, cache, None, use_mla=True, use_sparse=True)
    config.cache_config.cache_dtype, config.model_config.hf_text_config = cache, SimpleNamespace(**model)
    assert backend_for(None, needs).get_name() == "TENON_MLA_SPARSE"
    config.model_config.hf_text_config = SimpleNamespace(**model | changes)
    with declined(reason):
        backend_for(None, needs)


@pytest.mark.parametrize("option", [{"use_alibi_sqrt": True}, {"chunk_lookback": -1}, {"a_new_option": 1}])
def test_attention_with_an_option_that_the_selector_is_not_told_of(backends, site, monkeypatch, option):
    monkeypatch.setattr(CPUAttentionBackend, "supports_alibi_sqrt", lambda: True)
    monkeypatch.setattr(CPUAttentionBackend, "get_impl_cls", mock.Mock())
    with set_default_torch_dtype(BF16):
        before, odd, after = (
            Attention(4, 64, 0.1, alibi_slopes=[1.0] * 4, prefix=str(index), **options)
            for index, options in enumerate([{"use_alibi_sqrt": False}, option, {}])
        )
    with declined(f"Tenon has no {next(iter(option))}"):
        _attention.take(odd, site())
    for layer in (before, after):
        assert _attention.take(layer, site()) == "paged_attention, write_cache"
        assert any(buffer is layer.impl.slopes for buffer in layer.buffers())  # So sleep keeps them.


@pytest.mark.parametrize(("groups", "kept"), [(3, 1), (8, 4), (16, 4), (4, 5)])
def test_expert_groups_that_vllm_ignores_or_that_cannot_be(site, experts, groups, kept):
    assert _routing.take(experts(4, 1), site()) == "route (softmax, in groups)"
    with declined("groups"):
        _routing.take(experts(groups, kept), site())


@pytest.mark.parametrize(
    ("name", "use_mla", "kept"),
    [
        ("fuse_allreduce_rms", False, {"residual"}),
        ("fuse_act_padding", False, {"residual"}),
        ("fuse_mla_dual_rms_norm", True, {"latent"}),
        ("enable_qk_norm_rope_fusion", False, {"head", "rope"}),
        ("fuse_qk_norm_rope_kvcache", False, {"head", "rope"}),
        ("fuse_rope_kvcache", False, {"rope"}),
        ("fuse_rope_kvcache_cat_mla", True, {"rope"}),
        ("fuse_rope_kvcache_cat_mla", False, set()),
    ],
)
def test_vllms_passes_keep_the_layers_that_they_look_for_and_no_others(config, site, name, use_mla, kept):
    turn_on(config, name)
    config.model_config.use_mla = use_mla
    for place, layer in {
        "residual": norm(256),
        "head": norm(64),
        "latent": norm(512),
        "rope": rope(),
    }.items():
        family = _rope if place == "rope" else _norm
        if place in kept:
            with declined(f"kept for vLLM's {name} pass"):
                family.take(layer, site())
        else:
            assert family.take(layer, site())


@pytest.mark.parametrize("key", ["kFp8StaticTensorSym", "kFp8DynamicTokenSym", "kFp8Dynamic128Sym"])
def test_the_quantiser_after_a_fused_all_reduce_is_vllms(config, site, quantised, key):
    layer, x = quantised(key), torch.randn(5, 256).to(BF16)
    kernel = layer.quant_method.fp8_linear
    expected = kernel.apply_weights(layer, x)
    turn_on(config, "fuse_allreduce_rms")
    assert "vLLM quantises" in _quant.take(layer, site())
    kernel.stock_quantiser._forward_method = kernel.stock_quantiser.forward_native
    with count_calls() as calls:
        torch.testing.assert_close(kernel.apply_weights(layer, x), expected, atol=0.05, rtol=0.05)
    assert set(calls) == {"cpu.linear"}


def test_norms_and_activations_stay_with_quantisers_that_stay_with_vllm(config, site):
    turn_on(config, "fuse_norm_quant")
    stock, weight_only = nn.Module(), nn.Module()
    stock.quant_method = SimpleNamespace(fp8_linear=SimpleNamespace(quant_fp8=None))
    weight_only.quant_method = SimpleNamespace(kernel=SimpleNamespace())
    for family, layer in ((_norm, norm(256)), (_activation, SiluAndMul())):
        with declined("kept for vLLM to fuse with its quantisers"):
            family.take(layer, site(stock))
        assert family.take(layer, site(weight_only))


@pytest.mark.parametrize("how", ["is_bmm", "bypassed"])
def test_a_weight_that_the_model_reads_goes_back_to_vllms_kernel(site, quantised, monkeypatch, how):
    layer = quantised("kFp8DynamicTokenSym")
    ours = type(layer.quant_method.fp8_linear)
    stock = type("Stock", (ours,), {"can_implement": classmethod(lambda *arguments: (True, None))})
    monkeypatch.setitem(kernels._POSSIBLE_FP8_KERNELS, current_platform._enum, [ours, stock])
    layer.is_bmm = how == "is_bmm"
    with declined("the model's own kernels read its weight"):
        _quant.take(layer, site(bypassed=[layer] * (how == "bypassed")))
    assert type(layer.quant_method.fp8_linear) is stock


def test_a_specialised_decode_keeps_every_family(config):
    config.additional_config = {"decode_backend": "latency_specialized"}
    for family in FAMILIES:
        with declined("specialised decode"):
            require_family(family, config)


@pytest.mark.parametrize(
    ("backend", "asked", "kept"),
    [
        ("cuda", "", {"quant", "attention", "mla", "moe", "sparse", "delta", "residual"}),
        ("cuda", "moe, quant, delta", {"attention", "mla", "sparse", "residual"}),
        ("hip", "", {"sparse", "delta", "residual"}),
    ],
)
def test_a_portable_card_keeps_what_is_untuned_or_untried(config, monkeypatch, backend, asked, kept):
    monkeypatch.setattr(_support, "card", lambda: _card.Card("A card", backend, is_portable=True))
    monkeypatch.setenv("VLLM_TENON_ENABLE", asked)
    for family in _switches.FAMILIES:
        if family in kept:
            with declined("VLLM_TENON_ENABLE"):
                _support.require_family(family, config)
        else:
            _support.require_family(family, config)


def test_hopper_keeps_only_sparse_attention(config, monkeypatch):
    monkeypatch.setattr(_support, "card", lambda: _card.Card("H200", "cuda", is_portable=False))
    for family in set(_switches.FAMILIES) - {"sparse"}:
        _support.require_family(family, config)
    with declined("VLLM_TENON_ENABLE"):
        _support.require_family("sparse", config)


def test_an_nvidia_card_takes_only_the_listed_weight_only_formats(monkeypatch):
    monkeypatch.setattr(_packed, "card", lambda: _card.Card("H200", "cuda", is_portable=False))
    monkeypatch.setitem(_packed.NO_SLOWER_ON_CUDA, "quant", ("int4",))
    _packed.require_format("quant", integers(4, 128, False))
    with declined("as fast in int8"):
        _packed.require_format("quant", integers(8, 128, False))
    monkeypatch.setenv("VLLM_TENON_ENABLE", "quant")
    _packed.require_format("quant", integers(8, 128, False))
    with declined("no kernel for int4 weights in groups of 16"):
        _packed.require_format("quant", integers(4, 16, False))


@pytest.mark.parametrize(
    ("k", "bypassed", "reason"),
    [(256, True, "own kernels read its weight"), (192, False, "not in whole groups")],
)
def test_a_weight_only_layer_keeps_vllms_method(site, k, bypassed, reason):
    layer, stock = (
        mock.Mock(LinearBase, output_partition_sizes=[64], input_size=k, params_dtype=BF16),
        object(),
    )
    layer.qweight, layer.scales, layer.quant_method = (
        torch.empty(k // 8, 64),
        torch.empty(k // 128, 64),
        stock,
    )
    here = site(bypassed=[layer] * bypassed)
    with declined(reason):
        _packed_linear.take(layer, _packed.gptq(4, 128), here)
    assert layer.quant_method is stock


def test_a_layer_that_neither_has_a_kernel_for_gets_vllms_error(monkeypatch):
    choose = _packed_linear._or_no_kernel(mock.Mock(side_effect=ValueError("no NVFP4 kernel")))
    with pytest.raises(ValueError, match="no NVFP4 kernel"):
        choose().process_weights_after_loading(None)
    monkeypatch.setenv("VLLM_TENON_DISABLE", "quant")
    with pytest.raises(ValueError, match="no NVFP4 kernel"):
        choose()


class HandFused(nn.Module):
    def __init__(self, fuses):
        super().__init__()
        self.fuses = fuses
        self.called, self.read, self.given, self.optional = (nn.RMSNorm(4) for _ in range(4))
        self.head = nn.Linear(4, 4)

    def forward(self, x, kernel):
        x = self.called(x.to(self.called.weight.dtype)) * self.read.weight.data
        if self.fuses and x.is_cuda:
            x = kernel(x, self.optional.weight)
        return kernel(x, self.head, norm=self.given)

    def load_weights(self, weight):
        self.called.weight.copy_(weight)


@pytest.mark.parametrize("fuses", [True, False])
def test_a_layer_whose_weight_the_model_fuses_by_hand_is_found(fuses):
    model = HandFused(fuses)
    assert bypassed_layers(model) == {model.read, model.given, *[model.optional] * fuses}


@pytest.mark.parametrize("has_own_kernel", [True, False])
def test_a_linear_layer_that_multiplies_by_itself_is_found(has_own_kernel):
    class LinearBase(nn.Linear):
        def forward(self, x):
            if self.has_own_kernel:
                return x @ self.weight.T
            return self.quant_method.apply(self, x.to(self.weight.dtype))

    layer = LinearBase(4, 4)
    layer.has_own_kernel = has_own_kernel
    assert bypassed_layers(layer) == ({layer} if has_own_kernel else set())
