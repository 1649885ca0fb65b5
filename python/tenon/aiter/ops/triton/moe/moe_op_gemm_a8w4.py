"""The two products of MXFP4 experts, with fp8 activations under a static scale."""

import torch
from torch import Tensor

from tenon.aiter._arguments import none_of, only
from tenon.aiter.ops.triton.moe._products import (
    FirstProduct,
    experts_of,
    first_product,
    routing_of,
    run_layer,
)
from tenon.aiter.ops.triton.moe.moe_routing.routing import RoutingData

_OPERATOR = "moe_gemm_a8w4"


def moe_gemm_a8w4(
    x: Tensor | FirstProduct,
    w: Tensor,
    x_scales: Tensor | None,
    w_scales: Tensor,
    x_static_scale: Tensor | None = None,
    quant_static_scale: Tensor | None = None,
    bias: Tensor | None = None,
    routing_data: RoutingData | None = None,
    gather_indx: Tensor | None = None,
    scatter_indx: Tensor | None = None,
    gammas: Tensor | None = None,
    swizzle_mx_scale: str | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    apply_swiglu: bool = False,
    alpha: float = 1.0,
    limit: float | None = 1.0,
    swiglu_add_residual: bool = True,
    preshuffled: bool = False,
    unpadded_N: int | None = None,
    unpadded_K: int | None = None,
    out_mx_quant: bool = False,
    residual: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | FirstProduct:
    """Call it as `moe_gemm_a16w4`, but first with an fp8 x and its `x_static_scale`.

    The layer runs in bf16, so h is not quantised, and its scale and type are not used.
    """
    none_of(_OPERATOR, x_scales=x_scales, residual=residual)
    only(_OPERATOR, "preshuffled", preshuffled, False)
    only(_OPERATOR, "out_mx_quant", out_mx_quant, False)
    routing = routing_of(_OPERATOR, x, routing_data, gather_indx, scatter_indx, apply_swiglu)
    experts = experts_of(_OPERATOR, w, w_scales, bias, swizzle_mx_scale)
    if isinstance(x, FirstProduct):
        only(_OPERATOR, "quant_static_scale of the second product", quant_static_scale, None)
        only(_OPERATOR, "out_dtype", out_dtype, torch.bfloat16)
        return run_layer(_OPERATOR, x, experts, swizzle_mx_scale, routing, gammas)
    if x.dtype not in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        raise ValueError(f"{_OPERATOR}: x has type {x.dtype}, expected fp8")
    if x_static_scale is None or x_static_scale.numel() != 1:
        raise ValueError(f"{_OPERATOR}: x_static_scale is not one element, expected the scale of all of x")
    wide = (x.float() * x_static_scale.view(())).bfloat16()
    return first_product(
        _OPERATOR, wide, experts, swizzle_mx_scale, routing, gammas, alpha, limit, swiglu_add_residual
    )
