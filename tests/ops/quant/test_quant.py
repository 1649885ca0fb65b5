"""The quantisers against the reference. Unfused, every code and scale must be exactly the reference's."""

import math

import pytest
import torch

import tenon
from tenon import Quantized, Scheme, reference
from tenon._testing.call import Call
from tenon._testing.judge import Between, Near
from tenon._testing.memory import BF16, FP16, FP32, Mirror, filled, placed, poisoned, scalar
from tenon._testing.quant import (
    activation_quantize_call,
    code_type,
    convert_call,
    norm_quantize_call,
    quantize_call,
    shuffle_scales_call,
    uneven,
)
from tenon.reference._numbers import bits
from tenon.reference._quant import FP4, LARGEST_CODE, decode
from tests.support.cases import case, check_each, large

INT8, FN, FNUZ = torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz
CODES = ("fp8", "other", INT8, FP4)
FP4_RULES = ("round_up", "round_down", "ceil", "even", "nearest")

# What each of the three quantisers must do
SCHEMES = [
    *(case(codes=codes, shape=(3, 200), static=0.03) for codes in CODES),
    *(case(codes=codes, shape=(5, 576)) for codes in CODES),
    *(case(codes=codes, shape=(3, 384), group=128, by_column=codes == "fp8") for codes in CODES),
    *(case(codes=codes, shape=(3, 96), group=32, rule="round_up") for codes in CODES[:3]),
    *(case(codes=FP4, shape=(3, 112), group=32, rule=rule) for rule in FP4_RULES),
    *(case(shape=(3, 601), group=group, by_column=group < 64) for group in (8, 16, 32, 64, 128, 256)),
    case(shape=(3, 72), rule="round_up"),
    case(shape=(67, 40), codes=FP4, group=8, rule="even", by_column=True),
    *(case(shape=(2, width), codes=INT8) for width in (1, 7, 13, 2049)),
    case(shape=(3, 2), codes=FP4, group=32, rule="even"),
    case(shape=(3, 70), codes=FP4, group=32, rule="even"),
    # Too long to be held in registers
    case(shape=(2, 16384)),
    case(shape=(2, 16392), codes=INT8),
    case(shape=(1, 40001)),
    case(shape=(2, 17000), group=128, by_column=True),
    case(shape=(1, 16450), codes=FP4, group=32, rule="round_up"),
    case(shape=(1, 16400), static=0.1),
    large(shape=(4099, 7168), group=128, by_column=True),
    large(shape=(300, 53248), codes=INT8),
    large(shape=(70000, 128)),
]

VIEWS = [
    case(shape=(3, 128), dtype=FP16),
    *(case(shape=(3, width), dtype=FP32, group=64) for width in (128, 132)),
    case(shape=(3, 128), pad=16, group=32),
    case(shape=(3, 128), pad=3, codes=INT8),
    case(shape=(3, 256), offset=1, group=128, by_column=True, dtype=FP16),
    case(shape=(3, 64), offset=1, pad=1, codes=FP4, group=32, rule="even"),
    case(shape=(3, 64), offset=4, pad=4, static=0.5),
]

UNFUSED = [
    *(case(codes=codes, shape=(5, 202), group="tensor") for codes in CODES),
    case(shape=(300, 136), group="tensor", pad=8),
    case(shape=(2, 20001), group="tensor", dtype=FP32, offset=1),
    *(case(shape=(7, 72), live=(2, 2), group=group) for group in ("tensor", "token", 32)),
    *(case(shape=(4, 72), live=(count, 1), group="tensor") for count in (-3, 0)),
    case(shape=(4, 72), live=(0, 3)),
    case(shape=(4, 72), live=(2**31 - 1, 4), codes=INT8),
    case(shape=(4, 72), live=(3, 1), static=0.25),
    large(shape=(4099, 8192), group="tensor"),
]

