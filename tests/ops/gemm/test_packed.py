"""Linear layers with packed weights, and the packing itself."""

import math
import re

import pytest
import torch

import tenon
from tenon import Quantized, reference
from tenon._testing.call import Call
from tenon._testing.judge import Near
from tenon._testing.memory import BF16, FP16, FP32, filled, placed, poisoned
from tenon._testing.packed import packed_linear_call
from tenon.reference._quant import E8M0, FP4, decode
from tests.support.cases import case, check_each, in_types, large, with_each
from tests.support.errors import refuses

FORMATS = [
    {"format": "int4", "group": 32},
    {"format": "int4", "group": 128, "zeros": True},
    {"format": "mxfp4"},
    {"format": "nvfp4"},
    {"format": "int8", "group": 64, "zeros": True},
    {"format": "fp8", "group": 128},
]

test_every_format = check_each(
    packed_linear_call,
    [
        *in_types(with_each([case(m=3, n=40, k=352, out=FP32), case(m=20, n=24, k=160, out=FP32)], FORMATS)),
        *with_each([case(m=2, n=17, k=70, pad=1, offset=1, out_pad=3, bias=FP32)], FORMATS),
        *in_types(
            with_each([case(m=9, n=16, k=96, group=0)], [{"format": f} for f in ("int4", "int8", "fp8")])
        ),
        *in_types(
            [case(k=576, exact=False), case(format="int8", exact=False), case(format="fp8", exact=False)]
        ),
        case(m=1, n=1, k=1),
        case(m=(2, 3), group=64, zeros=True, bias=BF16),
        case(m=1, n=32, k=2080, group=1024),
        case(m=33, n=130, k=203, group=0, zeros=True, bias=FP16, out=FP16),
        case(m=70, n=48, k=288, format="fp8", other_fp8=True),
        *with_each([large(m=m, n=6144, k=4096) for m in (1, 16, 64, 300)], FORMATS),
    ],
)


def gives(target, x, weight, value):
    out = poisoned((len(x), weight.n), FP32)
    target.check(Call(tenon.packed_linear, x, weight.map(placed), out=out).expect(Near(out, value)))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "mxfp4", "nvfp4"])
