"""The norms, quantisers and products that join two steps."""

import pytest
import torch

from tenon import Quantized, Scheme, add_rms_norm, aiter, quantize, reference, rms_norm, rms_norm_quantize
from tenon._testing.memory import BF16, normal
from tenon.aiter.ops.triton import fused_fp8_quant, fused_mxfp4_quant
from tenon.aiter.ops.triton.batched_gemm_afp4wfp4_pre_quant import batched_gemm_afp4wfp4_pre_quant
from tenon.aiter.ops.triton.fused_add_rmsnorm_pad import fused_add_rmsnorm_pad
from tenon.aiter.ops.triton.gemm.fused.fused_gemm_afp4wfp4_split_cat import fused_gemm_afp4wfp4_split_cat
from tenon.aiter.ops.triton.gemm_a16w16 import gemm_a16w16
from tenon.aiter.ops.triton.gemm_afp4wfp4_pre_quant_atomic import gemm_afp4wfp4_pre_quant
from tenon.aiter.ops.triton.quant import fused_rms_gated_fp8_group_quant
from tests.aiter.forms import assert_near, assert_same

MXFP4 = Scheme(torch.float4_e2m1fn_x2, 32, "even")


def rows():
    return normal((5, 256)), normal((5, 256)), normal((256,))


def assert_all_same(got, expected):
    for result, wanted in zip(got, expected, strict=True):
        assert_same(result, wanted)


@pytest.mark.parametrize(("multiple", "padding"), [(0, 0), (128, 0), (96, 32)])
def test_a_padded_norm(device, multiple, padding):
    x, residual, weight = rows()
    normed, total = add_rms_norm(x, residual, weight, 1e-5)
    padded = [torch.nn.functional.pad(each, (0, padding)) for each in (normed, rms_norm(x, weight, 1e-5))]
    assert_all_same(fused_add_rmsnorm_pad(x, weight, 1e-5, residual, multiple), (padded[0], total))
    assert_same(fused_add_rmsnorm_pad(x, weight, 1e-5, None, multiple), padded[1])


def test_norms_with_a_scale_for_each_token(device):
    (x, residual, weight), scheme = rows(), Scheme(aiter.dtypes.fp8)
    got, total = (torch.empty(5, 256, dtype=scheme.dtype), torch.empty(5, 1)), torch.empty_like(x)
    aiter.rmsnorm_quant(got[0], x, got[1], weight, 1e-5, gemma_norm=True)
    assert_all_same(got, rms_norm_quantize(x, weight, scheme, 1e-5, weight_offset=1.0))
    aiter.add_rmsnorm_quant(got[0], x, residual, total, got[1], weight, 1e-5, 0)
    assert_same(total, x + residual)
    assert_all_same(got, rms_norm_quantize(x, weight, scheme, 1e-5, residual=residual, residual_out=total))


def test_two_norms_to_static_fp8_and_to_mxfp4(device):
    (x, other, weight), scale = rows(), torch.tensor([0.05])
    first, second = (x, weight, 1e-5), (other, weight, 1e-2)
    codes, _, normed, _ = fused_fp8_quant.fused_rms_fp8_per_tensor_static_quant(*first, scale, *second)
    static = Scheme(aiter.dtypes.fp8, "tensor", static_scale=scale)
    assert_same(codes, rms_norm_quantize(x, weight, static, 1e-5).codes)
    assert_near(normed, reference.rms_norm(*second))
    quantized, _, normed, _ = fused_mxfp4_quant.fused_rms_mxfp4_quant(*first, *second)
    assert_all_same(quantized, rms_norm_quantize(x, weight, MXFP4, 1e-5))
    assert_near(normed, reference.rms_norm(*second))


def test_flattening_quantisers(device):
    x = normal((2, 5, 128)).transpose(0, 1)
    got = fused_fp8_quant.fused_flatten_fp8_group_quant(x, 128, transpose_scale=True)
    assert got[1].stride() == (1, 5)
    assert_all_same(got, quantize(x.flatten(1), Scheme(aiter.dtypes.fp8, 128)))
    assert_all_same(fused_mxfp4_quant.fused_flatten_mxfp4_quant(x), quantize(x.flatten(1), MXFP4))


def test_the_16_bit_product(device):
    x, weight, bias = normal((5, 64)), normal((24, 64)), normal((24,))
    assert_near(gemm_a16w16(x, weight, bias), reference.linear(x, weight, bias))
    with pytest.raises(NotImplementedError, match="activation"):
        gemm_a16w16(x, weight, activation="gelu")


def test_mxfp4_products(device):
    x, weight, shared = normal((5, 64)), quantize(normal((48, 64)), MXFP4), normal((5, 2, 4))
    batched = Quantized(weight.codes[None], weight.scales[None])
    expected = reference.batched_linear(x[None], batched)[0]
    assert_near(batched_gemm_afp4wfp4_pre_quant(x[None], *batched)[0], expected)
    assert_near(gemm_afp4wfp4_pre_quant(x, *weight, BF16, torch.ones(5, 48)), expected + 1)
    codes, scales = quantize(x, MXFP4)
    k, v = fused_gemm_afp4wfp4_split_cat(codes, weight.codes, shared, scales, weight.scales, 16, 8)
    assert_near(torch.cat([k[..., :16], v], -1).flatten(1), expected)
    assert_same(k[..., 16:], shared)


@pytest.mark.parametrize(("activation", "group"), [("swish", None), ("sigmoid", 128)])
def test_a_gated_norm_in_fp8(device, activation, group):
    x, z, weight = rows()
    codes, scales = fused_rms_gated_fp8_group_quant(
        x, weight, None, z, 1e-5, activation=activation, group_size=group
    )
    assert scales.shape == ((5, 2) if group else (5,))
    expected = reference.gated_rms_norm(x, z, weight, 1e-5, function=activation.replace("swish", "silu"))
    got = reference.dequantize(Quantized(codes, scales.view(5, -1)))
    torch.testing.assert_close(got, expected, rtol=0.07, atol=1e-3)
    with pytest.raises(NotImplementedError, match="bias is a tensor"):
        fused_rms_gated_fp8_group_quant(x, weight, weight, z, 1e-5)
