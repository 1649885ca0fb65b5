"""These tests need vLLM, which has an environment of its own: `make test-vllm` makes it and runs them."""

import importlib.util
import os
from types import SimpleNamespace

import pytest
import torch

import tenon.aiter
from tests.vllm.server import PRIVATE

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ.update(PRIVATE)
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # Several engines share the cores.
    tenon.aiter.install()  # vLLM looks for AITER as it is imported.


@pytest.fixture
def config():
    """The current configuration, of a bf16 model of width 256 with heads of 64."""
    from vllm.config import VllmConfig, set_current_vllm_config

    torch.manual_seed(0)
    config = VllmConfig()
    config.model_config = SimpleNamespace(
        **dict.fromkeys(("dtype", "head_dtype"), torch.bfloat16),
        **dict.fromkeys(("use_mla", "is_diffusion", "is_mm_prefix_lm"), False),
        **dict.fromkeys(("quantization", "rswa_window", "hf_text_config")),
        get_head_size=lambda: 64,
        get_hidden_size=lambda: 256,
    )
    with set_current_vllm_config(config):
        yield config


@pytest.fixture
def site(config):
    """Make the site of a model with the given layers."""
    from tenon.vllm._support import Site

    return lambda *layers, bypassed=(): Site(config, torch.nn.ModuleList(layers), set(bypassed))


@pytest.fixture
def experts():
    """Make what routing sees of a layer that takes 2 of 8 of Tenon's experts."""
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

    def make(groups=1, kept=1):
        method = type("TenonMoeMethod", (), {})()
        return SimpleNamespace(
            router=GroupedTopKRouter(2, 8, groups, kept),
            routed_experts=SimpleNamespace(use_grouped_topk=True, quant_method=method),
            is_monolithic=False,
        )

    return make


@pytest.fixture
def quantised(config):
    """Make a loaded fp8 layer [128, 256] on Tenon's kernel, whose inputs have the named quantisation key."""
    from vllm.model_executor.layers.quantization.utils import quant_utils

    from tenon.vllm._quant import _kernel_for
    from tenon.vllm._releases import find

    def make(key):
        in_blocks = "128" in key
        weights = quant_utils.kFp8Static128BlockSym if in_blocks else quant_utils.kFp8StaticChannelSym
        types = (torch.bfloat16,) * 2
        settings = find("Fp8LinearLayerConfig")(weights, getattr(quant_utils, key), (128, 256), *types)
        layer, kernel = torch.nn.Module(), _kernel_for(settings)(settings)
        codes = torch.randn(128, 256).to(torch.float8_e4m3fn)
        layer.weight = codes if in_blocks else codes.t()
        layer.weight_scale = torch.full((1, 2) if in_blocks else (128, 1), 0.05)
        layer.input_scale, layer.input_size = torch.tensor(0.05), 256
        layer.quant_method = SimpleNamespace(fp8_linear=kernel)
        kernel.process_weights_after_loading(layer)
        return layer

    return make


@pytest.fixture(scope="module")
def ops():
    """vLLM's `rocm_aiter_ops`, as on an AMD card."""
    from vllm import _aiter_ops

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_aiter_ops, "is_aiter_found_and_supported", lambda: True)
        patch.setattr(_aiter_ops, "FP8_DTYPE", torch.float8_e4m3fn)
        patch.setattr(_aiter_ops.rocm_aiter_ops, "_AITER_ENABLED", True)
        _aiter_ops.rocm_aiter_ops.register_ops_once()
        torch.manual_seed(0)
        yield _aiter_ops.rocm_aiter_ops
