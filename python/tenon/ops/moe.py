"""The expert layer of a mixture of experts."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tenon.ops import _core
from tenon.ops._layout import check_layout, check_when_run
from tenon.ops._outputs import e8m0_as_bytes, new_result
from tenon.ops.activation import Activation
from tenon.ops.gemm import WeightLayout
from tenon.ops.packed import PackedWeight

MoeScheme = Literal["none", "tensor", "token", "block", "mxfp4"]


class Experts(NamedTuple):
    """A matrix for each local expert: `weight` [E, N, K], with scales and a bias [E, N]."""

    weight: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None


def _scales(experts: Experts) -> Tensor | None:
    return None if experts.scales is None else e8m0_as_bytes(experts.scales)


def _shared(name: str, expert: Experts | None) -> dict[str, Tensor | None]:
    if expert is None:
        return {}
    if expert.bias is not None:
        raise ValueError(f"moe: {name}.bias is given, expected none")
    return {name: expert.weight, f"{name}_scales": expert.scales}


def _check_layouts(at: Callable[[str], Tensor | None], layout: WeightLayout, interleaved: bool) -> None:
    for name in ("w1", "w2", "shared_w1", "shared_w2"):
        if (weight := at(name)) is not None:
            check_layout("moe", f"{name}.weight", weight, layout, interleaved and name.endswith("w1"))


check_when_run("moe", lambda at: _check_layouts(at, at("layout"), at("interleaved")))


def moe(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    w1: Experts,
    w2: Experts,
    *,
    scheme: MoeScheme = "none",
    layout: WeightLayout = "plain",
    shuffled_scales: bool = False,
    interleaved: bool = False,
    paired_rows: bool = False,
    activation: Activation = "silu",
    limit: float = 0.0,
    beta: float = 1.0,
    linear_beta: float = 0.0,
    weight_first: bool = False,
    x_scale: Tensor | None = None,
    h_scale: Tensor | None = None,
    expert_mask: Tensor | None = None,
    live_tokens: Tensor | None = None,
    shared_w1: Experts | None = None,
    shared_w2: Experts | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return the sum over each token's experts `ids` [T, k] of `weights` times w2(f(w1(x))), for x [T, D].

    w1 is [E, 2I, D], gate rows and then up rows (or [E, I, D], for f(g, 1)), and w2 is [E, D, I].

    scheme  weights      their scales                       x and h get a scale for
    none    16-bit       none                               (not quantised)
    tensor  int8 or fp8  [E, 1, 1] or [E, N, 1]             the tensor; static with `x_scale`, `h_scale`
    token   int8 or fp8  the same                           each row
    block   fp8          [E, ceil(N/128), ceil(K/128)]      each 128 elements of a row
    mxfp4   fp4          e8m0 [E, N, K/32]                  (not quantised)

    x may come quantised, with its scales in `x_scale`; the result is then bf16 by default. `weight_first`
    applies the weights to w1's product instead. With `expert_mask` (int32, 0 or 1), ids are global and the
    experts with a 1 are the local ones, in order. An id that is masked or -1 adds nothing. Rows from
    `live_tokens` (one int32) on are zeros, or in a caller's `out` left as they are. `shared_w1` [1, 2I, D]
    and `shared_w2` [1, D, I] are one more expert, which every token chooses with a weight of 1.
    """
    shared = _shared("shared_w1", shared_w1) | _shared("shared_w2", shared_w2)
    _check_layouts({"w1": w1.weight, "w2": w2.weight, **shared}.get, layout, interleaved)
    if out is None:
        dtype = x.dtype if x.dtype.itemsize > 1 else torch.bfloat16
        out = new_result(x, x.shape, dtype, gaps=live_tokens is not None)
    _core.moe(
        out=out, x=x, weights=weights, ids=ids, w1=w1.weight, w1_scales=_scales(w1), w1_bias=w1.bias,
        w2=w2.weight, w2_scales=_scales(w2), w2_bias=w2.bias, scheme=scheme, layout=layout,
        shuffled_scales=shuffled_scales, interleaved=interleaved, activation=activation, limit=limit,
        beta=beta, linear_beta=linear_beta, weight_first=weight_first, x_scale=x_scale, h_scale=h_scale,
        expert_mask=expert_mask, live_tokens=live_tokens, paired_rows=paired_rows, **shared,
    )  # fmt: skip
    return out


def packed_moe(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    w1: PackedWeight,
    w2: PackedWeight,
    *,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: Activation = "silu",
    limit: float = 0.0,
    beta: float = 1.0,
    linear_beta: float = 0.0,
    weight_first: bool = False,
    expert_mask: Tensor | None = None,
    live_tokens: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `moe` of a bf16 or fp16 x, with experts of one format from `pack_weight` or `quantize_weight`.

    The biases are [E, N]. x and h are not quantised.
    """
    if out is None:
        out = new_result(x, x.shape, x.dtype, gaps=live_tokens is not None)
    _core.packed_moe(
        out=out, x=x, weights=weights, ids=ids, w1_codes=w1.codes, w1_scales=w1.scales, w1_zeros=w1.zeros,
        w1_row_scales=w1.row_scales, w1_format=w1.format, w1_group=w1.group, w1_n=w1.n, w1_k=w1.k,
        w2_codes=w2.codes, w2_scales=w2.scales, w2_zeros=w2.zeros, w2_row_scales=w2.row_scales,
        w2_format=w2.format, w2_group=w2.group, w2_n=w2.n, w2_k=w2.k, w1_bias=w1_bias, w2_bias=w2_bias,
        activation=activation, limit=limit, beta=beta, linear_beta=linear_beta, weight_first=weight_first,
        expert_mask=expert_mask, live_tokens=live_tokens,
    )  # fmt: skip
    return out
