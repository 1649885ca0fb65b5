"""The expert layer, and the two steps that may come before it."""

from typing import Any

import torch
from torch import Tensor

from tenon import moe, packed_moe, route, sort_experts
from tenon.aiter._arguments import formerly_at, leading, only
from tenon.aiter._fp8 import typed
from tenon.aiter._int4 import int4_experts
from tenon.aiter._moe import experts, weight_layout
from tenon.aiter.ops.enum import ActivationType, QuantType
from tenon.aiter.ops.flydsl.moe_common import GateMode
from tenon.aiter.utility import dtypes
from tenon.ops._outputs import new_result, size
from tenon.ops.activation import Activation
from tenon.ops.moe import MoeScheme
from tenon.ops.routing import empty_lists

_SCHEMES: dict[int, MoeScheme] = {
    QuantType.No: "none",
    QuantType.per_Tensor: "tensor",
    QuantType.per_Token: "token",
    QuantType.per_1x32: "mxfp4",
    QuantType.per_1x128: "block",
    QuantType.per_128x128: "block",
}
_ACTIVATIONS: dict[int, Activation] = {
    ActivationType.Silu: "silu",
    ActivationType.Gelu: "gelu",
    ActivationType.Swiglu: "swiglu",
    ActivationType.Situv2: "situ",
}


