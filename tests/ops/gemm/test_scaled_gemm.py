"""The quantised products against the float64 product of their dequantised inputs, element by element."""

import math
import re

import pytest
import torch

import tenon
from tenon import Quantized
from tenon._testing.call import Call
from tenon._testing.gemm import batched_linear_call, scaled_linear_call
from tenon._testing.judge import Anything, Near
from tenon._testing.memory import BF16, FP16, FP32, filled, placed, poisoned, scalar
from tenon.reference._numbers import bits
from tenon.reference._quant import FP4, decode
from tests.support.cases import case, check_each, large, with_each
from tests.support.errors import refuses

INT8 = torch.int8
ROW_COUNTS = (1, 8, 9, 17, 33, 64, 65, 129, 300)

SCHEMES = [{"codes": INT8}, {"codes": "fp8"}, {"scales": "block"}]
LONG_ROWS = case(m=2, n=16, k=53248, out=FP32)

# Each runs in all three schemes.
SHAPES = [
    *(case(m=m, n=136, k=272, bias=BF16 if m % 2 else None, by_column=m % 3 == 0) for m in ROW_COUNTS),
    *(case(m=m, n=144, k=144, shuffled=True, by_column=m > 16) for m in (1, 16, 32, 100, 130)),
    # Either side of the tile widths, and of a step along K
    *(case(m=m, n=n, k=k) for m, n, k in [(3, 63, 112), (128, 128, 128), (127, 257, 16), (2, 385, 256)]),
    # Whole and partial tiles of the portable kernel's medium and large shapes, on a wave model's few units
    case(m=380, n=624, k=336, shuffled=True, by_column=True),
    case(m=500, n=1270, k=400, bias=BF16),
    # Long enough to be split, and to wrap a pipeline's stages
    case(m=4, n=17, k=4112, bias=FP16, out=FP16),
    case(m=16, n=32, k=2064, shuffled=True, bias=FP32, out=FP32),
    case(m=40, n=130, k=1040, out_pad=1, by_column=True),
    case(m=130, n=48, k=1296, shuffled=True, out=FP32),
    # A shuffled weight with more columns than x
    case(m=5, n=48, k=208, weight_k=256, shuffled=True),
    case(m=70, n=48, k=144, weight_k=384, shuffled=True),
    case(m=5, n=32, k=131, weight_k=144, shuffled=True),
    # No 16-byte loads
    case(m=1, n=1, k=1),
    case(m=5, n=19, k=7, bias=BF16),
    case(m=2, n=33, k=1027),
    case(m=70, n=130, k=200),
    case(m=9, n=40, k=256, pad=3),
    case(m=70, n=40, k=256, offset=1),
    case(m=9, n=48, k=256, offset=8, shuffled=True),
    # Views and types
    case(m=9, n=40, k=144, pad=16, out_pad=8, out=FP16),
    case(m=140, n=72, k=144, pad=48, out_pad=16, out=FP16, bias=FP32),
    case(m=140, n=67, k=144, out_pad=3, out=FP32, bias=BF16),
    case(m=3, n=20, k=0, bias=BF16),
    *(case(m=m, n=16, k=0, weight_k=16, shuffled=True, bias=BF16, offset=1) for m in (9, 21, 50)),
    large(m=1, n=7168, k=2048),
    large(m=16, n=2112, k=7168, by_column=True),
    large(m=32, n=24576, k=1536, shuffled=True),
    large(m=64, n=4096, k=12288, bias=BF16),
    large(m=4, n=2048, k=53248, out=FP32),
    large(m=300, n=1024, k=53248, out=FP32),
    large(m=4096, n=2112, k=7168, by_column=True),
    large(m=4096, n=7168, k=2048, shuffled=True, bias=FP16, out=FP16),
    large(m=4097, n=4099, k=1040, bias=FP32, out=FP32),
    large(m=4096, n=7167, k=2048),
    large(m=4093, n=2111, k=128, out=FP16),
    large(m=2000, n=3000, k=1001),
    large(m=70, n=9000, k=4099, bias=BF16),  # The weight is realigned in several slabs.
]

