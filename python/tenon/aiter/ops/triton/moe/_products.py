"""MXFP4 experts as two products. Tenon's expert layer is one operator, so the second call runs both."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tenon import Experts, moe
from tenon.aiter._arguments import only
from tenon.aiter.ops.triton.moe.moe_routing.routing import RoutingData
from tenon.ops.activation import Activation

_ACTIVATIONS: dict[tuple[float, bool], Activation] = {(1.702, True): "swiglu", (1.0, False): "silu"}


@dataclass(frozen=True)
class FirstProduct:
    """Stands for the first call's result. It is no tensor, so any use but the second call fails."""

    x: Tensor
    w1: Experts
    swizzle: str | None
    routing: RoutingData
    activation: Activation
    limit: float


def routing_of(
    operator: str,
    x: Tensor | FirstProduct,
    routing: RoutingData | None,
    gather: Tensor | None,
    scatter: Tensor | None,
    apply_swiglu: bool,
) -> RoutingData:
    is_first = isinstance(x, Tensor)
    if routing is None or (gather is not None, apply_swiglu, scatter is None) != (is_first,) * 3:
        raise NotImplementedError(
            f"{operator}: this is a product on its own, expected routing_data, with gather_indx and "
            "apply_swiglu, and then with that call's result and scatter_indx"
        )
    return routing


def experts_of(operator: str, w: Tensor, scales: Tensor, bias: Tensor | None, swizzle: str | None) -> Experts:
    """w is [E, K / 2, N]. Its scales are [E, K / 32, N], or swizzled, [E, K, N / 32]."""
    if w.dim() != 3 or scales.dim() != 3 or len(w) != len(scales):
        raise ValueError(
            f"{operator}: w has shape {list(w.shape)} and w_scales {list(scales.shape)}, "
            "expected [E, K / 2, N] and [E, K / 32, N]"
        )
    codes, rows = (_bytes(x).mT.contiguous() for x in (w, scales))
    if swizzle is None:
        return Experts(codes, rows, bias)
    only(operator, "swizzle_mx_scale", swizzle, "CDNA4_SCALE")
    if rows.shape[1] * 32 != w.shape[2] or rows.shape[2] % 256:
        raise ValueError(
            f"{operator}: w_scales has shape {list(scales.shape)}, "
            f"expected swizzled ones, [E, a multiple of 256, {w.shape[2]} / 32]"
        )
    return Experts(codes, rows.view(-1, rows.shape[2] // 32), bias)


def first_product(
    operator: str,
    x: Tensor,
    w1: Experts,
    swizzle: str | None,
    routing: RoutingData,
    gammas: Tensor | None,
    alpha: float,
    limit: float | None,
    add_residual: bool,
) -> FirstProduct:
    only(operator, "gammas of the first product", gammas, None)
    if (activation := _ACTIVATIONS.get((round(alpha, 6), add_residual))) is None:
        raise NotImplementedError(
            f"{operator}: alpha is {alpha} and swiglu_add_residual {add_residual}, "
            "expected 1.702 and True, or 1.0 and False"
        )
    return FirstProduct(x, w1, swizzle, routing, activation, limit or 0.0)


def run_layer(
    operator: str,
    first: FirstProduct,
    w2: Experts,
    swizzle: str | None,
    routing: RoutingData,
    gammas: Tensor | None,
    expert_map: Tensor | None = None,
    gate_valid: Tensor | None = None,
) -> Tensor:
    only(operator, "swizzle_mx_scale", swizzle, first.swizzle)
    if routing is not first.routing:
        raise ValueError(f"{operator}: routing_data is another one, expected that of the first product")
    ids = routing.topk_ids
    if expert_map is not None:
        ids = expert_map[ids].int()
    elif len(w2.weight) != routing.n_expts_tot:
        raise ValueError(f"{operator}: w has {len(w2.weight)} experts, expected {routing.n_expts_tot}")
    if gate_valid is not None:
        ids = ids.where(gate_valid.view(ids.shape) != 0, -1)
    bias = first.w1.bias
    return moe(
        first.x,
        ids.new_ones(ids.shape, dtype=torch.float32) if gammas is None else gammas.view(ids.shape),
        ids,
        first.w1._replace(bias=None if bias is None else torch.cat([bias[:, ::2], bias[:, 1::2]], 1)),
        w2,
        scheme="mxfp4",
        shuffled_scales=first.swizzle is not None,
        paired_rows=True,
        activation=first.activation,
        limit=first.limit,
    )


def _bytes(x: Tensor) -> Tensor:
    """PyTorch cannot copy fp4 or e8m0."""
    return x.view(torch.uint8) if x.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu) else x
