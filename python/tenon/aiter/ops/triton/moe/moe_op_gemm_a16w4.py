"""The two products of MXFP4 experts, with 16-bit activations."""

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

_OPERATOR = "moe_gemm_a16w4"


def moe_gemm_a16w4(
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
    unpadded_N: int | None = None,
    unpadded_K: int | None = None,
    backend: str | None = None,
    expert_map: Tensor | None = None,
    gate_valid: Tensor | None = None,
) -> Tensor | FirstProduct:
    """Call it with `gather_indx` and `apply_swiglu`, and then on that result with `scatter_indx`.

    w is [E, K / 2, N] and its scales [E, K / 32, N]. The first w's columns alternate between gate and up.
    `expert_map` and `gate_valid` count in the second call.
    """
    none_of(
        _OPERATOR, x_scales=x_scales, x_static_scale=x_static_scale, quant_static_scale=quant_static_scale
    )
    routing = routing_of(_OPERATOR, x, routing_data, gather_indx, scatter_indx, apply_swiglu)
    experts = experts_of(_OPERATOR, w, w_scales, bias, swizzle_mx_scale)
    if isinstance(x, FirstProduct):
        only(_OPERATOR, "out_dtype", out_dtype, x.x.dtype)
        return run_layer(_OPERATOR, x, experts, swizzle_mx_scale, routing, gammas, expert_map, gate_valid)
    only(_OPERATOR, "out_dtype", out_dtype, x.dtype)
    return first_product(
        _OPERATOR, x, experts, swizzle_mx_scale, routing, gammas, alpha, limit, swiglu_add_residual
    )
