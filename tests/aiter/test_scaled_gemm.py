"""The quantised products."""

import pytest
import torch

from tenon import Quantized, Scheme, aiter, batched_linear, quantize, reference
from tenon._testing.memory import BF16, normal
from tenon.aiter.ops.shuffle import shuffle_weight
from tenon.aiter.ops.triton.batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant import (
    batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant as batched_gemm_fp8,
)
from tenon.aiter.ops.triton.batched_gemm_a16wfp4 import batched_gemm_a16wfp4
from tenon.aiter.ops.triton.gemm_a8w8_blockscale import gemm_a8w8_blockscale as triton_blockscale
from tenon.aiter.ops.triton.gemm_a16wfp4 import gemm_a16wfp4
from tenon.aiter.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4
from tenon.aiter.tuned_gemm import tgemm
from tests.aiter.forms import assert_near, assert_same, transposed

pytestmark = pytest.mark.usefixtures("device")

M, N, K = 6, 144, 384


def operands(kind="fp8"):
    """Small whole numbers, whose products every kernel sums exactly."""
    return (torch.randint(-3, 4, (rows, K)).float().to(getattr(aiter.dtypes, kind)) for rows in (M, N))


def product(x, x_scale, w, w_scale):
    return (x.double() * x_scale) @ (w.double() * w_scale).T


def block_case():
    (x, w), x_scale, w_scale = operands(), torch.rand(M, 3), torch.rand(2, 3)
    spread = w_scale.repeat_interleave(128, 0)[:N].repeat_interleave(128, 1)
    return x, w, x_scale, w_scale, product(x, x_scale.repeat_interleave(128, 1), w, spread)


