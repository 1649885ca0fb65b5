"""RMSNorm layers, with or without the residual."""

import functools

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

import tenon
from tenon.vllm._support import as_rows, require, require_half, require_stock_forward


def matches(layer: nn.Module) -> bool:
    return "RMSNorm" in type(layer).__name__ or isinstance(layer, RMSNorm | GemmaRMSNorm)


def take(layer: RMSNorm, config: VllmConfig) -> str:
    gemma = require_stock_forward(layer, RMSNorm, GemmaRMSNorm) is GemmaRMSNorm
    require_half(layer.weight.dtype, "its weight")
    require(gemma or layer.variance_size_override is None, "its variance covers only part of a row")
    require(
        not config.compilation_config.pass_config.fuse_qk_norm_rope_kvcache
        or len(layer.weight) != config.model_config.get_head_size(),
        "kept for vLLM's fuse_qk_norm_rope_kvcache pass",
    )
    layer._forward_method = functools.partial(_forward, layer, gemma or layer.has_weight, float(gemma))
    return "rms_norm, add_rms_norm"


def _forward(
    layer: RMSNorm, has_weight: bool, offset: float, x: Tensor, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    # Some models pass fp32 rows to a 16-bit norm. Otherwise these casts do nothing.
    weight = layer.weight.to(x.dtype) if has_weight else None
    if residual is None:
        return tenon.rms_norm(as_rows(x), weight, layer.variance_epsilon, weight_offset=offset)
    residual = as_rows(residual.to(x.dtype))
    return tenon.add_rms_norm(as_rows(x), residual, weight, layer.variance_epsilon, weight_offset=offset)
