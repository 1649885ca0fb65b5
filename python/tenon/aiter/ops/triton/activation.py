"""A gated activation and its quantisation in one launch."""

from typing import Literal

import torch
from torch import Tensor

from tenon import Scheme, gated_activation_quantize
from tenon.aiter._fp8 import device_fp8


def act_mul_and_fp8_group_quant(
    x: Tensor,
    activation: Literal["silu", "gelu", "gelu_tanh"],
    group_size: int,
    dtype_quant: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the codes and scales of activation(gate) * up. `dtype_quant` defaults to the device's fp8."""
    if activation not in ("silu", "gelu", "gelu_tanh"):
        raise ValueError(
            f"act_mul_and_fp8_group_quant: activation is {activation!r}, "
            "expected 'silu', 'gelu' or 'gelu_tanh'"
        )
    codes, scales = gated_activation_quantize(x, Scheme(dtype_quant or device_fp8(), group_size), activation)
    return codes, scales
