"""Finds the kernels of other projects: in an installed vLLM, or where they are installed on their own.

Each loader returns what its peer calls, or raises if it is missing. Nothing is imported before that.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Library = Callable[[], Any]

FLASH_ATTENTION = "flash_attn_interface"

_MOE = "model_executor.layers.fused_moe"
_LINEAR_ATTENTION = "third_party.flash_linear_attention.ops"
_QUANTIZATION = "model_executor.layers.quantization.utils"


def why_missing(library: Library | None) -> str | None:
    """Load a peer's library, or say why it cannot be. PyTorch's own peers have none."""
    try:
        if library:
            library()
    except Exception as error:  # Libraries load code and probe the GPU as they are imported.
        return str(error).strip() or repr(error)
    return None


def vllm_version() -> str | None:
    """Return the release of vLLM that peers have come from, if any have."""
    return getattr(sys.modules.get("vllm"), "__version__", None)


@functools.cache
def stand_alone(name: str) -> Any:
    """Return a package that is installed on its own, or None."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _vllm(module: str) -> Any:
    try:
        return importlib.import_module(f"vllm.{module}")
    except ModuleNotFoundError as error:
        if error.name == "vllm":
            raise ImportError("vLLM is not installed") from error
        raise


@functools.cache
def vllm_ops() -> Any:
    """Return the wrappers of vLLM's own CUDA operators."""
    if not _vllm("platforms").current_platform.is_cuda():
        raise ImportError("the installed vLLM is not for CUDA")
    return _vllm("_custom_ops")


@functools.cache
def vllm_flash_attention() -> Any:
    """Return vLLM's fork of FlashAttention, whose calls differ from the original's."""
    module = _vllm("vllm_flash_attn")
    if not module.is_fa_version_supported(3):
        raise ImportError(module.fa_version_unsupported_reason(3))
    return module


def flash_attention() -> Any:
    return stand_alone(FLASH_ATTENTION) or vllm_flash_attention()


@functools.cache
def flash_mla() -> Any:
    if module := stand_alone("flash_mla"):
        return module
    module = _vllm("v1.attention.ops.flashmla")
    supported, reason = module.is_flashmla_dense_supported()
    if not supported:
        raise ImportError(reason)
    return module


class DeepGemm(NamedTuple):
    product: Callable[..., None]
    masked_product: Callable[..., None]


@functools.cache
def deep_gemm() -> DeepGemm:
    """Its launches are made to overlap as Tenon's do, which vLLM's wrappers see to themselves."""
    if module := stand_alone("deep_gemm"):
        module.set_pdl(True)
        return DeepGemm(module.fp8_gemm_nt, module.m_grouped_fp8_gemm_nt_masked)
    module = _vllm("utils.deep_gemm")
    if not module.is_deep_gemm_supported():
        raise ImportError("vLLM cannot use DeepGEMM here; it needs Hopper or later, and nvcc 12.9")
    product = functools.partial(module.fp8_gemm_nt, is_deep_gemm_e8m0_used=False)
    return DeepGemm(product, module.fp8_m_grouped_gemm_nt_masked)


@functools.cache
def triton_experts() -> Any:
    """Return the function that is vLLM's whole expert layer in Triton."""
    return _vllm(f"{_MOE}.fused_moe").fused_experts_impl


class Marlin(NamedTuple):
    """The expert layer, what prepares MXFP4 weights for it, its other helpers, and vLLM's names for types."""

    experts: Callable[..., Any]
    repack_experts: Callable[..., Any]
    utils: Any
    types: Any


@functools.cache
def marlin() -> Marlin:
    """Machete comes with it, among `vllm_ops`."""
    vllm_ops()
    return Marlin(
        _vllm(f"{_MOE}.experts.marlin_moe").fused_marlin_moe,
        _vllm(f"{_QUANTIZATION}.marlin_utils_fp4").prepare_moe_mxfp4_layer_for_marlin,
        _vllm(f"{_QUANTIZATION}.marlin_utils"),
        _vllm("scalar_type").scalar_types,
    )


@functools.cache
def flash_kda() -> Any:
    vllm_ops()
    _vllm("_flashkda_C")
    return torch.ops._flashkda_C


class DeltaRule(NamedTuple):
    convolve: Callable[..., Any]
    decode: Callable[..., Any]
    prefill: Callable[..., Any]
    gated_norm: Callable[..., Any]


@functools.cache
def triton_delta_rule() -> DeltaRule:
    """Return the kernels of vLLM's GDN layer."""
    vllm_ops()
    rule = _vllm(_LINEAR_ATTENTION)
    return DeltaRule(
        _vllm("model_executor.layers.mamba.ops.causal_conv1d").causal_conv1d_update,
        rule.fused_recurrent_gated_delta_rule_packed_decode,
        rule.chunk_gated_delta_rule,
        _vllm(f"{_LINEAR_ATTENTION}.layernorm_guard").rmsnorm_fn,
    )


class Indexer(NamedTuple):
    """DeepGEMM's logits, and the object with which vLLM chooses among its top-k kernels."""

    packed_logits: Callable[..., Any]
    paged_logits: Callable[..., Any]
    schedule: Callable[..., Any]
    top_k: Any
    prepare: Callable[[torch.device], int]
    """Gives the top-k its workspace, and returns the number of SMs."""


@functools.cache
def vllm_indexer() -> Indexer:
    vllm_ops()
    deep_gemm()
    logits, workspace = _vllm("utils.deep_gemm"), _vllm("v1.worker.workspace")

    @functools.cache
    def prepare(device: torch.device) -> int:
        workspace.init_workspace_manager(device)
        return int(_vllm("utils.platform_utils").num_compute_units(device.index))

    top_k = _vllm("model_executor.layers.indexer_topk").get_indexer_topk("auto")
    return Indexer(
        logits.fp8_fp4_mqa_logits,
        logits.fp8_fp4_paged_mqa_logits,
        logits.get_paged_mqa_logits_metadata,
        top_k,
        prepare,
    )
