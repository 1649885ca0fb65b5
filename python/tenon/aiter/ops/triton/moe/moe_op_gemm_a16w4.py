"""MXFP4 experts as two products. Tenon's expert layer is one operator, so the second call runs both."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tenon import Experts, moe
from tenon.aiter._arguments import none_of, only
from tenon.aiter.ops.triton.moe.moe_routing.routing import RoutingData
from tenon.ops.activation import Activation

_OPERATOR = "moe_gemm_a16w4"
_ACTIVATIONS: dict[tuple[float, bool], Activation] = {(1.702, True): "swiglu", (1.0, False): "silu"}


@dataclass(frozen=True)
class _FirstProduct:
    """Stands for the first call's result. It is no tensor, so any use but the second call fails."""

    x: Tensor
    w1: Experts
    routing: RoutingData
    activation: Activation
    limit: float


def moe_gemm_a16w4(
    x: Tensor | _FirstProduct,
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
) -> Tensor | _FirstProduct:
    """Call it with `gather_indx` and `apply_swiglu`, and then on that result with `scatter_indx`.

    w is [E, K / 2, N] and its scales [E, K / 32, N]. The first w's columns alternate between gate and up.
    `expert_map` and `gate_valid` count in the second call.
    """
    none_of(
        _OPERATOR, x_scales=x_scales, x_static_scale=x_static_scale, quant_static_scale=quant_static_scale,
        swizzle_mx_scale=swizzle_mx_scale, unpadded_N=unpadded_N, unpadded_K=unpadded_K,
    )  # fmt: skip
    is_first = isinstance(x, Tensor)
    form = gather_indx is not None, apply_swiglu, scatter_indx is None
    if routing_data is None or form != (is_first,) * 3:
        raise NotImplementedError(
            f"{_OPERATOR}: this is a product on its own, expected routing_data, with gather_indx and "
            "apply_swiglu, and then with that call's result and scatter_indx"
        )
    if w.dim() != 3 or w_scales.dim() != 3 or len(w) != len(w_scales):
        raise ValueError(
            f"{_OPERATOR}: w has shape {list(w.shape)} and w_scales {list(w_scales.shape)}, "
            "expected [E, K / 2, N] and [E, K / 32, N]"
        )
    only(_OPERATOR, "out_dtype", out_dtype, (x if isinstance(x, Tensor) else x.x).dtype)
    experts = Experts(_bytes(w).mT, _bytes(w_scales).mT, bias)
    if isinstance(x, Tensor):
        only(_OPERATOR, "gammas of the first product", gammas, None)
        if (activation := _ACTIVATIONS.get((round(alpha, 6), swiglu_add_residual))) is None:
            raise NotImplementedError(
                f"{_OPERATOR}: alpha is {alpha} and swiglu_add_residual {swiglu_add_residual}, "
                "expected 1.702 and True, or 1.0 and False"
            )
        return _FirstProduct(x, experts, routing_data, activation, limit or 0.0)

    if routing_data is not x.routing:
        raise ValueError(f"{_OPERATOR}: routing_data is another one, expected that of the first product")
    ids = routing_data.topk_ids
    if expert_map is not None:
        ids = expert_map[ids].int()
    elif len(w) != routing_data.n_expts_tot:
        raise ValueError(f"{_OPERATOR}: w has {len(w)} experts, expected {routing_data.n_expts_tot}")
    if gate_valid is not None:
        ids = ids.where(gate_valid.view(ids.shape) != 0, -1)
    weights = ids.new_ones(ids.shape, dtype=torch.float32) if gammas is None else gammas.view(ids.shape)
    return _layer(x, experts, weights, ids)


def _bytes(x: Tensor) -> Tensor:
    """PyTorch cannot index fp4 or e8m0."""
    return x.view(torch.uint8) if x.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu) else x


def _layer(first: _FirstProduct, w2: Experts, weights: Tensor, ids: Tensor) -> Tensor:
    chosen: Tensor | slice = slice(None)
    if 0 < ids.numel() < len(w2.weight):  # w1 must be copied, and a decode needs few of its experts.
        chosen = ids.flatten().clamp(min=0)
        ids = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids).where(ids >= 0, -1)

    def parted(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (-1, 2)).transpose(1, 2)[chosen].flatten(1, 2).contiguous()

    return moe(
        first.x,
        weights,
        ids,
        Experts._make(None if x is None else parted(x) for x in first.w1),
        Experts._make(None if x is None else x[chosen].contiguous() for x in w2),
        scheme="mxfp4",
        activation=first.activation,
        limit=first.limit,
    )
