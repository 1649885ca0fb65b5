"""Linear layers."""

import math

import torch
from torch import Tensor

from tenon import linear, scaled_linear
from tenon.aiter._arguments import only
from tenon.aiter._products import layout, row_scaled
from tenon.ops._outputs import size


class TunedGemm:
    """The type of `tgemm`. It holds nothing, since Tenon needs no tuning table."""

    def mm(
        self,
        inp: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        otype: torch.dtype | None = None,
        scale_a: Tensor | None = None,
        scale_b: Tensor | None = None,
        scale_c: Tensor | None = None,
    ) -> Tensor:
        """Return inp [..., K] times weights [N, K] transposed, plus bias. Honours `weights.is_shuffled`.

        8-bit operands need an `otype`, and are multiplied by their scales, which default to 1.
        """
        operator = "tgemm.mm"
        only(operator, "scale_c", scale_c, None)
        order = layout(operator, "weights", weights, getattr(weights, "is_shuffled", False))
        if inp.element_size() != 1:
            only(operator, "scale_a (with a 16-bit inp)", scale_a, None)
            only(operator, "scale_b (with a 16-bit inp)", scale_b, None)
            return linear(inp, weights, bias, layout=order, out_dtype=otype)
        if otype is None or otype.itemsize == 1:
            raise NotImplementedError(
                f"{operator}: otype is {otype}, which means an 8-bit result, expected bf16, fp16 or fp32"
            )
        if scale_a is None:
            scale_a = inp.new_ones(1, dtype=torch.float32)
        if scale_b is None:
            scale_b = inp.new_ones(1, dtype=torch.float32)
        rows = inp.reshape(math.prod(inp.shape[:-1]), size(inp, -1))
        x = row_scaled(operator, "scale_a", rows, scale_a)
        weight = row_scaled(operator, "scale_b", weights, scale_b)
        out = scaled_linear(x, weight, bias, layout=order, out_dtype=otype)
        return out.view(*inp.shape[:-1], out.shape[1])


tgemm = TunedGemm()


def get_GEMM_A16W16_tuned_config(M: int, N: int, K: int, bias: bool, dtype: str, otype: str) -> None:
    """Say that no shape has a tuned kernel. SGLang then keeps to the general products."""