NORMS = [
    case(norm={"add": True}, normed=True, group=32),
    case(norm={"add": True, "in_place": True}, shape=(3, 520)),
    case(norm={"add": True, "in_place": True}, shape=(2, 16500), codes=INT8),
    case(norm={"add": True, "in_place": "crossed"}, shape=(2, 16500), normed=True),
    case(norm={"in_place": True}, shape=(2, 16500), normed=True, group=128),
    case(norm={"add": True, "round_steps": True}, shape=(3, 576), normed=True, codes=INT8),
    case(norm={"weight_offset": 1.0, "dtype": FP16}, second=24),
    case(norm={"dtype": FP32}, shape=(3, 128)),
    case(norm={"weight": False, "dtype": FP32, "eps": 0.5}, shape=(3, 132), second=7),
    case(norm={"add": True, "pad": 3, "offset": 1}, shape=(3, 256), normed=True, group=128, second=40),
    case(shape=(3, 1536), second=512, sliced=True, group=128, by_column=True),
    case(shape=(3, 1536), second=512, sliced=True, codes=None, normed=True),
    case(shape=(3, 100), second=36, sliced=True, norm={"add": True}),
    case(shape=(2, 64), second=16400, norm={"in_place": True}, normed=True),
    *(case(shape=(rows, 64), second=1000, group=32, norm={"add": True}) for rows in (2, 140)),
    case(shape=(3, 8200), second=512, group=128),
    large(shape=(4099, 1536), second=512, sliced=True, group=128, norm={"add": True}),
]

SHUFFLED_SCALES = [
    case(shape=(1, 1)),
    case(shape=(70, 19), pad=3),
    case(shape=(40, 9), padded=(256, 24), dtype=torch.uint8),
    case(shape=(192, 12), interleaved_rows=96),
    case(shape=(128, 16), interleaved_rows=64, pad=1),
]

CONVERSIONS = [case(), case(dtype=FNUZ), case(shape=(37, 59), offset=3)]

ACTIVATIONS = [
    case(shape=(3, 200), group=128, options={"activation": "gelu"}),
    case(shape=(3, 200), group=128, options={"activation": "gelu_tanh"}),
    case(shape=(3, 200), group=128, options={"activation": "silu", "limit": 2.0}),
    case(shape=(3, 200), group=128, options={"activation": "swiglu", "limit": 7.0}),
    case(shape=(3, 200), group=128, options={"activation": "situ", "beta": 4.0, "linear_beta": 25.0}),
]

test_quantize = check_each(quantize_call, SCHEMES + VIEWS + UNFUSED)
test_rms_norm_quantize = check_each(norm_quantize_call, SCHEMES + NORMS)
test_gated_activation_quantize = check_each(activation_quantize_call, SCHEMES + VIEWS)
test_every_activation_is_quantised = check_each(activation_quantize_call, ACTIVATIONS)
test_every_code_converts_to_the_other_flavour = check_each(convert_call, CONVERSIONS)
test_shuffle_scales = check_each(shuffle_scales_call, SHUFFLED_SCALES)


def with_neighbours(x):
    """Rows of the fp32 numbers just below x, x itself, and those just above."""
    x = x.float()
    return torch.stack([x.nextafter(torch.zeros(())), x, x.nextafter(2 * x)])


@pytest.mark.parametrize("codes", CODES, ids=str)
def test_every_tie_rounds_to_even_and_the_ends_saturate(target, codes):
    every_byte = torch.arange(256, dtype=torch.uint8).view(code_type(target.fp8_type, codes))
    levels = decode(every_byte).nan_to_num(0).unique()
    ends = torch.tensor([1.04, 1.1, 1e30, math.inf]) * levels[-1]
    x = with_neighbours(torch.cat([levels, (levels[1:] + levels[:-1]) / 2, ends, -ends]) / 4)
    target.check(quantize_call(target.fp8_type, values=x.repeat(1, 2), dtype=FP32, codes=codes, static=0.25))


@pytest.mark.parametrize(
    ("codes", "rule"),
    [
        *((codes, rule) for codes in CODES[:3] for rule in ("exact", "round_up")),
        *((FP4, r) for r in FP4_RULES),
    ],
    ids=str,
)
def test_a_scale_rule_at_its_thresholds(target, codes, rule):
    significands = torch.tensor([1, 1.5, 1.75, 1.875, 127 / 64])
    powers = torch.tensor([2.0**e for e in (-126, -124, -119, -34, 0, 3, 126)])
    amax = with_neighbours(torch.outer(powers, significands).flatten())
    x = (amax[..., None] * torch.tensor([0.3, -0.6, 0, -1, 0.11, 0.9, -0.05, 0.5])).flatten(1)
    target.check(quantize_call(target.fp8_type, values=x, dtype=FP32, codes=codes, group=8, rule=rule))


