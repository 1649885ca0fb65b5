"""LayerNorm."""

from torch import Tensor

import tenon
from tenon.aiter._arguments import formerly


@formerly(eps="epsilon")
def layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> Tensor:
    """Return the LayerNorm of input + x_bias."""
    return tenon.layer_norm(input, weight, bias, epsilon, x_bias=x_bias)


layernorm2d_fwd = layer_norm


def layernorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
    x_bias: Tensor | None = None,
) -> None:
    """Write input + x_bias + residual_in to `residual_out`, and its LayerNorm to `out`."""
    tenon.add_layer_norm(
        input, residual_in, weight, bias, epsilon, x_bias=x_bias, out=out, residual_out=residual_out
    )
