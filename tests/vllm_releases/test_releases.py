"""The plugin fits the source of each release of vLLM that it supports."""

import functools

import pytest

from tests.vllm_releases.misfits import Release, Replacement
from tests.vllm_releases.sources import NAMED, PYTHON, SOURCES, constant, is_complete

SUPPORTED, MOVED = constant("SUPPORTED"), constant("MOVED")

LAYERS, SELECTOR = "vllm.model_executor.layers", "vllm.v1.attention.selector"
MOE, LOADER = f"{LAYERS}.fused_moe", "vllm.model_executor.model_loader"
FLASH = "vllm.v1.attention.backends.flash_attn:FlashAttentionImpl"
GDN, KIMI = f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn", "vllm.models.kimi_k3"
REPLACEMENTS = [
    Replacement("_moe:choose_tenon_first", 1, f"{MOE}:RoutedExperts._get_quant_method", MOE),
    Replacement("_routing:_route", 3, f"{MOE}.router.base_router:BaseRouter._compute_routing", "vllm"),
    Replacement(
        "_hooks:create_model_on_tenon", 1, f"{LOADER}.base_loader:BaseModelLoader.create_model", "vllm"
    ),
    Replacement("_selector:_choose", 1, f"{SELECTOR}:_cached_get_attn_backend", SELECTOR),
    # No base class declares this method, so the back end that most models use stands for one.
    Replacement(
        "_attention:do_kv_cache_update", 1, f"{FLASH}.do_kv_cache_update", f"{LAYERS}.attention.attention"
    ),
    Replacement("_activation:_forward", 1, f"{LAYERS}.activation:SiluAndMul.forward_native"),
    Replacement("_norm:_forward", 3, f"{LAYERS}.layernorm:RMSNorm.forward_native"),
    Replacement("_rope:_forward", 2, f"{LAYERS}.rotary_embedding:RotaryEmbedding.forward_native"),
    Replacement("_rope:_forward", 2, f"{LAYERS}.rotary_embedding:MRotaryEmbedding.forward_native"),
    Replacement("_indexer:_project_and_choose", 1, "vllm.model_executor.models.deepseek_v2:Indexer.forward"),
    Replacement("_delta:_project_and_attend", 1, f"{GDN}:QwenGatedDeltaNetAttention.forward_cuda"),
    Replacement("_kimi_mla:_project_and_attend", 1, f"{KIMI}.nvidia.mla:MultiHeadLatentAttention.forward"),
    Replacement("_residual:_attention_residual", 0, f"{KIMI}.nvidia.ops.attn_res:attn_res"),
    Replacement("_residual:_attention_residual", 0, f"{KIMI}.amd.ops.attn_res:attn_res"),
]
STRANGERS = {
    # A kernel of FlashAttention's own.
    "vllm.third_party.tml_fa4.interface:can_implement",
    "vllm.vllm_flash_attn.cute.interface:can_implement",
    # The model builds its own back end, or a kind of router that Tenon declines.
    "vllm.models.qwen4_exp.amd.qsa:do_kv_cache_update",
    "vllm.models.muse_spark.nvidia.model:_compute_routing",
}
# vLLM's own indexer leaves it abstract too, since its cache has no attention.
UNCALLED = {"tenon.vllm._indexer: TenonIndexerBackend does not implement get_impl_cls"}

pytestmark = pytest.mark.skipif(
    not NAMED and not all(is_complete(SOURCES / version) for version in SUPPORTED),
    reason="vLLM's sources are not here: `make test-vllm-releases` fetches them",
)


@functools.cache
def findings(version):
    assert is_complete(SOURCES / version), f"{SOURCES} lacks vLLM {version}"
    return Release(PYTHON, SOURCES / version, MOVED, REPLACEMENTS, STRANGERS).findings()


@pytest.mark.parametrize("version", SUPPORTED)
def test_the_plugin_fits(version):
    misfits = findings(version).misfits - UNCALLED
    assert not misfits, "\n".join(sorted(misfits))


def test_some_release_uses_each_override():
    assert not set.intersection(*(findings(version).unheard for version in SUPPORTED))


def test_some_release_needs_each_place_of_a_moved_name():
    assert not set.intersection(*(findings(version).spare_places for version in SUPPORTED))
