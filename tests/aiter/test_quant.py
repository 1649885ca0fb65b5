"""Quantisers, alone and fused. Each must give the bits of the native call that it stands for."""

import pytest
import torch

import tenon
from tenon import Scheme, SecondNorm, aiter, quantize
from tenon._testing.memory import int32, normal
from tenon.aiter import QuantType
from tenon.aiter.ops.fused_qk_norm_rope_cache_quant import _fused_qk_rmsnorm
from tenon.aiter.ops.triton.activation import act_mul_and_fp8_group_quant
from tenon.aiter.ops.triton.fused_fp8_quant import fused_rms_fp8_group_quant
from tenon.aiter.ops.triton.quant import dynamic_mxfp4_quant
from tests.aiter.forms import assert_near, assert_same, tiled, transposed

pytestmark = pytest.mark.usefixtures("device")

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


@pytest.fixture(params=["i8", "fp8"])
def dtype(request):
    return getattr(aiter.dtypes, request.param)


def assert_all_same(got, expected):
    for one, other in zip(got, expected, strict=True):
        assert one.dtype == other.dtype
        assert_same(one, other)


def latents():
    """MLA's q and kv, as column slices of one matrix, and their weights."""
    q, k, _ = normal((5, 384)).split([256, 96, 32], 1)
    return q, normal((256,)), k, normal((96,))


def norm(x, weight, eps):
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], weight.double(), eps)


def test_int8_rounds_to_nearest_even_and_a_zero_row_has_a_scale():
    x = torch.tensor([[127, 0.5, 1.5, 2.75, -2.75], [0] * 5], dtype=torch.bfloat16)
    codes, scales = aiter.per_token_quant_hip(x)
    assert codes.tolist() == [[127, 0, 2, 3, -3], [0] * 5]
    assert scales[:, 0].tolist() == pytest.approx([1, 1e-10 / 127], rel=1e-6, abs=0)


@pytest.mark.parametrize("static", [False, True])
def test_per_tensor(dtype, static):
    x, given = normal((2, 3, 40)), torch.tensor([0.01]) if static else None
    codes, scale = quantize(x.view(6, 40), Scheme(dtype, "tensor", static_scale=given))
    expected = codes.view(x.shape), scale.clone()
    assert_all_same(aiter.get_hip_quant(QuantType.per_Tensor)(x, given, dtype), expected)

    out, scale = torch.empty_like(x, dtype=dtype), given if static else torch.full((1,), torch.nan)
    (aiter.static_per_tensor_quant if static else aiter.dynamic_per_tensor_quant)(out, x, scale)
    assert_all_same((out, scale), expected)


@pytest.mark.parametrize("tokens", [(6,), (2, 3), (), (0,)])
def test_per_token(dtype, tokens):
    x = normal((*tokens, 128))
    codes, scales = quantize(x.view(-1, 128), Scheme(dtype))
    got = aiter.get_hip_quant(QuantType.per_Token)(x, quant_dtype=dtype)
    assert_all_same(got, (codes.view(x.shape), scales.view(*tokens, 1)))


@pytest.mark.parametrize("width", [40, 128])
def test_rows_past_num_rows_are_not_written(width):
    x, out, scales = normal((7, width)), torch.full((7, width), 9, dtype=torch.uint8), torch.full((7,), 9.0)
    aiter.dynamic_per_token_scaled_quant(out, x, scales, torch.zeros(1), True, int32([2]), 2)
    expected = quantize(x[:4], Scheme(aiter.dtypes.fp8))
    assert_same(out[:4], expected.codes)
    assert_same(scales[:4, None], expected.scales)
    assert (out[4:] == 9).all() and (scales[4:] == 9).all()


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("tokens", [(6,), (2, 3), (1,), (0,)])
def test_per_group(dtype, tokens, transpose):
    x = normal((*tokens, 384))
    codes, scales = quantize(x.view(-1, 384), Scheme(dtype, 128))
    expected = codes.view(x.shape), (transposed(scales) if transpose else scales).view(*tokens, 3)
    got = aiter.get_hip_quant(QuantType.per_1x128)(x, quant_dtype=dtype, transpose_scale=transpose)
    assert got[1].is_contiguous()
    assert_all_same(got, expected)

    out, scales = torch.empty_like(got[0]), torch.empty_like(got[1])
    aiter.dynamic_per_token_scaled_quant(out, x.view(-1, 128), scales, shuffle_scale=transpose)
    assert_all_same((out, scales), expected)


