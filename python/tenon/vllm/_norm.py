"""RMSNorm layers, with or without the residual."""

import functools

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

import tenon
from tenon.vllm._passes import require_no_stock_quantiser, require_off
from tenon.vllm._support import (
    Site,
    as_rows,
    replace_forward,
    require,
    require_half,
    require_stock_forward,
    require_timed_or_enabled,
)


def owns(layer: nn.Module, site: Site) -> bool:
    return "RMSNorm" in type(layer).__name__ or isinstance(layer, RMSNorm | GemmaRMSNorm)


def take(layer: RMSNorm, site: Site) -> str:
    if type(layer).__name__ == "Qwen3_5RMSNorm":  # A plain module with Gemma's maths
        require_timed_or_enabled("norm")
        require_half(layer.weight.dtype, "its weight")
        layer.forward = functools.partial(_forward, layer, True, 1.0)
        return "rms_norm, add_rms_norm, unless the model fuses it with a quantiser or an all-reduce"
    gemma = require_stock_forward(layer, RMSNorm, GemmaRMSNorm) is GemmaRMSNorm
    require_half(layer.weight.dtype, "its weight")
    require(gemma or layer.variance_size_override is None, "its variance covers only part of a row")
    _require_unfused(len(layer.weight), site)
    replace_forward(layer, functools.partial(_forward, layer, gemma or layer.has_weight, float(gemma)))
    return "rms_norm, add_rms_norm"


def _require_unfused(width: int, site: Site) -> None:
    """A norm's width says where it stands: on the residual stream, on a head, or on one of MLA's latents."""
    config, model = site.config, site.config.model_config
    if width == model.get_head_size():
        require_off(config, "fuse_qk_norm_rope_kvcache", "enable_qk_norm_rope_fusion")
        return
    if width == model.get_hidden_size():
        require_off(config, "fuse_allreduce_rms", "fuse_act_padding")
    elif model.use_mla:
        require_off(config, "fuse_mla_dual_rms_norm")
    require_no_stock_quantiser(site)


def _forward(
    layer: RMSNorm, has_weight: bool, offset: float, x: Tensor, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    # Some models pass fp32 rows to a 16-bit norm. Otherwise these casts do nothing.
    weight = layer.weight.to(x.dtype) if has_weight else None
    if residual is None:
        return tenon.rms_norm(as_rows(x), weight, layer.variance_epsilon, weight_offset=offset)
    residual = as_rows(residual.to(x.dtype))
    return tenon.add_rms_norm(as_rows(x), residual, weight, layer.variance_epsilon, weight_offset=offset)