SCALES = [
    # More tiles than Hopper has multiprocessors
    case(m=3, n=17008, k=16, shuffled=True, codes=INT8),
    case(m=129, n=8456, k=16, bias=BF16, scales="block"),
    case(m=129, n=11632, k=144, shuffled=True, scales="block"),
    *(case(m=19, n=n, k=16, scales="block") for n in (17007, 23249)),
    case(m=3, n=23296, k=16, bias=BF16),
    *(
        case(m=m, n=40, k=144, codes=codes, scales=scales)
        for m, codes in [(5, INT8), (5, "fp8"), (70, INT8), (70, "fp8")]
        for scales in ("x", "weight", "none")
    ),
    *(case(m=m, n=136, k=272, codes="other", scales=s) for m in (1, 70) for s in ("rows", "block")),
]

SWAPPED, TRANSPOSED = (1, 0, 2), (0, 2, 1)

BATCHED = [
    # MLA's W_UK and W_UV, with tokens before heads
    case(shape=(2, 3, 512, 128), x_order=SWAPPED, out_order=SWAPPED),
    case(shape=(2, 17, 128, 512), x_order=SWAPPED, out_order=SWAPPED, weight_order=TRANSPOSED),
    case(shape=(3, 1, 1, 2)),
    case(shape=(2, 70, 67, 202), bias=BF16, out_scale=0.3, dtype=FP16),
    case(shape=(3, 5, 24, 160), x_order=(2, 1, 0), weight_order=(1, 2, 0), bias=FP32, out=FP32),
    case(shape=(1, 2, 9, 4200), out=FP16),
    large(shape=(16, 300, 512, 128), x_order=SWAPPED, out_order=SWAPPED),
    large(shape=(128, 33, 128, 512), weight_order=TRANSPOSED, bias=BF16),
]

# Whole and partial tiles, with one step along K for each wave, several, and more than a wave loads at once
ALIGNED = [
    case(shape=(2, 3, 72, 104), x_order=SWAPPED, out_order=SWAPPED),
    case(shape=(3, 19, 40, 128), dtype=FP16, bias=FP32),
    case(shape=(2, 17, 64, 512), out_scale=0.3, out=FP32),
    case(shape=(1, 2, 8, 1096), dtype=FP16, bias=BF16),
]
WEIGHT_ORDERS = [{"codes": "none"}, {"codes": "none", "weight_order": TRANSPOSED}]

OTHER_GROUPS = [case(shape=(2, 3, 24, k), codes="other", group=g) for k in (601, 616) for g in (32, 96, 512)]

too_long = pytest.mark.only_on("cpu", "gpu", reason="a wave model takes too long over this K")

test_scaled_linear = check_each(scaled_linear_call, with_each(SHAPES, SCHEMES))
test_forms_of_scale = check_each(scaled_linear_call, SCALES)
test_batched_linear = check_each(
    batched_linear_call, with_each(BATCHED, [{"codes": c} for c in ("fp8", FP4, "none")])
)
test_16_bit_batches = check_each(batched_linear_call, with_each(ALIGNED, WEIGHT_ORDERS))
test_batched_linear_in_other_groups = check_each(batched_linear_call, OTHER_GROUPS)
test_very_long_rows = too_long(check_each(scaled_linear_call, with_each([LONG_ROWS], SCHEMES)))


@pytest.mark.parametrize("m", [5, 70])
def test_nan_stays_in_its_row(target, m):
    call = scaled_linear_call(target.fp8_type, m=m, n=24, k=144, scales="block")
    x, out = call["x"], call["out"]
    for tensor in (x.codes, call["weight"].codes):
        tensor.copy_(tensor.float().sign())  # So that even 14 bits hold every sum
    value = tenon.reference.scaled_linear(x, call["weight"])[::2]
    bits(x.codes)[1::2] = bits(poisoned((1,), x.codes.dtype))
    x.scales[1::2] = math.nan
    target.check(call.but().expect(Near(out[::2], value, 1e-9), Anything(out[1::2])))