def test_per_group_with_e8m0_scales():
    x, fp8 = normal((5, 192)), aiter.dtypes.fp8
    codes, scales = quantize(x, Scheme(fp8, 64, "round_up"))
    assert_all_same(
        aiter.per_group_quant_hip(x, None, fp8, 64, True, scale_type=E8M0), (codes, transposed(scales))
    )


@pytest.mark.parametrize(("scale_type", "shuffle"), [(None, False), (E8M0, False), (E8M0, True)])
def test_fp8_in_groups_of_32(scale_type, shuffle):
    x, fp8 = normal((35, 96)), aiter.dtypes.fp8
    codes, scales = quantize(x, Scheme(fp8, 32, "round_up" if scale_type else "exact"))
    expected = codes, tiled(scales, 256).view(E8M0) if shuffle else scales
    assert_all_same(aiter.per_1x32_mx_quant_hip(x, None, fp8, shuffle, scale_type=scale_type), expected)
    out, scales = map(torch.empty_like, expected)
    aiter.dynamic_per_group_scaled_quant(out, x, scales, 32, shuffle)
    assert_all_same((out, scales), expected)


def test_a_group_quantiser_writes_fp4_to_plain_bytes():
    x = normal((5, 96))
    expected = quantize(x, Scheme(FP4, 32, "round_up"))
    out, scales = (torch.empty_like(each, dtype=torch.uint8) for each in expected)
    aiter.dynamic_per_group_scaled_quant(out, x, scales, shuffle_scale=False)
    assert_all_same((out.view(FP4), scales.view(E8M0)), expected)


@pytest.mark.parametrize("shuffle", [False, True])
def test_mxfp4(shuffle):
    x = normal((35, 96))
    codes, scales = quantize(x, Scheme(FP4, 32, "round_up"))
    expected = codes, tiled(scales, 256).view(E8M0) if shuffle else scales
    assert_all_same(aiter.get_hip_quant(QuantType.per_1x32)(x, shuffle=shuffle), expected)
    assert_all_same(aiter.per_1x32_f4_quant(x, shuffle=shuffle), expected)

    out, scales = map(torch.empty_like, expected)
    aiter.dynamic_per_token_scaled_quant(out, x.view(-1, 32), scales, None, shuffle)
    assert_all_same((out, scales), expected)


@pytest.mark.parametrize(
    ("mode", "exponents"), [(0, [0, 0, 0, 0]), (1, [0, 0, 1, 1]), (2, [0, 0, 0, 1]), (3, [0, 1, 1, 1])]
)
def test_mxfp4_round_modes(mode, exponents):
    x = torch.tensor([4, 5, 6.5, 7], dtype=torch.bfloat16).view(2, 2, 1).repeat(1, 1, 32)
    codes, scales = aiter.per_1x32_f4_quant(x, round_mode=mode)
    assert codes.shape == (2, 2, 16)
    assert scales.view(torch.uint8).tolist() == [[127 + exponent] for exponent in exponents]


def test_mxfp4_along_columns():
    x = normal((5, 64))
    for got, by_rows in zip(
        aiter.per_1x32_f4_quant(x.T, pack_dim=0), aiter.per_1x32_f4_quant(x), strict=True
    ):
        assert got.dtype == by_rows.dtype and got.is_contiguous()
        assert_same(got, by_rows.view(torch.uint8).T)


def test_dynamic_mxfp4_quant():
    x = normal((96, 20)).T
    got, expected = dynamic_mxfp4_quant(x), quantize(x.contiguous(), Scheme(FP4, 32, "even"))
    assert_all_same(got, [part.view(torch.uint8) for part in expected])
    assert got[1].stride() == (1, 20)


