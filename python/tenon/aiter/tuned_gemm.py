"""Linear layers."""

import torch
from torch import Tensor

from tenon import linear
from tenon.aiter._arguments import only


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
        """Return inp [..., K] times weights [N, K] transposed, plus bias. Honours `weights.is_shuffled`."""
        only("tgemm.mm", "scale_a", scale_a, None)
        only("tgemm.mm", "scale_b", scale_b, None)
        only("tgemm.mm", "scale_c", scale_c, None)
        if not getattr(weights, "is_shuffled", False):
            return linear(inp, weights, bias, out_dtype=otype)
        if not getattr(weights, "_has_default_shuffle", True):
            raise ValueError("tgemm.mm: weights are shuffled in another order, expected layout (16, 16)")
        return linear(inp, weights, bias, layout="shuffled", out_dtype=otype)


tgemm = TunedGemm()
