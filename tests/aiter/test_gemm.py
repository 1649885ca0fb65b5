"""The shuffles, and 16-bit `tgemm.mm`."""

import pytest
import torch

from tenon._testing.memory import BF16, normal
from tenon.aiter.ops.shuffle import shuffle_scale, shuffle_scale_a16w4, shuffle_weight, shuffle_weight_a16w4
from tenon.aiter.tuned_gemm import tgemm
from tenon.aiter.utility.fp4_utils import e8m0_shuffle
from tests.aiter.forms import assert_near, assert_same, tiled

pytestmark = pytest.mark.usefixtures("device")


def integers(shape, dtype):
    return torch.randint(120, shape).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize])


def moved(weight, rows, chunk, gate_up=False):
    """Move each element to the offset that AITER gives it."""
    count, width = weight.shape[-2:]
    n, k = torch.arange(count)[:, None], torch.arange(width)
    if gate_up:
        half, i = n // (count // 2), n % (count // 2)
        n = 32 * (i // 16) + 16 * half + i % 16
    offset = n // rows * rows * width + k // chunk * rows * chunk + n % rows * chunk + k % chunk
    return weight.flatten(-2)[..., offset.flatten().argsort()].view(weight.shape)


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "rows", "chunk"),
    [
        (BF16, (32, 64), {}, 16, 8),
        (BF16, (2, 3, 64, 32), {"layout": (32, 16)}, 32, 8),
        (torch.float8_e4m3fnuz, (2, 32, 64), {"layout": (16, 32)}, 16, 16),
        (torch.float4_e2m1fn_x2, (2, 32, 64), {}, 16, 16),
        (torch.int8, (32, 64), {"use_int4": True}, 16, 32),
        (BF16, (2, 32, 64), {"is_guinterleave": True}, 16, 16),
    ],
)
def test_shuffle_weight(dtype, shape, options, rows, chunk):
    weight = integers(shape, dtype)
    result = shuffle_weight(weight.view(dtype), **options)
    assert (result.dtype, result.is_shuffled) == (dtype, True)
    assert_same(result.view(weight.dtype), moved(weight, rows, chunk))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float4_e2m1fn_x2])
@pytest.mark.parametrize("gate_up", [False, True])
def test_shuffle_weight_a16w4(dtype, gate_up):
    weight = integers((3, 96, 128), dtype)
    result = shuffle_weight_a16w4(weight.view(dtype), 16, gate_up)
    assert (result.dtype, result.is_shuffled) == (dtype, True)
    assert_same(result.view(torch.uint8), moved(weight, 16, 16, gate_up))


@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn])
def test_shuffle_weight_pads_a_transposed_weight(dtype):
    weight = integers((40, 32), dtype)
    padded = torch.cat([weight.T, weight.new_zeros(32, 24)], 1)
    result = shuffle_weight(weight.view(dtype).T, pad_k_to=64)
    assert_same(result.view(weight.dtype), moved(padded, 16, 16 // dtype.itemsize))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
@pytest.mark.parametrize("function", [shuffle_scale, e8m0_shuffle])
def test_shuffle_scale(function, dtype):
    scales = integers((11, 40), dtype).T
    result = function(scales.view(dtype))
    assert result.dtype == dtype
    assert_same(result, tiled(scales, 256))


@pytest.mark.parametrize("gate_up", [False, True])
def test_shuffle_scale_a16w4(gate_up):
    scales = integers((3 * 96, 12), torch.uint8)
    ordered = scales.view(3, 2, 3, 16, 12).transpose(1, 2).flatten(0, 3) if gate_up else scales
    assert_same(shuffle_scale_a16w4(scales, 3, gate_up), tiled(ordered, 288))


def test_shuffle_scale_passes_what_is_not_e8m0_and_needs_the_experts():
    wide = torch.ones(3)
    assert shuffle_scale(None) is None and shuffle_scale(wide) is wide
    for experts in (None, 0, 4):
        with pytest.raises(ValueError, match=f"shuffle_scale: experts_cnt is {experts}"):
            shuffle_scale(integers((64, 8), torch.uint8), experts, True)


@pytest.mark.parametrize("shuffled", [False, True])
def test_mm(shuffled):
    x, weight, bias = normal((2, 3, 64)), torch.nn.Parameter(normal((48, 64))), normal((48,))
    product = x.double() @ weight.detach().double().T
    if shuffled:
        weight = shuffle_weight(weight)
    assert_near(tgemm.mm(x, weight), product)
    wide = tgemm.mm(x, weight, bias, torch.float32)
    assert wide.dtype == torch.float32
    assert_near(wide, product + bias)


def test_mm_reads_a_flag_set_by_hand():
    x, weight = normal((3, 64)), normal((48, 64))
    parameter = torch.nn.Parameter(shuffle_weight(weight), requires_grad=False)
    parameter.is_shuffled = True
    assert_near(tgemm.mm(x, parameter), x.double() @ weight.double().T)


def test_mm_refuses_another_shuffle():
    with pytest.raises(ValueError, match="shuffled in another order"):
        tgemm.mm(normal((3, 64)), shuffle_weight(normal((32, 64)), layout=(32, 16)))


@pytest.mark.parametrize("name", ["scale_a", "scale_b", "scale_c"])
def test_a_16_bit_mm_refuses_scales(name):
    with pytest.raises(NotImplementedError, match=f"tgemm.mm: {name} .*is a tensor, expected None"):
        tgemm.mm(normal((3, 64)), normal((32, 64)), **{name: torch.ones(1)})