@pytest.mark.parametrize("kind", ["i8", "fp8"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape"), [((M, 1), (N, 1)), ((1,), ()), ((M,), (1, N)), ((1, 1), (N,))]
)
def test_gemm_a8w8(kind, x_shape, w_shape):
    (x, w), x_scale, w_scale, bias = operands(kind), torch.rand(x_shape), torch.rand(w_shape), normal((N,))
    expected = product(x, x_scale.view(-1, 1), w, w_scale.view(-1, 1))
    for got, dtype, added in [
        (aiter.gemm_a8w8(x, w, x_scale, w_scale), BF16, 0),
        (aiter.gemm_a8w8(x, w, x_scale, w_scale, bias[None], splitK=2), BF16, bias),
        (aiter.gemm_a8w8_CK(x, w, x_scale, w_scale, bias, torch.float16), torch.float16, bias),
        (aiter.gemm_a8w8_bpreshuffle(x, shuffle_weight(w), x_scale, w_scale), BF16, 0),
        (aiter.gemm_a8w8_bpreshuffle(x, shuffle_weight(w, pad_k_to=256), x_scale, w_scale, bias), BF16, bias),
    ]:
        assert got.dtype == dtype
        assert_near(got, expected + added)


@pytest.mark.parametrize("shuffled", [False, True])
def test_fp8_mm(shuffled):
    (x, w), a, b, bias = operands(), torch.rand(()), torch.rand(1), normal((N,))
    tokens, weights = x.view(2, 3, K), shuffle_weight(w) if shuffled else w
    assert_near(tgemm.mm(tokens, weights, bias, BF16, a, b), product(x, a, w, b).view(2, 3, N) + bias)
    assert_near(tgemm.mm(x, weights, otype=torch.float16), product(x, 1, w, 1))
    with pytest.raises(NotImplementedError, match="otype is None"):
        tgemm.mm(x, weights, scale_a=a, scale_b=b)


@pytest.mark.parametrize(
    "function", [aiter.gemm_a8w8_blockscale, aiter.gemm_a8w8_blockscale_CK, triton_blockscale]
)
def test_blockscale(function):
    x, w, *scales, expected = block_case()
    assert_near(function(x, w, *scales), expected)
    got = function(x.view(torch.uint8), w.view(torch.uint8), *scales, torch.float16)
    assert got.dtype == torch.float16
    assert_near(got, expected)


def test_triton_blockscale_fills_y_and_follows_strides():
    (x, w, x_scale, w_scale, expected), y = block_case(), normal((M, N), torch.float16)
    assert triton_blockscale(x, w, x_scale.T.contiguous().T, w_scale, y=y, config={}) is y
    assert_near(y, expected)


@pytest.mark.parametrize("strided", [False, True])
def test_blockscale_bpreshuffle_reads_transposed_scales(strided):
    (x, w, x_scale, w_scale, expected), out = block_case(), normal((M, N))
    arguments = x, shuffle_weight(w), x_scale.T.contiguous().T if strided else transposed(x_scale), w_scale
    assert aiter.gemm_a8w8_blockscale_bpreshuffle(*arguments, out=out) is out
    assert_near(out, expected)
    assert_same(aiter.gemm_a8w8_blockscale_bpreshuffle(*arguments), out)


def test_a_product_takes_only_its_own_scales_and_order():
    x, w, x_blocks, w_blocks, _ = block_case()
    columns = torch.ones(M, 1), torch.ones(N, 1)
    with pytest.raises(ValueError, match=r"x_scale has shape \[6, 3\], expected one element or \[6, 1\]"):
        aiter.gemm_a8w8(x, w, x_blocks, w_blocks)
    with pytest.raises(ValueError, match=r"x_scale has shape \[6, 1\], expected \[6, 3\]"):
        aiter.gemm_a8w8_blockscale(x, w, *columns)
    with pytest.raises(ValueError, match=r"w_scale has shape \[3, 2\], expected \[2, 3\]"):
        aiter.gemm_a8w8_blockscale(x, w, x_blocks, w_blocks.T)
    with pytest.raises(ValueError, match="WQ is shuffled, expected plain"):
        aiter.gemm_a8w8(x, shuffle_weight(w), *columns)
    with pytest.raises(ValueError, match="WQ is shuffled in another order"):
        aiter.gemm_a8w8_bpreshuffle(x, shuffle_weight(w[:128], (32, 16)), columns[0], columns[1][:128])
    with pytest.raises(NotImplementedError, match="isBpreshuffled"):
        aiter.gemm_a8w8_blockscale(x, w, x_blocks, w_blocks, isBpreshuffled=True)
    with pytest.raises(NotImplementedError, match="skip_reduce"):
        triton_blockscale(x, w, x_blocks, w_blocks, skip_reduce=True)


def test_mixed_fp8_flavours_are_refused():
    x, w = operands()
    (other,) = {torch.float8_e4m3fn, torch.float8_e4m3fnuz} - {x.dtype}
    with pytest.raises(ValueError, match="weight has type"):
        aiter.gemm_a8w8(x, w.view(other), torch.ones(1), torch.ones(1))


@pytest.mark.parametrize("transpose_bm", [False, True])
@pytest.mark.parametrize("transpose_bm_in", [False, True])
def test_batched_fp8(transpose_bm, transpose_bm_in):
    x, w = normal((3, 5, 128)), normal((3, 128, 24), aiter.dtypes.fp8).transpose(1, 2)
    scale, bias = torch.tensor(0.3), normal((3, 1, 24))
    expected = batched_linear(x, Quantized(w, scale), bias[:, 0], group=64, out_dtype=torch.float16)
    x = x.transpose(0, 1).contiguous() if transpose_bm_in else x
    orders = {"transpose_bm": transpose_bm, "transpose_bm_in": transpose_bm_in}
    got = batched_gemm_fp8(x, w, scale, 64, bias, torch.float16, **orders)
    assert got.is_contiguous()
    assert_same(got, expected.transpose(0, 1) if transpose_bm else expected)
    given = torch.zeros_like(got)
    assert batched_gemm_fp8(x, w, scale, 64, bias, YQ=given, **orders) is given
    assert_same(given, got)


@pytest.mark.parametrize("transpose_bm", [False, True])
def test_batched_fp4(transpose_bm):
    x, y_scale = normal((5, 3, 64)).transpose(0, 1), torch.tensor([4.0])
    w, scales = (
        part.view(3, 24, -1) for part in quantize(normal((72, 64)), Scheme(aiter.dtypes.fp4x2, 32, "even"))
    )
    expected = batched_linear(x, Quantized(w, scales))
    got = batched_gemm_a16wfp4(x, w.view(torch.uint8), scales.view(torch.uint8), transpose_bm=transpose_bm)
    assert_same(got, expected.transpose(0, 1) if transpose_bm else expected)
    y = torch.zeros_like(got)
    assert batched_gemm_a16wfp4(x, w, scales, BF16, y, None, transpose_bm, True, y_scale) is y
    assert_same(y, got / 4)
    with pytest.raises(NotImplementedError, match="prequant is False"):
        batched_gemm_a16wfp4(x, w, scales, prequant=False)


def test_fp4_with_an_input_to_quantise():
    x, weight = normal((5, 96)), quantize(normal((24, 96)), Scheme(aiter.dtypes.fp4x2, 32, "even"))
    expected = batched_linear(x[None], Quantized(*(part[None] for part in weight)))[0]
    w, scales = (part.view(torch.uint8) for part in weight)
    assert_same(gemm_a16wfp4(x, w, scales), expected)
    y = torch.ones_like(expected)
    assert gemm_a16wfp4(x, w, scales, y=y) is y
    assert_same(y, expected)
    assert gemm_a16wfp4(x, w, scales, True, BF16, y) is y
    torch.testing.assert_close(y, 2 * expected)


def test_fp4_with_a_quantised_input():
    """Rows whose largest code is small show that quantising x again changes nothing."""
    x, w = (torch.randint(256, (rows, 48), dtype=torch.uint8) for rows in (5, 24))
    x[1:4] &= torch.tensor([[0x99], [0xBB], [0xDD]], dtype=torch.uint8)
    scales = [torch.randint(124, 129, (3, rows), dtype=torch.uint8).T for rows in (5, 24)]
    a, b = (
        reference.dequantize(Quantized(codes.view(aiter.dtypes.fp4x2), own.view(aiter.dtypes.fp8_e8m0)))
        for codes, own in zip((x, w), scales, strict=True)
    )
    assert torch.equal(gemm_afp4wfp4(x, w, *scales, torch.float32).double(), a @ b.T)
    with pytest.raises(ValueError, match=r"x_scales has shape \[24, 3\], expected \[5, 3\]"):
        gemm_afp4wfp4(x, w, *reversed(scales))
    with pytest.raises(NotImplementedError, match="skip_reduce"):
        gemm_afp4wfp4(x, w, *scales, skip_reduce=True)