@formerly_at(15, ("dtype",), lambda sixteenth: isinstance(sixteenth, torch.dtype))
def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: str | None = GateMode.SEPARATED.value,
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w1_scale: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: object = None,
    quant_dtype_a: torch.dtype | None = None,
) -> Tensor:
    """Return the weighted sum of each token's experts, [T, D], for w1 [E, 2I, D] and w2 [E, D, I].

    The weights come from `shuffle_weight`, and e8m0 scales from `shuffle_scale`. `per_1x32` does not
    quantise the activations, even if `quant_dtype_a` allows it. It also takes `i4x2` weights, which it must
    reorder in every call.
    """
    operator = "fused_moe"
    only(operator, "shared_w1", shared_w1, None)
    only(operator, "shared_w2", shared_w2, None)
    only(operator, "shared_w1_scale", shared_w1_scale, None)
    only(operator, "shared_w2_scale", shared_w2_scale, None)
    only(operator, "shared_expert_id", shared_expert_id, -1)
    only(operator, "stage2_scatter", stage2_scatter, None)
    if quant_type not in _SCHEMES:
        raise NotImplementedError(f"{operator}: quant_type is {quant_type!r}, expected No to per_128x128")
    if activation not in _ACTIVATIONS:
        raise NotImplementedError(f"{operator}: activation is {activation!r}, expected Silu to Situv2")
    scheme, function = _SCHEMES[quant_type], _ACTIVATIONS[activation]
    interleaved = scheme == "mxfp4" and gate_mode == "interleave"
    if gate_mode is not None and gate_mode != "separated" and not interleaved:
        raise NotImplementedError(
            f"{operator}: gate_mode is {gate_mode!r}, expected 'separated', or 'interleave' with per_1x32"
        )
    if scheme == "mxfp4" and hidden_states.element_size() == 1:
        raise NotImplementedError(
            f"{operator}: hidden_states is {hidden_states.dtype}, expected a 16-bit type for per_1x32"
        )
    if quant_dtype_a is not None and scheme != "mxfp4":
        only(operator, "quant_dtype_a", quant_dtype_a, typed(w1).dtype)
    if scheme == "token" and a1_scale is not None and a1_scale.dim() == 1:
        a1_scale = a1_scale[:, None]
    gaps = num_local_tokens is not None
    options: dict[str, Any] = {
        "activation": function,
        "limit": swiglu_limit or (7.0 if function == "swiglu" else 0.0),
        "beta": 1.0 if beta is None else beta,
        "linear_beta": 1.0 if linear_beta is None else linear_beta,
        "weight_first": doweight_stage1,
        "expert_mask": expert_mask,
        "live_tokens": num_local_tokens,
        "out": None if dtype is None else new_result(hidden_states, hidden_states.shape, dtype, gaps=gaps),
    }
    if scheme == "mxfp4" and w1.dtype == w2.dtype == dtypes.i4x2:
        for name, value in (("a1_scale", a1_scale), ("a2_scale", a2_scale)):
            only(operator, name, value, None)
        only(operator, "gate_mode for int4", "interleave" if interleaved else "separated", "separated")
        first = int4_experts("w1", w1, w1_scale, hidden_states.dtype)
        second = int4_experts("w2", w2, w2_scale, hidden_states.dtype)
        return packed_moe(
            hidden_states, topk_weight, topk_ids, first, second, w1_bias=bias1, w2_bias=bias2, **options
        )
    return moe(
        typed(hidden_states),
        topk_weight,
        topk_ids,
        experts("w1", w1, w1_scale, bias1, scheme),
        experts("w2", w2, w2_scale, bias2, scheme),
        scheme=scheme,
        layout=weight_layout(w1, w2, scheme, function, interleaved),
        shuffled_scales=scheme == "mxfp4",
        interleaved=interleaved,
        x_scale=a1_scale,
        h_scale=a2_scale,
        **options,
    )


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the weights and ids of `topk_softmax`."""
    tokens = size(gating_output, 0)
    if size(hidden_states, 0) != tokens:
        raise ValueError(
            f"fused_topk: hidden_states has shape {list(hidden_states.shape)}, "
            f"expected the {tokens} rows of gating_output"
        )
    return route(
        gating_output,
        topk,
        renormalize=renormalize,
        weights=None if topk_weights is None else leading(topk_weights, tokens),
        ids=None if topk_ids is None else leading(topk_ids, tokens),
    )


def moe_sorting(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    model_dim: int,
    moebuf_dtype: torch.dtype,
    block_size: int = 32,
    expert_mask: Tensor | None = None,
    num_local_tokens: Tensor | None = None,
    dispatch_policy: int = 0,
    return_local_topk_ids: bool = False,
    accumulate: bool = True,
    flat: bool = False,
    output_aux: bool = False,
    output: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the four tensors of `sort_experts`, in AITER's lengths, and zeros [T, model_dim] to sum into.

    A given `output` holds those zeros.
    """
    operator = "moe_sorting"
    only(operator, "return_local_topk_ids", return_local_topk_ids, False)
    only(operator, "flat", flat, False)
    only(operator, "output_aux", output_aux, False)
    if num_experts < 1 or block_size < 1 or model_dim < 0:
        raise ValueError(
            f"{operator}: num_experts, block_size and model_dim are {num_experts}, {block_size} and "
            f"{model_dim}, expected at least 1, 1 and 0"
        )
    shape = size(topk_ids, 0), model_dim
    if output is not None and (output.shape, output.dtype) != (shape, moebuf_dtype):
        raise ValueError(
            f"{operator}: output is {output.dtype} {list(output.shape)}, "
            f"expected {moebuf_dtype} {list(shape)}"
        )
    if num_local_tokens is not None and topk_weights.dim() == 2 and len(topk_weights) < shape[0]:
        # AITER reads only the live tokens' weights, so a caller may pad the ids alone.
        topk_weights = torch.nn.functional.pad(topk_weights, (0, 0, 0, shape[0] - len(topk_weights)))
    length = topk_ids.numel() + num_experts * block_size - min(size(topk_ids, 1), num_experts)
    lists = empty_lists(topk_ids, length, (length + block_size - 1) // block_size)
    sort_experts(
        topk_weights,
        topk_ids,
        num_experts,
        block=block_size,
        expert_mask=expert_mask,
        live_tokens=num_local_tokens,
        out=lists,
    )
    if not accumulate and expert_mask is None:
        return *lists, topk_ids.new_zeros((0, 0), dtype=moebuf_dtype)
    return *lists, topk_ids.new_zeros(shape, dtype=moebuf_dtype) if output is None else output.zero_()