def test_get_hip_quant_of_no_type_and_of_one_with_no_quantiser():
    x = normal((1, 128))
    same, scale = aiter.get_hip_quant(QuantType.No)(x, quant_dtype=torch.int8)
    assert same is x and scale is None
    absent = aiter.get_hip_quant(QuantType.per_128x128)
    with pytest.raises(NotImplementedError, match="per_128x128"):
        absent(x)


@pytest.mark.parametrize(
    ("function", "name", "value", "error"),
    [
        (aiter.per_token_quant_hip, "scale", None, NotImplementedError),
        (aiter.per_group_quant_hip, "scale", None, NotImplementedError),
        (aiter.per_1x32_f4_quant_hip, "scale", None, NotImplementedError),
        (aiter.per_tensor_quant_hip, "num_rows", None, NotImplementedError),
        (aiter.per_1x32_f4_quant_hip, "quant_dtype", torch.int8, NotImplementedError),
        (dynamic_mxfp4_quant, "scaling_mode", "up", NotImplementedError),
        (aiter.per_1x32_f4_quant, "round_mode", 4, ValueError),
        (aiter.per_1x32_f4_quant, "pack_dim", 2, ValueError),
        (aiter.per_group_quant_hip, "group_size", 0, ValueError),
    ],
)
def test_quantisers_refuse(function, name, value, error):
    with pytest.raises(error, match=f"{function.__name__}: {name} is"):
        function(normal((2, 128)), **{name: torch.ones(1) if value is None else value})


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize(
    ("kind", "sensitive", "group", "rule", "shuffle"),
    [
        ("i8", 0, 0, "exact", False),
        ("fp8", 1, 0, "exact", False),
        ("fp8", 0, 128, "exact", False),
        ("fp8", 0, 32, "exact", True),
        ("fp4x2", 0, 32, "round_up", False),
        ("fp4x2", 0, 32, "round_up", True),
    ],
)
def test_rms_norm_with_dynamicquant(add, kind, sensitive, group, rule, shuffle):
    (x, weight, _, _), residual, total = latents(), normal((5, 256)), normal((5, 256))
    scheme = Scheme(getattr(aiter.dtypes, kind), group or "token", rule)
    added = {"residual": residual, "residual_out": torch.empty_like(total)} if add else {}
    codes, scales = tenon.rms_norm_quantize(x, weight, scheme, 0.5, round_steps=bool(sensitive), **added)
    if shuffle:
        scales = transposed(scales) if rule == "exact" else tiled(scales, 32)
    out, yscale = torch.empty_like(codes), torch.empty_like(scales)
    options = (sensitive, group, shuffle) if sensitive or group else ()
    if add:
        aiter.rmsnorm2d_fwd_with_add_dynamicquant(out, x, residual, total, yscale, weight, 0.5, *options)
        assert_same(total, x + residual)
    else:
        aiter.rmsnorm2d_fwd_with_dynamicquant(out, x, yscale, weight, 0.5, *options)
    assert_all_same((out, yscale), (codes, scales))


@pytest.mark.parametrize(
    ("shape", "scale_type", "group", "shuffle", "message"),
    [
        ((5, 2), torch.float32, 0, False, "scales has shape"),
        ((2, 5), torch.float32, 128, True, "scales has shape"),
        ((5, 8), torch.uint8, 32, True, "shuffled scales have shape"),
        ((32, 16), torch.uint8, 32, True, "shuffled scales have shape"),
    ],
)
def test_scales_of_the_wrong_shape_are_refused(shape, scale_type, group, shuffle, message):
    (x, weight, _, _), out = latents(), torch.zeros(5, 256, dtype=torch.uint8)
    scales = torch.zeros(shape, dtype=scale_type)
    with pytest.raises(ValueError, match=message):
        aiter.rmsnorm2d_fwd_with_dynamicquant(out, x, scales, weight, 0.5, 0, group, shuffle)
    assert not out.any() and not scales.any()


