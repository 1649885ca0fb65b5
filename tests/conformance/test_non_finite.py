"""NaN or infinity that is quantised reaches its own token's product, and no other's."""

import math

import pytest
import torch

import tenon
from tenon import Experts, Quantized, Scheme, reference
from tenon._testing.attention import paged_call
from tenon._testing.call import Call
from tenon._testing.judge import Between
from tenon._testing.memory import BF16, FP16, FP32, filled, int32, scalar
from tenon._testing.quant import code_type
from tenon.reference._quant import FP4

INT8 = torch.int8
BAD = (math.nan, math.inf, -math.inf)


def spoiled_ones(shape, dtype=FP16):
    """The first rows have one bad element each."""
    x = filled(shape, 1, dtype)
    for row, value in enumerate(BAD):
        x[row, 5 * row + 1] = value
    return x


def expect_rows(call, value, lost=3):
    """The first rows are NaN, and the others `value`."""
    expected = torch.full(call["out"].shape, float(value), dtype=torch.float64)
    expected[..., :lost, :] = math.nan
    return call.expect(Between(call["out"], expected, expected))


@pytest.mark.parametrize("operator", ["quantize", "rms_norm_quantize", "gated_activation_quantize"])
@pytest.mark.parametrize(("codes", "group"), [("fp8", "token"), ("fp8", 128), (INT8, "token")], ids=str)
def test_a_product_of_quantised_rows(target, operator, codes, group):
    scheme, x = Scheme(code_type(target.fp8_type, codes), group), spoiled_ones((5, 32)).to(target.device)
    options = {"weight": None} if operator == "rms_norm_quantize" else {}
    with target.force():
        rows = getattr(tenon, operator)(x, scheme=scheme, **options)
        ones = Quantized(x.new_ones(16, rows.codes.shape[1]).to(scheme.dtype), x.new_ones(1, 1, dtype=FP32))
        out = tenon.scaled_linear(rows, ones)
    assert out[:3].isnan().all() and (out[3:] > 0).all() and out[3:].isfinite().all()


@pytest.mark.parametrize("codes", ["fp8", INT8], ids=str)
def test_a_scale_for_the_tensor_is_of_its_finite_values(target, codes):
    dtype = code_type(target.fp8_type, codes)
    with target.force():
        x = tenon.quantize(spoiled_ones((5, 16)).to(target.device), Scheme(dtype, "tensor"))
    x = Quantized(x.codes.cpu(), x.scales.cpu())
    call = Call(
        tenon.scaled_linear, x, Quantized(filled((16, 16), 1, dtype), scalar(1)), out=filled((5, 16), 7)
    )
    for kernel in target.candidates(call):
        out = target.run(call, kernel).fetch(call["out"])
        assert (out[3:] == 16).all(), kernel
        assert dtype == INT8 or out[:3].isnan().all(), kernel


@pytest.mark.parametrize("codes", ["fp8", FP4], ids=str)
def test_batched_linear(target, codes):
    scheme = Scheme(FP4, 32, "even") if codes == FP4 else Scheme(target.fp8, "tensor")
    weight, scales = reference.quantize(torch.ones(16, 64), scheme)
    weight = Quantized(weight[None], scales[None] if codes == FP4 else scales)
    call = Call(tenon.batched_linear, spoiled_ones((5, 64))[None], weight, out=filled((1, 5, 16), 7, FP16))
    target.check(expect_rows(call, 64))


@pytest.mark.parametrize(
    ("scheme", "codes", "static"),
    [
        *((s, c, False) for s in ("tensor", "token") for c in ("fp8", INT8)),
        *(("tensor", c, True) for c in ("fp8", INT8)),
        ("block", "fp8", False),
    ],
    ids=str,
)
def test_moe(target, scheme, codes, static):
    """Every gate is 32 and every up 1, so h is 32 and y is 4. A static scale saturates infinity."""
    dtype, size = code_type(target.fp8_type, codes), 128
    w1 = filled((1, 2 * size, size), 1, dtype)
    w1[:, :size] = filled((1, size, size), 32, dtype)
    w2 = Experts(filled((1, size, size), 1, dtype), filled((1, 1, 1), 2**-10, FP32))
    w1 = Experts(w1, filled((1, 2 if scheme == "block" else 1, 1), 2**-7, FP32))
    x, largest = spoiled_ones((5, size), BF16), 127 if dtype == INT8 else torch.finfo(dtype).max
    scales = {"x_scale": scalar(1 / largest), "h_scale": scalar(32 / largest)} if static else {}
    inputs = (x.abs(), filled((5, 1), 1, FP32), int32([[0]] * 5), w1, w2)
    call = Call(tenon.moe, *inputs, scheme=scheme, out=filled((5, size), 7), **scales)
    target.check(expect_rows(call, 4, lost=1 if static else 3))
    expected = call.expectations[0].low
    torch.testing.assert_close(reference.moe(*inputs, scheme=scheme, **scales), expected, equal_nan=True)


@pytest.mark.parametrize("side", ["k", "v"])
@pytest.mark.parametrize("scales", ["scalar", "token"])
def test_a_cached_nan_reaches_its_own_sequence(target, scales, side):
    call = paged_call(target.fp8_type, kv_lens=(5, 40), heads=(2, 1), fp8=True, scales=scales, lse=False)
    call["out"].fill_(7)  # Poison would pass for NaN.
    token = {"k": torch.ones(1, 1, 64), "v": torch.ones(1, 1, 64)}
    token[side][..., 3] = math.nan
    reference.write_cache(**token, cache=call["cache"], slots=16 * call["block_table"][0, :1].long())
    for kernel in target.candidates(call):
        out = target.run(call, kernel).fetch(call["out"])
        assert out[0, :, 3].isnan().all() and out[1].isfinite().all(), kernel
