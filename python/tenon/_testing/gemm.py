"""Builds calls of the matrix products and the weight shuffle."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import Quantized, Scheme, reference
from tenon._limits import BLOCK
from tenon._testing.activation import activated_between
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Near, Same, sum_roundoff
from tenon._testing.memory import BF16, Fp8Type, drawn, normal, placed, poisoned, scalar
from tenon._testing.quant import code_type, uneven
from tenon.reference._gemm import batched_operands, plain_weight
from tenon.reference._numbers import bits, narrow
from tenon.reference._quant import E8M0, FP4

_WIDE_WEIGHTS = 2**21  # About so many of a weight's elements are in float64 at a time.


def by_rows(out: Tensor, k: int, part: Callable[[slice], tuple[Tensor, Tensor]]) -> Near:
    """Expect the values and slacks that `part` gives for runs of a weight's rows, each of whole blocks."""
    step = max(_WIDE_WEIGHTS // max(k, 1) // BLOCK, 1) * BLOCK
    value, slack = torch.empty((2, *out.shape), dtype=torch.float64)  # Kept parts would fragment the heap.
    for run in (slice(first, first + step) for first in range(0, out.shape[-1], step)):
        value[..., run], slack[..., run] = part(run)
    return Near(out, value, slack)


def product_and_slack(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the linear layer's result, and the slack of its sums in fp32."""
    x, weight = x.double(), weight.double()
    magnitude = reference.linear(x.abs(), weight.abs(), None if bias is None else bias.abs())
    return reference.linear(x, weight, bias), sum_roundoff(x.shape[-1]) * magnitude


def linear_call(
    m: int | tuple[int, ...] = 3,
    n: int = 32,
    k: int = 64,
    dtype: torch.dtype = BF16,
    shuffled: bool = False,
    bias: torch.dtype | bool | None = None,
    out: torch.dtype | None = None,
    pad: int = 0,
    offset: int = 0,
    out_pad: int = 0,
) -> Call:
    """`m` may be a tuple of leading sizes. `bias` and `out` are types, and a bias of True has x's."""
    rows = m if isinstance(m, tuple) else (m,)
    x = normal((*rows, k), dtype, pad=pad, offset=offset)
    plain = normal((n, k), dtype, std=max(k, 1) ** -0.5, pad=2 * pad, offset=offset)
    weight = placed(reference.shuffle_weight(plain), offset=offset) if shuffled else plain
    b = normal((n,), dtype if bias is True else bias, offset=out_pad % 2) if bias else None
    result = poisoned((*rows, n), out or dtype, pad=out_pad, offset=out_pad % 2)

    def part(run: slice) -> tuple[Tensor, Tensor]:
        return product_and_slack(x, plain[run], None if b is None else b[run])

    call = Call(tenon.linear, x, weight, b, layout="shuffled" if shuffled else "plain", out=result)
    return call.expect_later(lambda _: [by_rows(result, k, part)])


def gated_linear_call(
    m: int | tuple[int, ...] = 3,
    n: int = 16,
    k: int = 64,
    dtype: torch.dtype = BF16,
    bias: torch.dtype | bool | None = None,
    gain: float = 2.0,
    pad: int = 0,
    offset: int = 0,
    out_pad: int = 0,
    **options: Any,
) -> Call:
    """`n` is the result's width, and `gain` the deviation of the gate and up halves."""
    rows = m if isinstance(m, tuple) else (m,)
    x = normal((*rows, k), dtype, std=gain, pad=pad, offset=offset)
    weight = normal((2 * n, k), dtype, std=max(k, 1) ** -0.5, pad=2 * pad, offset=offset)
    b = normal((2 * n,), dtype if bias is True else bias, offset=out_pad % 2) if bias else None
    result = poisoned((*rows, n), dtype, pad=out_pad, offset=out_pad % 2)

    def part(run: slice) -> tuple[Tensor, Tensor]:
        both = torch.arange(2 * n).view(2, n)[:, run].flatten()
        value, slack = product_and_slack(x, weight[both], None if b is None else b[both])
        halves, low, high = (narrow(z, dtype).double() for z in (value, value - slack, value + slack))
        return activated_between(halves, low, high, **options)

    call = Call(tenon.gated_linear, x, weight, b, out=result, **options)
    return call.expect_later(lambda _: [by_rows(result, 2 * k, part)])


def shuffle_call(
    shape: Sequence[int] = (32, 64), dtype: torch.dtype = BF16, pad: int = 0, offset: int = 0, **options: Any
) -> Call:
    data = torch.randint(256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
    weight = placed(data.view(dtype).view(shape), pad=pad, offset=offset)
    out = poisoned(shape, dtype, offset=offset)
    call = Call(tenon.shuffle_weight, weight, out=out, **options)
    return call.expect_later(lambda _: [Same(out, reference.shuffle_weight(weight, **options))])


def _codes(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype in (torch.int8, FP4):
        return torch.randint(256, shape, dtype=torch.uint8).view(dtype)
    return narrow(torch.randn(shape).mul_(80), dtype)


def _scales(shape: Sequence[int], size: float, by_column: bool) -> Tensor:
    """Numbers near `size` that differ by up to a factor of 4."""
    values = size * 2.0 ** (2 * torch.rand(shape) - 1)
    return placed(values.T, pad=1).T if by_column and len(shape) == 2 else placed(values)


def short_sum_slack(x: Tensor, weight: Tensor) -> Tensor:
    """NVIDIA's fp8 instructions keep about 14 bits until each 128 columns are promoted to fp32.

    They cut every term at 2^-13 of the largest. Over a block that comes to less than 2^-9 of the sum of their
    magnitudes, and the errors of different blocks are independent.
    """
    blocks = zip(x.abs().split(BLOCK, 1), weight.abs().split(BLOCK, 1), strict=True)
    return 2.0**-9 * torch.as_tensor(sum((a @ b.T).square() for a, b in blocks)).sqrt()


def _scaled_product(
    out: Tensor, x: Quantized, weight: Quantized, bias: Tensor | None, short_sums: bool
) -> Near:
    (n, k), a = weight.codes.shape, reference.dequantize(x)
    scales = torch.atleast_2d(weight.scales)
    scale_row = torch.arange(n) // {n: 1, 1: n}.get(len(scales), BLOCK)

    def part(run: slice) -> tuple[Tensor, Tensor]:
        w = reference.dequantize(Quantized(weight.codes[run], scales[scale_row[run]]))
        b = None if bias is None else bias[run].double()
        value, slack = product_and_slack(a, w, b)
        if x.codes.dtype == torch.int8:  # The sum is exact, which leaves the scales, bias and float64's sum.
            slack = 6 * ROUNDOFF * (value.abs() + (0 if b is None else b.abs())) + 2.0**-29 * slack
        return value, slack + short_sum_slack(a, w) if short_sums else slack

    return by_rows(out, k, part)


def scaled_linear_call(
    fp8_type: Fp8Type,
    m: int = 3,
    n: int = 32,
    k: int = 64,
    codes: torch.dtype | str = "fp8",
    scales: str = "rows",
    by_column: bool = False,
    shuffled: bool = False,
    weight_k: int = 0,
    bias: torch.dtype | None = None,
    out: torch.dtype = BF16,
    pad: int = 0,
    offset: int = 0,
    out_pad: int = 0,
) -> Call:
    """`scales` is "block", or what has a column of them: "rows" (both operands), "x", "weight" or "none".

    `bias` and `out` are types. A shuffled weight has `weight_k` columns, with poison past k.
    """
    dtype, blocks = code_type(fp8_type, codes), -(-k // BLOCK)
    shapes: dict[str, list[Sequence[int]]] = {
        "block": [(m, blocks), (-(-n // BLOCK), blocks)],
        "rows": [(m, 1), (n, 1)],
        "x": [(m, 1), (1,)],
        "weight": [(1, 1), (n, 1)],
        "none": [(1,), (1,)],
    }
    x_shape, weight_shape = shapes[scales]
    x = Quantized(placed(_codes((m, k), dtype), pad=pad, offset=offset), _scales(x_shape, 1 / 80, by_column))
    weight = plain = Quantized(
        drawn((n, k), dtype, lambda part: _codes(part, dtype), pad=2 * pad, offset=offset),
        _scales(weight_shape, max(k, 1) ** -0.5 / 80, by_column),
    )
    b = normal((n,), bias, offset=out_pad % 2) if bias else None
    result = poisoned((m, n), out, pad=out_pad, offset=out_pad % 2)
    if shuffled:
        whole = poisoned((n, weight_k or k), dtype)
        bits(whole)[:, :k] = bits(plain.codes)
        weight = plain._replace(codes=placed(reference.shuffle_weight(whole), offset=offset))
    call = Call(tenon.scaled_linear, x, weight, b, layout="shuffled" if shuffled else "plain", out=result)
    if dtype != torch.int8 and k > 0:
        call.with_short_sums = functools.cache(
            lambda: [_scaled_product(result, x, plain, b, short_sums=True)]
        )
    return call.expect_later(lambda _: [_scaled_product(result, x, plain, b, short_sums=False)])


def quantizing_linear_call(
    fp8_type: Fp8Type, dtype: torch.dtype = BF16, pad: int = 0, offset: int = 0, **settings: Any
) -> Call:
    """The other settings are those of `scaled_linear_call`."""
    scaled = scaled_linear_call(fp8_type, scales="block", pad=pad, offset=offset, **settings)
    weight, bias, out = scaled["weight"], scaled["bias"], scaled["out"]
    x = placed(uneven(scaled["x"].codes.shape), dtype, pad=pad, offset=offset)

    def expected(short_sums: bool) -> list[Near]:
        plain = weight._replace(codes=plain_weight(weight.codes, scaled["layout"])[:, : x.shape[1]])
        return [
            _scaled_product(
                out, reference.quantize(x, Scheme(plain.codes.dtype, BLOCK)), plain, bias, short_sums
            )
        ]

    call = Call(tenon.quantizing_linear, x, weight, bias, layout=scaled["layout"], out=out)
    if x.shape[1] > 0:
        call.with_short_sums = functools.cache(lambda: expected(True))
    return call.expect_later(lambda _: expected(False))


def _stored(values: Tensor, order: Sequence[int]) -> Tensor:
    """The same tensor, with its axes stored in this order."""
    return placed(values.permute(*order)).permute([order.index(axis) for axis in range(len(order))])


def _batched_expectations(call: Call) -> Iterator[Near]:
    x, weight, bias, out_scale = (call[name] for name in ("x", "weight", "bias", "out_scale"))
    a, w = batched_operands(x, weight, call["group"])
    magnitude = a.abs() @ w.abs().mT
    magnitude += 0 if bias is None else bias.double().abs()[:, None]
    slack = sum_roundoff(x.shape[-1]) * magnitude / (1 if out_scale is None else out_scale)
    yield Near(call["out"], reference.batched_linear(**call.without("out")), slack)


def batched_linear_call(
    fp8_type: Fp8Type,
    shape: Sequence[int] = (2, 3, 24, 128),
    dtype: torch.dtype = BF16,
    codes: torch.dtype | str = "fp8",
    group: int = 0,
    bias: torch.dtype | None = None,
    out_scale: float | None = None,
    out: torch.dtype | None = None,
    x_order: Sequence[int] = (0, 1, 2),
    weight_order: Sequence[int] = (0, 1, 2),
    out_order: Sequence[int] = (0, 1, 2),
) -> Call:
    """`shape` is (B, M, N, K). An order lists a tensor's axes from the slowest in memory to the fastest.

    With `codes` of "none" the weight has x's type.
    """
    batch, m, n, k = shape
    weight_type = dtype if codes == "none" else code_type(fp8_type, codes)
    weight: Quantized | Tensor
    x = _stored(uneven((batch, m, k)).to(dtype), x_order)
    if weight_type == dtype:
        weight = _stored((0.02 * torch.randn(batch, n, k)).to(dtype), weight_order)
    elif weight_type == FP4:
        scales = torch.randint(118, 123, (batch, n, -(-k // 32)), dtype=torch.uint8)
        stored = _stored(bits(_codes((batch, n, k // 2), FP4)), weight_order)
        weight = Quantized(stored.view(FP4), _stored(scales, weight_order).view(E8M0))
    else:
        weight = Quantized(_stored(_codes((batch, n, k), weight_type), weight_order), scalar(3e-4))
    b = _stored(torch.randn(batch, n).to(bias), (1, 0) if weight_order[0] else (0, 1)) if bias else None
    result = _stored(poisoned((batch, m, n), out or dtype), out_order)
    scale = scalar(out_scale) if out_scale else None
    call = Call(tenon.batched_linear, x, weight, b, group=group, out_scale=scale, out=result)
    return call.expect_later(_batched_expectations)