@pytest.mark.parametrize("m", [1, 70])
def test_every_code_is_read_exactly(target, m):
    """One operand holds each code once, and the other picks it out."""
    for dtype in {target.fp8_type(), target.fp8_type(other=True), INT8}:
        every = torch.arange(256, dtype=torch.uint8)
        every = every.masked_fill(decode(every.view(dtype)).isnan(), 0)
        codes = Quantized(placed(every.diag().view(dtype)), scalar(1))
        ones = Quantized(filled((m, 256), 1, dtype), scalar(1))
        values = decode(every.view(dtype)).expand(m, 256)
        for x, weight, expected in [(ones, codes, values), (codes, ones, values.T)]:
            call = Call(tenon.scaled_linear, x, weight, out=poisoned(expected.shape, FP32))
            target.check(call.expect(Near(call["out"], expected)))


@too_long
def test_the_largest_int8_sum_is_exact(target):
    k = 2**17 - 16
    x, weight = (Quantized(filled((rows, k), -128, INT8), scalar(1)) for rows in (2, 16))
    x.codes[1, k // 2 :], x.codes[1, : k // 2], x.codes[1, 0] = -127, 127, 126
    call = Call(tenon.scaled_linear, x, weight, out=poisoned((2, 16), FP32))
    target.check(call.expect(Near(call["out"], torch.tensor([[k * 2**14], [128]]))))


@pytest.mark.parametrize("m", [1, 8, 63, 65])
def test_each_row_has_its_own_scale_at_the_edge_of_a_tile(target, m):
    rows, columns = torch.arange(1.0, m + 1)[:, None], 2.0 ** torch.arange(5)[:, None]
    x = Quantized(filled((m, 256), 1, target.fp8), placed(rows.expand(m, 2)))
    weight = Quantized(filled((576, 256), 1, target.fp8), placed(columns.expand(5, 2)))
    call = Call(tenon.scaled_linear, x, weight, out=poisoned((m, 576), BF16))
    target.check(call.expect(Near(call["out"], 256 * rows * columns.repeat_interleave(128)[:576])))


@pytest.mark.parametrize(("m", "k"), [(4, 53248), (65, 20480)])
@too_long
def test_a_long_fp8_sum_is_promoted(target, m, k):
    """An accumulator of 14 bits would stall at 16,384, and a lost split would fall short."""
    x, weight = (Quantized(filled((rows, k), 1, target.fp8), scalar(1)) for rows in (m, 16))
    call = Call(tenon.scaled_linear, x, weight, out=poisoned((m, 16), FP32))
    target.check(call.expect(Near(call["out"], float(k))))


@pytest.mark.large
@pytest.mark.parametrize(("n", "k"), [(7168, 5120), (5120, 17408)])
def test_shapes_that_no_table_lists(target, n, k):
    for m in (1, 17, 383, 384, 600, 4097):
        target.check(scaled_linear_call(target.fp8_type, m, n, k, scales="block"))


@pytest.mark.once_per_device
@pytest.mark.parametrize(
    ("codes", "x_shape", "weight_shape", "complaint"),
    [
        ("fp8", (3,), (256, 1), "x_scale has shape [3]"),
        ("fp8", (3, 1), (1, 256), "weight_scale has shape [1, 256]"),
        ("fp8", (4, 3), (2, 4), "x_scale has shape [4, 3]"),
        ("fp8", (3, 4), (4, 2), "weight_scale has shape [4, 2]"),
        ("fp8", (3, 4), (256, 4), "weight_scale has shape [256, 4]"),
        ("fp8", (3, 4), (256, 1), "weight_scale has shape [256, 1]"),
        ("fp8", (3, 1), (2, 4), "weight_scale has shape [2, 4]"),
        (torch.int8, (3, 4), (2, 4), "x_scale has shape [3, 4]"),
    ],
    ids=str,
)
def test_scales_of_the_wrong_shape(target, codes, x_shape, weight_shape, complaint):
    call = scaled_linear_call(target.fp8_type, 3, 256, 512, codes)
    call = call.with_field("x.scales", filled(x_shape, 1, FP32))
    call = call.with_field("weight.scales", filled(weight_shape, 1, FP32))
    refuses(target, call, re.escape(complaint))