def test_paired_norms_without_quantisation():
    q, q_weight, k, k_weight = latents()
    expected = norm(q, q_weight, 0.5), norm(k, k_weight, 2.0)
    results = [
        _fused_qk_rmsnorm(
            q_out=None, q=q, q_weight=q_weight, q_eps=0.5, k_out=None, k=k, k_weight=k_weight, k_eps=2.0
        ),
        *((normal((5, 256)), normal((5, 96))) for _ in range(2)),
    ]
    common = {"q": q, "q_weight": q_weight, "q_epsilon": 0.5, "k": k, "k_weight": k_weight, "k_epsilon": 2.0}
    aiter.fused_qk_rmsnorm(results[1][0], k_out=results[1][1], **common)
    aiter.fused_qk_rmsnorm_group_quant(q_out_unquantized=results[2][0], k_out=results[2][1], **common)
    for q_out, k_out in results:
        assert_near(q_out, expected[0])
        assert_near(k_out, expected[1])


@pytest.mark.parametrize(
    ("function", "options", "group", "order"),
    [
        (aiter.fused_qk_rmsnorm_per_token_quant, (True,), "token", "rows"),
        (aiter.fused_qk_rmsnorm_group_quant, (64, False, True), 64, "rows"),
        (aiter.fused_qk_rmsnorm_group_quant, (128, True, True), 128, "transposed"),
        (aiter.fused_qk_rmsnorm_group_quant, (128, True, True), 128, "strided"),
        (aiter.fused_qk_rmsnorm, (True, QuantType.per_Token), "token", "rows"),
        (aiter.fused_qk_rmsnorm, (True, QuantType.per_1x32), 32, "rows"),
        (aiter.fused_qk_rmsnorm, (True, QuantType.per_1x128, None, True), 128, "transposed"),
    ],
)
def test_paired_norms_with_quantisation(function, options, group, order):
    (q, q_weight, k, k_weight), residual = latents(), normal((5, 256))
    scheme = Scheme(aiter.dtypes.fp8, group, column_major=order == "strided")
    second = SecondNorm(k, k_weight, normal((5, 96)), 2.0)
    codes, scales = tenon.rms_norm_quantize(
        q,
        q_weight,
        scheme,
        0.5,
        residual=residual,
        residual_out=normal((5, 256)),
        weight_offset=1,
        second=second,
    )
    got = torch.empty_like(codes), torch.empty_like(scales)
    normed, k_out, total = normal((5, 256)), normal((5, 96)), normal((5, 256))
    function(*got, q, q_weight, 0.5, normed, k_out, total, k, k_weight, 2.0, residual, *options)
    assert_all_same(got, (codes, transposed(scales) if order == "transposed" else scales))
    assert_same(total, q + residual)
    assert_near(normed, norm(q.double() + residual, q_weight.double() + 1, 0.5))
    assert_near(k_out, norm(k, k_weight.double() + 1, 2.0))


def test_paired_norms_refuse():
    q, q_weight, k, _ = latents()
    with pytest.raises(NotImplementedError, match="per_Tensor"):
        aiter.fused_qk_rmsnorm(q=q, q_weight=q_weight, quant_type=QuantType.per_Tensor)
    with pytest.raises(ValueError, match="only one of k and k_out"):
        aiter.fused_qk_rmsnorm(normal((5, 256)), q=q, q_weight=q_weight, k=k)
    with pytest.raises(ValueError, match="q_out_scale is None"):
        aiter.fused_qk_rmsnorm(normal((5, 256)), q=q, q_weight=q_weight, quant_type=QuantType.per_Token)


