"""Kimi-K3's attention residuals.

vLLM has no layer for them. Its model calls a plain function, whose name is bound anew in the model's module.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

import tenon
from tenon._limits import MAX_RESIDUAL_SIZE
from tenon.vllm._releases import check_replacement
from tenon.vllm._support import Site, require


def owns(layer: nn.Module, site: Site) -> bool:
    return type(layer).__module__.startswith("vllm.models.kimi_k3.") and hasattr(layer, "mlp_res_proj")


def take(layer: Any, site: Site) -> str:
    require(len(layer.mlp_res_norm.weight) <= MAX_RESIDUAL_SIZE, f"its rows are over {MAX_RESIDUAL_SIZE:,}")
    home: Any = sys.modules[type(layer).__module__]
    check_replacement(_attention_residual, home.attn_res)
    home.attn_res = _attention_residual
    return "attention_residual"


def _attention_residual(
    prefix: Tensor,
    delta: Tensor | None,
    blocks: Tensor,
    norm_weight: Tensor,
    qk_weight: Tensor,
    output_norm_weight: Tensor | None,
    num_blocks: int,
    block_write_idx: int,
    eps: float,
    output_norm_eps: float,
    *,
    quant_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`prefix` takes the sum. On ROCm the next product may want its input in fp8."""
    out, _ = tenon.attention_residual(
        *(prefix, blocks[:, :num_blocks], norm_weight, qk_weight, output_norm_weight, eps),
        x=delta,
        out_eps=output_norm_eps,
        residual_out=None if delta is None else prefix,
        bank_out=None if block_write_idx < 0 else blocks[:, block_write_idx],
    )
    return out if quant_dtype is None else tenon.quantize(out, tenon.Scheme(quant_dtype))
