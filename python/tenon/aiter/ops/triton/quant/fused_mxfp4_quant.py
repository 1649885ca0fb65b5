"""Quantisers to MXFP4 that first normalise or flatten. Codes and scales are uint8."""

import torch
from torch import Tensor

from tenon import Scheme
from tenon.aiter._arguments import only
from tenon.aiter.ops.triton.quant._norms import quantized_norms
from tenon.aiter.ops.triton.quant.quant import dynamic_mxfp4_quant


def fused_rms_mxfp4_quant(
    x1: Tensor,
    x1_weight: Tensor,
    x1_epsilon: float,
    x2: Tensor | None = None,
    x2_weight: Tensor | None = None,
    x2_epsilon: float | None = 0.0,
    res1: Tensor | None = None,
    shuffle: bool = False,
    scale_shuffle_padding: bool = False,
    output_unquantized_inp1: bool = False,
    inargs: str = "auto",
) -> tuple[tuple[Tensor, Tensor], Tensor | None, Tensor | None, Tensor | None]:
    """Return ((codes, scales), x1's norm, x2's norm, x1 + res1), with None for what is not asked for."""
    only("fused_rms_mxfp4_quant", "shuffle", shuffle, False)
    only("fused_rms_mxfp4_quant", "scale_shuffle_padding", scale_shuffle_padding, False)
    scheme = Scheme(torch.float4_e2m1fn_x2, 32, "even")
    norms = (x1, x1_weight, x1_epsilon), (x2, x2_weight, x2_epsilon)
    (codes, scales), normed, second, total = quantized_norms(scheme, *norms, res1, output_unquantized_inp1)
    return (codes.view(torch.uint8), scales.view(torch.uint8)), normed, second, total


def fused_flatten_mxfp4_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `dynamic_mxfp4_quant` of x [M, A, B] as [M, A * B]."""
    return dynamic_mxfp4_quant(x.flatten(1))