@pytest.mark.parametrize("group", ["tensor", "token", 32])
@pytest.mark.parametrize("codes", CODES, ids=str)
def test_nan_and_infinity_reach_no_other_row_or_group(target, codes, group):
    x = uneven((6, 72))
    x[0, ::5] = x[1] = x[2, 32:] = math.nan
    x[3, 3], x[4, 70] = math.inf, -math.inf
    call = quantize_call(target.fp8_type, values=x, codes=codes, group=group).settled()
    bits(call["out"].codes).fill_(0x11)  # Poison would pass for NaN.
    bits(call["out"].scales).fill_(0x11)
    target.check(call)


@pytest.mark.parametrize(("codes", "rule"), [("fp8", "exact"), (INT8, "exact"), (FP4, "even")], ids=str)
def test_zeros_have_a_finite_scale_and_infinity_has_nan(target, codes, rule):
    x = uneven((3, 64))
    x[0], x[1, 3], x[2, 40] = 0, math.inf, -math.inf
    call = quantize_call(target.fp8_type, values=x, codes=codes, group=32, rule=rule)
    assert call.expectations[1].low.log().isfinite().tolist() == [[True, True], [False, True], [True, False]]
    bits(call["out"].scales).fill_(0x11)
    target.check(call)


@pytest.mark.parametrize("codes", CODES[:3], ids=str)
def test_a_zero_row_beside_large_padding(target, codes):
    x = filled((2, 16), 1e4)[:, :13]
    x[0], x[1] = 0, 1
    dtype = code_type(target.fp8_type, codes)
    out, largest = Quantized(poisoned((2, 13), dtype), poisoned((2, 1), FP32)), LARGEST_CODE[dtype]
    expected = torch.tensor([[0], [largest]])
    call = Call(tenon.quantize, x, Scheme(dtype), out=out).expect(Between(out.codes, expected, expected))
    target.check(call.expect(Between(out.scales[0], 1e-13, 1e-12), Near(out.scales[1], 1 / largest)))


def test_a_padding_row_leaves_the_scale_of_the_tensor_alone(target):
    x = placed(torch.tensor([1, 1, 1, 0])[:, None].expand(4, 128), BF16)
    out, largest = Quantized(poisoned((4, 128), target.fp8), poisoned((1,), FP32)), LARGEST_CODE[target.fp8]
    call = Call(tenon.quantize, x, Scheme(target.fp8, "tensor"), out=out)
    target.check(call.expect(Near(out.codes, x.double() * largest), Near(out.scales, 1 / largest)))


@pytest.mark.parametrize("codes", ["fp8", "other"])
def test_a_static_scale_saturates(target, codes):
    dtype = code_type(target.fp8_type, codes)
    scheme = Scheme(dtype, "tensor", static_scale=scalar(1))
    out = Quantized(poisoned((1, 16), dtype), scheme.static_scale)
    call = Call(tenon.quantize, filled((1, 16), 1000), scheme, out=out)
    target.check(call.expect(Near(out.codes, {FN: 448.0, FNUZ: 240.0}[dtype])))


def test_a_converted_weight_keeps_its_values(target):
    stored = torch.tensor([[0x38, 0x80, 0x7E, 0xB8]], dtype=torch.uint8)
    weight = Mirror(target.device)(Quantized(stored.view(FN), scalar(1)))
    with target.force():
        converted = tenon.convert_fp8(weight, FNUZ)
        back = tenon.convert_fp8(converted, FN)
    assert (bits(converted.codes).tolist(), converted.scales.item()) == ([[0x38, 0x00, 0x7E, 0xB8]], 2)
    for form in (converted, back):
        assert reference.dequantize(form).tolist() == [[1, 0, 448, -1]]


def test_a_code_that_cannot_be_converted_is_refused(target):
    weight = Mirror(target.device)(Quantized(filled((1, 4), -240, FNUZ), scalar(1)))
    with target.force(), pytest.raises(ValueError, match=r"^convert_fp8: codes holds 240 or -240, expected"):
        tenon.convert_fp8(weight, FN)


def test_scales_are_allocated_in_either_order(target):
    x = torch.ones(3, 200, dtype=BF16, device=target.device)
    with target.force():
        scales = [tenon.quantize(x, Scheme(INT8, 128, column_major=flag)).scales for flag in (False, True)]
    assert [(s.shape, s.stride()) for s in scales] == [((3, 2), (2, 1)), ((3, 2), (1, 3))]
