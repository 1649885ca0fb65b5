"""AITER's older entries to the expert layer."""

from torch import Tensor

from tenon.aiter._arguments import only
from tenon.aiter.fused_moe import fused_moe, fused_topk
from tenon.aiter.ops.enum import ActivationType, QuantType

__all__ = ["asm_moe_tkw1", "ck_moe_2stages", "fused_topk"]


def asm_moe_tkw1(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    fc1_scale: Tensor | None = None,
    fc2_scale: Tensor | None = None,
    fc1_smooth_scale: Tensor | None = None,
    fc2_smooth_scale: Tensor | None = None,
    a16: bool = False,
    per_tensor_quant_scale: Tensor | None = None,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
) -> Tensor:
    """Return `fused_moe` with `per_Token`, and with the routing weight applied before the activation."""
    only("asm_moe_tkw1", "fc1_smooth_scale", fc1_smooth_scale, None)
    only("asm_moe_tkw1", "fc2_smooth_scale", fc2_smooth_scale, None)
    return fused_moe(
        *(hidden_states, w1, w2, topk_weight, topk_ids, expert_mask, activation, QuantType.per_Token),
        doweight_stage1=True,
        w1_scale=fc1_scale,
        w2_scale=fc2_scale,
    )


def ck_moe_2stages(
    a1: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    quant_type: QuantType = QuantType.No,
    fc1_scale: Tensor | None = None,
    fc2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size: int | None = None,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    doweight_stage1: bool = False,
) -> Tensor:
    """Return `fused_moe`, with `fc1_scale` and `fc2_scale` as the weights' scales."""
    return fused_moe(
        *(a1, w1, w2, topk_weight, topk_ids, expert_mask, activation, quant_type, doweight_stage1),
        *(fc1_scale, fc2_scale, a1_scale, a2_scale),
    )
