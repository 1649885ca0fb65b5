"""Builds calls of the products with packed weights.

A kernel may round a weight to x's type. With `exact` scales that changes nothing, so the judgement is as
tight as for 16-bit weights.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import PackedWeight, reference
from tenon._testing.call import Call
from tenon._testing.gemm import by_rows, product_and_slack
from tenon._testing.judge import Near, half_ulp
from tenon._testing.memory import BF16, FP32, Fp8Type, fill, normal, placed, poisoned
from tenon._testing.moe import Matrices, out_slack
from tenon._testing.routing import make_choices
from tenon.ops.packed import STRIP_ROWS, WeightFormat, checked_group
from tenon.reference._moe import expert_matrix
from tenon.reference._numbers import bits, narrow
from tenon.reference._routing import local_ids

_DEVIATIONS = {"int4": 5.0, "int8": 80.0, "fp8": 80.0, "mxfp4": 3.0, "nvfp4": 3.0}  # Of a code less its zero


def _matrix(
    n: int,
    k: int,
    format: WeightFormat,
    group: int,
    zeros: bool,
    dtype: torch.dtype,
    fp8: torch.dtype,
    exact: bool,
    gain: float,
) -> PackedWeight:
    """Its products with x have a deviation of about `gain`. A neighbour's scale is far off."""
    top = 16 if format == "int4" else 256
    codes = torch.empty(
        (n, k // 2 if format.endswith("fp4") else k), dtype=fp8 if format == "fp8" else torch.uint8
    )
    if format == "fp8":
        fill(codes, lambda part: narrow(torch.randn(part) * 80, fp8))
    else:
        fill(codes, lambda part: torch.randint(top, part, dtype=torch.uint8))
    shape = (n, -(-k // group) if group else 1)
    size = gain * 2.0 ** round(-math.log2(_DEVIATIONS[format] * k**0.5))
    scales, row_scales = 2.0 ** torch.randint(-2, 2, shape), None
    if format == "mxfp4":
        scales = (scales * size).to(torch.float8_e8m0fnu)
    elif format == "nvfp4":
        scales = (scales * (1 + torch.rand(shape)) * 64).to(torch.float8_e4m3fn)
        row_scales = size / 128 * (1 + torch.rand(n))
    elif not exact or group == 0:
        scales = scales * size * (1 + torch.rand(shape))
    else:  # The rows take the gain, which fp16 scales could not all hold.
        scales = scales * (1 if format == "int8" else 1 + torch.randint(8, shape) / 8) / 16
        row_scales = 8 * size * (1 + torch.rand(n))
    points = torch.randint(top // 4, top * 3 // 4 + 1, shape) if zeros else None
    return tenon.pack_weight(
        codes, scales, points, format=format, group=group, row_scales=row_scales, dtype=dtype
    )


def _group(format: WeightFormat, group: int | None) -> int:
    return checked_group("builder", format, 128 if group is None and not format.endswith("fp4") else group)


def rounding_slack(x: Tensor, weight: PackedWeight, values: Tensor) -> Tensor:
    """What rounding each of the weight's `values` to x's type, before its row scale, can do to a product.

    The errors are independent of x, so by Hoeffding's bound the chance that they add up to 8 times their root
    sum of squares is below 1e-13.
    """
    rows = 1.0 if weight.row_scales is None else weight.row_scales.double().abs()[:, None]
    own = (values / rows).abs().float().double()
    doubt = half_ulp(own, x.dtype) * (own.to(x.dtype) != own) * rows
    size = x.double().abs()
    return (size @ doubt.T).minimum(8 * (size.square() @ doubt.square().T).sqrt())


def packed_linear_call(
    fp8_type: Fp8Type,
    m: int | tuple[int, ...] = 3,
    n: int = 32,
    k: int = 256,
    dtype: torch.dtype = BF16,
    format: WeightFormat = "int4",
    group: int | None = None,
    zeros: bool = False,
    exact: bool = True,
    other_fp8: bool = False,
    bias: torch.dtype | None = None,
    out: torch.dtype | None = None,
    pad: int = 0,
    offset: int = 0,
    out_pad: int = 0,
) -> Call:
    """`group` is 128 by default, but for fp4. The other settings are as in `linear_call`."""
    rows = m if isinstance(m, tuple) else (m,)
    x = normal((*rows, k), dtype, pad=pad, offset=offset)
    weight = _matrix(n, k, format, _group(format, group), zeros, dtype, fp8_type(other_fp8), exact, 1.0).map(
        placed
    )
    b = normal((n,), bias, offset=out_pad % 2) if bias else None
    result = poisoned((*rows, n), out or dtype, pad=out_pad, offset=out_pad % 2)

    def part(run: slice) -> tuple[Tensor, Tensor]:
        strips = slice(run.start // STRIP_ROWS, run.stop // STRIP_ROWS)
        own = weight.map(lambda tensor: tensor[run if tensor.dim() == 1 else strips])
        own = own._replace(n=min(run.stop, n) - run.start)
        values = reference.unpack_weight(own)
        value, slack = product_and_slack(x, values, None if b is None else b[run])
        return value, slack if exact else slack + rounding_slack(x, own, values)

    return Call(tenon.packed_linear, x, weight, b, out=result).expect_later(
        lambda _: [by_rows(result, k, part)]
    )


def _experts(experts: int, active: list[int], *form: Any) -> PackedWeight:
    """Those that are not active hold poison. Past eight, the others repeat their codes."""
    drawn = [_matrix(*form) for _ in range(min(max(len(active), 1), 8))]
    whole = drawn[0].map(lambda tensor: poisoned((experts, *tensor.shape), tensor.dtype))
    for i, e in enumerate(active):
        for target, source in zip(whole, drawn[i % len(drawn)], strict=True):
            if isinstance(target, Tensor) and isinstance(source, Tensor):
                factor = 1 + i // len(drawn) / len(active)
                bits(target[e]).copy_(bits(source * factor if source.dtype == FP32 else source))
    return whole


def packed_moe_call(
    fp8_type: Fp8Type,
    tokens: int = 5,
    experts: int = 4,
    top_k: int = 2,
    size: Sequence[int] = (128, 64),
    dtype: torch.dtype = BF16,
    format: WeightFormat = "int4",
    group: int | None = None,
    zeros: bool = False,
    other_fp8: bool = False,
    gated: bool = True,
    bias: torch.dtype | None = None,
    loud: bool = False,
    in_place: bool = False,
    routing: str | list[int] = "even",
    among: int | None = None,
    skips: bool = False,
    live: int | None = None,
    pad: int = 0,
    offset: int = 0,
    **options: Any,
) -> Call:
    """The settings are those of `packed_linear_call` and `moe_call`. The scales are always exact."""
    hidden, inner = size
    inputs = make_choices(tokens, top_k, experts, routing, among, skips, live, pad) | options
    local = local_ids(inputs["ids"], experts, inputs["expert_mask"], inputs["live_tokens"])
    active = [e for e in local.unique().tolist() if e >= 0]
    gain, quiet = (2.0**9 if gated else 2.0**14, 2.0**-13) if loud else (1.0, 1.0)
    w2_gain, weight_gain = (quiet, 1.0) if options.get("weight_first") else (1.0, quiet)
    inputs["weights"].mul_(weight_gain)
    form = (format, _group(format, group), zeros, dtype, fp8_type(other_fp8), True)

    def add(name: str, n: int, k: int, own_gain: float) -> Matrices:
        weight = inputs[name] = _experts(experts, active, n, k, *form, own_gain)
        biases = inputs[f"{name}_bias"] = poisoned((experts, n), bias, pad=pad) if bias else None
        if biases is not None:
            biases[active] = torch.randn(len(active), n).to(bias)
        return Matrices(lambda e: expert_matrix(weight, e), biases, experts, k)

    w1, w2 = add("w1", inner * (1 + gated), hidden, gain), add("w2", hidden, inner, w2_gain)
    x = inputs["x"] = normal((tokens, hidden), dtype, pad=pad, offset=offset)
    x[len(local) :] = math.nan
    out = x if in_place else poisoned(x.shape, dtype, pad=2 * pad, offset=offset)
    call = Call(tenon.packed_moe, **inputs, out=out)
    plain = call.but()  # Not `call`, which would then hold itself and keep its memory.
    return call.expect_later(
        lambda _: [Near(out, reference.packed_moe(**inputs), out_slack(plain, w1, w2, False, False))]
    )
