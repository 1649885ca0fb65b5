"""What follows Kimi-K3's one product for its shared expert, its router and its latent."""

import torch
from torch import Tensor

from tenon import gated_activation


def moe_situ_epilogue(
    x: Tensor,
    *,
    shared_intermediate_size: int,
    num_experts: int,
    routed_latent_size: int,
    situ_beta: float,
    situ_linear_beta: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split fp32 [gate | up | logits | latent] into SiTU(gate, up) in bf16, the logits, and a bf16 latent."""
    widths = [2 * shared_intermediate_size, num_experts, routed_latent_size]
    if x.shape[1:] != (sum(widths),) or x.dtype != torch.float32:
        raise ValueError(
            f"moe_situ_epilogue: x is {x.dtype} {list(x.shape)}, expected torch.float32 [T, {sum(widths)}]"
        )
    gate_up, logits, latent = x.split(widths, 1)
    shared = gated_activation(gate_up, "situ", beta=situ_beta, linear_beta=situ_linear_beta)
    return shared.bfloat16(), logits.contiguous(), latent.bfloat16()