def test_every_code_in_every_column(target, kind, dtype):
    """The identity picks the weights out. The plain codes are the oracle, so the layout is under test too."""
    n = 256 if kind in ("int8", "fp8") else 16
    codes = ((torch.arange(n)[:, None] + torch.arange(32)) % n).to(torch.uint8)
    scales, group = torch.full((n, 1), 0.25, dtype=dtype), 32
    if kind == "fp8":
        codes = codes.view(target.fp8).float().nan_to_num().to(target.fp8)
    elif kind.endswith("fp4"):
        codes, group = (codes[:, ::2] | codes[:, 1::2] << 4).view(FP4), None
        scales = scales.to(E8M0) if kind == "mxfp4" else scales.repeat(1, 2).to(torch.float8_e4m3fn)
    values = (decode(codes) - (n // 2 if kind.startswith("int") else 0)) / 4
    weight = tenon.pack_weight(codes, scales, format=kind, group=group)
    for rows in (slice(None), slice(13, 16)):
        gives(target, placed(torch.eye(32), dtype)[rows], weight, values.T[rows])


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_nvfp4_scale_is_exact(target, dtype):
    scales = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    scales = torch.stack([scales, torch.full_like(scales, 448)], 1).to(torch.float8_e4m3fn)
    codes = torch.full((256, 16), 0x71, dtype=torch.uint8)  # 0.5 and 6
    value = torch.tensor([[0.5], [6.0]]).double() * scales[:, 0].double()
    gives(target, placed(torch.eye(2, 32), dtype), tenon.pack_weight(codes, scales, format="nvfp4"), value)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_mxfp4_scales_far_outside_the_range_of_fp16(target, dtype):
    """A group of zeros has no say in its row's scale."""
    scales = torch.tensor([[30, 50, 127], [200, 220, 254], [127, 107, 0]], dtype=torch.uint8)
    codes = torch.full((3, 48), 0x31, dtype=torch.uint8).index_fill(1, torch.arange(32, 48), 0x80)
    x = placed(torch.eye(96)[::32], dtype)
    value = x.double() @ reference.dequantize(Quantized(codes.view(FP4), scales.view(E8M0))).T
    gives(target, x, tenon.pack_weight(codes, scales, format="mxfp4"), value)


def test_a_zero_point_is_the_true_one(target):
    """GPTQ's first format stores 7 for this one, and its second 8."""
    codes, scales = torch.full((1, 256), 9, dtype=torch.uint8), torch.tensor([[0.5, 1.0]], dtype=BF16)
    for zero, value in ((8, 192.0), (0, 9 * 192.0), (16, -7 * 192.0)):
        weight = tenon.pack_weight(codes, scales, torch.full((1, 2), zero), format="int4", group=128)
        gives(target, filled((1, 256), 1), weight, value)


@pytest.mark.parametrize("kind", ["int4", "fp8", "mxfp4", "nvfp4"])
def test_nan_in_a_weight_spoils_only_its_row(target, kind):
    plain = torch.ones(3, 64, dtype=BF16)
    plain[1, 40] = math.nan
    weight = tenon.quantize_weight(plain, kind, fp8_type=target.fp8)
    call = Call(tenon.packed_linear, filled((2, 64), 1), weight.map(placed), out=poisoned((2, 3), FP32))
    for kernel in target.candidates(call):
        assert target.run(call, kernel).fetch(call["out"]).isnan().tolist() == [[False, True, False]] * 2


@pytest.mark.once_per_device
def test_codes_at_an_odd_address_are_refused(target):
    call = packed_linear_call(target.fp8_type)
    moved = placed(call["weight"].codes, offset=8)
    refuses(target, call.with_field("weight.codes", moved), "weight.codes has a misaligned pointer")


@pytest.mark.parametrize("shape", [(19, 70), (3, 16, 64)])
@pytest.mark.parametrize("group", [0, 32])
def test_packing_keeps_every_value(shape, group):
    codes = torch.randint(-128, 128, shape, dtype=torch.int8)
    scales = torch.rand(*shape[:-1], -(-shape[-1] // group) if group else 1).to(FP16)
    zeros, rows = torch.randint(-128, 128, scales.shape), 2.0 ** torch.randint(-3, 3, shape[:-1])
    weight = tenon.pack_weight(codes, scales, zeros, format="int8", group=group, row_scales=rows)
    column = torch.arange(shape[-1]) // (group or shape[-1])
    expected = (codes - zeros[..., column]) * scales.double()[..., column] * rows[..., None]
    assert torch.equal(reference.unpack_weight(weight), expected)


def test_fp8_scales_below_the_range_of_fp16_keep_their_bits():
    codes, scales = torch.ones(1, 64).to(torch.float8_e4m3fn), torch.tensor([[3 * 2.0**-30, 5 * 2.0**-33]])
    weight = tenon.pack_weight(codes, scales, format="fp8", group=32, dtype=FP16)
    assert torch.equal(reference.unpack_weight(weight), scales.double().repeat_interleave(32, 1))


@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        ("int4", {}, 0.125),
        ("int4", {"group": 32, "zero_points": True}, 0.085),
        ("int8", {}, 0.008),
        ("fp8", {"group": 128}, 0.028),
        ("mxfp4", {}, 0.125),
        ("nvfp4", {}, 0.1),
    ],
)
def test_quantize_weight_loses_what_its_format_must(kind, options, error):
    """`error` is a little over the relative RMS error of rounding normal numbers in that way."""
    plain = (torch.randn(2, 40, 330) / 50).to(BF16)
    plain[0, 0] = 0
    values = reference.unpack_weight(tenon.quantize_weight(plain, kind, **options))
    assert 0.7 * error < (values - plain).norm() / plain.double().norm() < error
    assert not values[0, 0].any()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"format": "int3"}, "format is 'int3'"),
        ({"group": None}, "group is None"),
        ({"group": 48}, "group is 48"),
        ({"group": 64}, "scales has shape [4, 2], expected [4, 1]"),
        ({"codes": torch.full((4, 64), 16, dtype=torch.uint8)}, "codes has values from 16 to 16"),
        ({"codes": torch.zeros(4, 64, dtype=torch.int32)}, "codes has type torch.int32"),
        ({"codes": torch.zeros(64, dtype=torch.uint8)}, "codes has shape [64]"),
        ({"zeros": torch.full((4, 2), 17)}, "zeros has values from 17 to 17"),
        ({"zeros": torch.ones(4, 2)}, "zeros has type torch.float32"),
        ({"scales": torch.ones(4, 2)}, "dtype is torch.float32"),
        ({"scales": torch.full((4, 2), 1e5), "dtype": FP16}, "scales has values past"),
        ({"row_scales": torch.ones(3)}, "row_scales has shape [3]"),
        ({"format": "mxfp4"}, "scales has type torch.bfloat16"),
    ],
)
def test_pack_weight_refuses(changes, complaint):
    good = {"codes": torch.zeros(4, 64, dtype=torch.uint8), "scales": torch.ones(4, 2, dtype=BF16)}
    with pytest.raises(ValueError, match=re.escape(f"pack_weight: {complaint}")):
        tenon.pack_weight(**good | {"format": "int4", "group": 32} | changes)
