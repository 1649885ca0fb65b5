"""Turns AITER's ways of describing experts' weights and scales into `Experts`."""

import torch
from torch import Tensor

from tenon import Experts
from tenon.aiter._fp8 import typed
from tenon.aiter._products import layout
from tenon.aiter._scales import matrix
from tenon.ops.activation import Activation
from tenon.ops.gemm import WeightLayout
from tenon.ops.moe import MoeScheme


def weight_layout(
    w1: Tensor, w2: Tensor, scheme: MoeScheme, activation: Activation, interleaved: bool
) -> WeightLayout:
    """AITER has kernels for plain rows only for MXFP4 with SiLU or GELU, and picks them by `is_shuffled`."""
    marked = getattr(w1, "is_shuffled", False) or getattr(w2, "is_shuffled", False)
    if scheme == "mxfp4" and not marked and not interleaved:
        if activation in ("silu", "gelu"):
            layout("fused_moe", "w1", w1, False)
            return layout("fused_moe", "w2", w2, False)
        raise ValueError(
            f"fused_moe: w1 and w2 lack is_shuffled, expected it set for per_1x32 with {activation}"
        )
    layout("fused_moe", "w1", w1, True, interleaved)
    return layout("fused_moe", "w2", w2, True)


def experts(
    name: str, weight: Tensor, scales: Tensor | None, bias: Tensor | None, scheme: MoeScheme
) -> Experts:
    """View the scales in the native shape. The native operator judges one that is not known here."""
    if scheme == "mxfp4":
        if weight.dtype not in (torch.float4_e2m1fn_x2, torch.uint8):
            raise NotImplementedError(
                f"fused_moe: {name} is {weight.dtype}, expected fp4 for per_1x32, or both weights in i4x2"
            )
        return Experts(weight, None if scales is None else matrix("fused_moe", f"{name}_scale", scales), bias)
    if scales is not None and weight.dim() == 3:
        count, n, k = weight.shape
        if scheme == "block":
            blocks = (n + 127) // 128, (k + 127) // 128
            if scales.shape == (count, blocks[0] * blocks[1]):
                scales = scales.unflatten(1, blocks)
        elif scales.dim() == 1:
            scales = scales[:, None, None]
        elif scales.dim() == 2:
            scales = scales[:, :, None]
        elif scales.shape == (count, 1, n):
            scales = scales.mT
    return Experts(typed(weight), scales, bias)
