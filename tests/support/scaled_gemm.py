"""Builds calls of the quantised products."""

import torch

import tenon
from tenon import Quantized, reference
from tenon.reference._gemm import as_quantized
from tenon.reference._numbers import bits, narrow
from tenon.reference._quant import E8M0, FP4
from tests.support.calls import Call
from tests.support.cases import BF16, FP32
from tests.support.judge import ROUNDOFF, Near, sum_roundoff
from tests.support.memory import normal, placed, poisoned, scalar
from tests.support.quant import code_type, uneven

BLOCK = 128


def _codes(shape, dtype):
    if dtype in (torch.int8, FP4):
        return torch.randint(256, shape, dtype=torch.uint8).view(dtype)
    return narrow(torch.randn(shape) * 80, dtype)


def _scales(shape, size, by_column):
    """Numbers near `size` that differ by up to a factor of 4."""
    values = size * 2.0 ** (2 * torch.rand(shape) - 1)
    return placed(values.T, pad=1).T if by_column and len(shape) == 2 else placed(values)


def short_sum_slack(x, weight):
    """Hopper's fp8 wgmma keeps about 14 bits until each 128 columns are promoted to fp32.

    It cuts every term at 2^-13 of the largest. Over a block that comes to less than 2^-9 of the sum of their
    magnitudes, and the errors of different blocks are independent.
    """
    blocks = zip(x.abs().split(BLOCK, 1), weight.abs().split(BLOCK, 1), strict=True)
    return 2.0**-9 * sum((a @ b.T).square() for a, b in blocks).sqrt()


def scaled_linear_call(
    fp8_type,
    m=3,
    n=32,
    k=64,
    codes="fp8",
    scales="rows",
    by_column=False,
    shuffled=False,
    weight_k=0,
    bias=None,
    out=BF16,
    pad=0,
    offset=0,
    out_pad=0,
):
    """`scales` is "block", or what has a column of them: "rows" (both operands), "x", "weight" or "none".

    `bias` and `out` are types. A shuffled weight has `weight_k` columns, with poison past k.
    """
    dtype, blocks = code_type(fp8_type, codes), -(-k // BLOCK)
    x_shape, weight_shape = {
        "block": [(m, blocks), (-(-n // BLOCK), blocks)],
        "rows": [(m, 1), (n, 1)],
        "x": [(m, 1), (1,)],
        "weight": [(1, 1), (n, 1)],
        "none": [(1,), (1,)],
    }[scales]
    x = Quantized(placed(_codes((m, k), dtype), pad=pad, offset=offset), _scales(x_shape, 1 / 80, by_column))
    weight = Quantized(
        placed(_codes((n, k), dtype), pad=2 * pad, offset=offset),
        _scales(weight_shape, max(k, 1) ** -0.5 / 80, by_column),
    )
    b = normal((n,), bias, offset=out_pad % 2) if bias else None
    result = poisoned((m, n), out, pad=out_pad, offset=out_pad % 2)

    a, w = reference.dequantize(x), reference.dequantize(weight)
    value = reference.linear(a, w, b)
    magnitude = reference.linear(a.abs(), w.abs(), b.abs() if bias else None)
    slack = sum_roundoff(k) * magnitude
    if dtype == torch.int8:  # The sum is exact, which leaves the scales, the bias and float64's own sum.
        slack = 6 * ROUNDOFF * (value.abs() + (b.double().abs() if bias else 0)) + 2.0**-29 * slack
    if shuffled:
        whole = poisoned((n, weight_k or k), dtype)
        bits(whole)[:, :k] = bits(weight.codes)
        weight = weight._replace(codes=placed(reference.shuffle_weight(whole), offset=offset))
    call = Call(tenon.scaled_linear, x, weight, b, layout="shuffled" if shuffled else "plain", out=result)
    if dtype != torch.int8 and k > 0:
        call.on_hopper = lambda: [Near(result, value, slack + short_sum_slack(a, w))]
    return call.expect(Near(result, value, slack))


def _stored(values, order):
    """The same tensor, with its axes stored in this order."""
    return placed(values.permute(order)).permute([order.index(axis) for axis in range(len(order))])


def batched_linear_call(
    fp8_type,
    shape=(2, 3, 24, 128),
    dtype=BF16,
    codes="fp8",
    group=0,
    bias=None,
    out_scale=None,
    out=None,
    x_order=(0, 1, 2),
    weight_order=(0, 1, 2),
    out_order=(0, 1, 2),
):
    """`shape` is (B, M, N, K). An order lists a tensor's axes from the slowest in memory to the fastest."""
    batch, m, n, k = shape
    weight_type = code_type(fp8_type, codes)
    x = _stored(uneven((batch, m, k)).to(dtype), x_order)
    if weight_type == FP4:
        scales = torch.randint(118, 123, (batch, n, -(-k // 32)), dtype=torch.uint8)
        stored = _stored(bits(_codes((batch, n, k // 2), FP4)), weight_order)
        weight = Quantized(stored.view(FP4), _stored(scales, weight_order).view(E8M0))
    else:
        weight = Quantized(_stored(_codes((batch, n, k), weight_type), weight_order), scalar(3e-4))
    b = _stored(torch.randn(batch, n).to(bias), (1, 0) if weight_order[0] else (0, 1)) if bias else None
    result = _stored(poisoned((batch, m, n), out or dtype), out_order)

    options = {"group": group, "out_scale": scalar(out_scale) if out_scale else None}
    magnitude = as_quantized(x, weight_type, group).abs() @ reference.dequantize(weight).abs().mT
    magnitude = (magnitude + (b.to(FP32).abs()[:, None] if bias else 0)) / (out_scale or 1)
    value = reference.batched_linear(x, weight, b, **options)
    call = Call(tenon.batched_linear, x, weight, b, out=result, **options)
    return call.expect(Near(result, value, sum_roundoff(k) * magnitude))