@pytest.mark.parametrize(
    ("transpose", "strided"), [(False, False), (False, True), (True, False), (True, True)]
)
def test_fused_rms_fp8_group_quant(transpose, strided):
    (q, q_weight, k, k_weight), residual, fp8 = latents(), normal((5, 256)), aiter.dtypes.fp8
    got, normed, k_out, total = fused_rms_fp8_group_quant(
        q, q_weight, 0.5, k, k_weight, 2.0, 128, fp8, residual, True, transpose, strided
    )
    codes, scales = tenon.rms_norm_quantize(
        q, q_weight, Scheme(fp8, 128), 0.5, residual=residual, residual_out=normal((5, 256))
    )
    assert_all_same(got, (codes, transposed(scales) if transpose and not strided else scales))
    assert got[1].stride() == ((1, 5) if transpose and strided else (2, 1))
    assert_same(total, q + residual)
    assert_near(normed, norm(q.double() + residual, q_weight, 0.5))
    assert_near(k_out, norm(k, k_weight, 2.0))


def test_fused_rms_fp8_group_quant_returns_only_what_is_asked_for():
    x, weight = normal((5, 200)), normal((200,))
    got, *others = fused_rms_fp8_group_quant(x, weight, 0.5)
    assert_all_same(got, tenon.rms_norm_quantize(x, weight, Scheme(aiter.dtypes.fp8, 128), 0.5))
    assert others == [None] * 3


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_act_mul_and_fp8_group_quant(activation):
    x = normal((5, 400))
    expected = tenon.gated_activation_quantize(x, Scheme(aiter.dtypes.fp8, 128), activation)
    assert_all_same(act_mul_and_fp8_group_quant(x, activation, 128), expected)


@pytest.mark.parametrize(
    ("kind", "group"),
    [(QuantType.per_Tensor, "tensor"), (QuantType.per_Token, "token"), (QuantType.per_1x128, 128)],
)
def test_the_quantisers_that_aiter_writes_in_pytorch(dtype, kind, group):
    x = normal((3, 256))
    assert_all_same(aiter.get_torch_quant(kind)(x, quant_dtype=dtype), quantize(x, Scheme(dtype, group)))


def test_get_torch_quant_for_the_other_types():
    x = normal((3, 64))
    assert aiter.get_torch_quant(QuantType.per_1x32) is aiter.per_1x32_f4_quant
    assert aiter.get_torch_quant(QuantType.No)(x) == (x, None)
    with pytest.raises(NotImplementedError, match="get_torch_quant: qType is"):
        aiter.get_torch_quant(QuantType.per_256x128)(x)


def test_pertoken_quant_takes_any_strides_and_a_smoothing_factor(dtype):
    x, factor = normal((2, 3, 40)).transpose(0, 1), torch.rand(40) + 0.5
    codes, scales = quantize((x.float() * factor).reshape(6, 40), Scheme(dtype))
    got = aiter.pertoken_quant(x, x_scale=factor, scale_dtype=torch.float16, quant_dtype=dtype)
    assert_all_same(got, (codes.view(3, 2, 40), scales.view(3, 2, 1).half()))


def test_given_scales_divide_and_saturate():
    x, scales = torch.tensor([[1.0, -3.0, 500.0], [1.0, 6.0, -2.0]]), torch.tensor([[0.5], [4.0]])
    codes, returned = aiter.pertoken_quant(x, scales, dtypeMax=127)
    assert codes.tolist() == [[2, -6, 127], [0, 2, 0]] and torch.equal(returned, scales)
    codes, returned = aiter.per_tensor_quant(x.T, torch.tensor(0.5, dtype=torch.bfloat16))
    assert codes.T.tolist() == [[2, -6, 127], [2, 12, -4]] and returned.tolist() == [0.5]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtypeMax": 7}, NotImplementedError, "dtypeMax is 7, expected 127"),
        ({"quant_dtype": FP4}, ValueError, "quant_dtype is torch.float4"),
        ({"scale": (3,)}, ValueError, r"scale has shape \[3\], expected one that broadcasts"),
        ({"x_scale": (2, 3, 8)}, ValueError, r"x_scale has shape \[2, 3, 8\]"),
    ],
)
def test_pertoken_quant_refuses(options, error, message):
    options = {name: torch.ones(value) if "scale" in name else value for name, value in options.items()}
    with pytest.raises(error, match=message):
        aiter.pertoken_quant(normal((3, 8)), **options)
