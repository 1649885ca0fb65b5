"""Norms and activations."""

import pytest
import torch
from torch.nn import functional

from tenon import aiter
from tenon._testing.memory import BF16, normal
from tests.aiter.forms import assert_near, assert_same

pytestmark = pytest.mark.usefixtures("device")


def unit(x, eps):
    return functional.rms_norm(x.double(), x.shape[-1:], eps=eps)


def layer_norm(x, weight, bias, eps):
    return functional.layer_norm(x.double(), x.shape[-1:], weight.double(), bias.double(), eps)


@pytest.mark.parametrize("function", [aiter.rms_norm, aiter.rmsnorm2d_fwd])
def test_rms_norm(function):
    x, weight = normal((5, 200))[:, 8:104], normal((96,))
    assert_near(function(x, weight, 0.5), unit(x, 0.5) * weight)


def test_rms_norm_into_an_output_and_in_place():
    x, residual, weight = normal((5, 96)), normal((5, 96)), normal((96,))
    out, total = torch.empty_like(x), x.double() + residual
    aiter.rms_norm_cu(out, x, weight, 0.5)
    assert_near(out, unit(x, 0.5) * weight)
    aiter.rmsnorm(out, x, weight, 0.5, gemma_norm=True)
    assert_near(out, unit(x, 0.5) * (weight.double() + 1))
    aiter.fused_add_rms_norm_cu(x, residual, weight, 0.5)
    assert_near(residual, total)
    assert_near(x, unit(total, 0.5) * weight)


def test_model_sensitive_rms_norm_rounds_before_the_weight():
    # The normalised value is 1/sqrt(3) = 147.8 / 256, which rounds to 148 / 256.
    x, weight = torch.ones(1, 64, dtype=BF16), torch.full((64,), 1.375, dtype=BF16)
    for flag, expected in [(0, 203 / 256), (1, 204 / 256)]:
        out, total = torch.empty_like(x), torch.empty_like(x)
        aiter.rmsnorm2d_fwd_with_add(out, x, 0 * x, total, weight, 2.0, use_model_sensitive_rmsnorm=flag)
        assert out.unique().tolist() == aiter.rms_norm(x, weight, 2.0, flag).unique().tolist() == [expected]


@pytest.mark.parametrize(("seventh", "offset"), [((), 0), ((0,), 0), ((True,), 1)])
def test_rms_norm_with_add(seventh, offset):
    x, residual, weight = normal((5, 96)), normal((5, 96)), normal((96,))
    out, total = torch.empty_like(x), torch.empty_like(x)
    assert aiter.rmsnorm2d_fwd_with_add(out, x, residual, total, weight, 0.5, *seventh) is None
    assert_same(total, x + residual)
    assert_near(out, unit(x.double() + residual, 0.5) * (weight.double() + offset))


@pytest.mark.parametrize("function", [aiter.layer_norm, aiter.layernorm2d_fwd])
@pytest.mark.parametrize("keyword", ["epsilon", "eps"])
def test_layer_norm(function, keyword):
    x, weight, bias, x_bias = normal((5, 96)), normal((96,)), normal((96,)), normal((96,))
    got = function(x, weight, bias, x_bias=x_bias, **{keyword: 0.5})
    assert_near(got, layer_norm(x.double() + x_bias, weight, bias, 0.5))
    assert_near(function(x), functional.layer_norm(x.double(), [96]))


def test_layer_norm_refuses_both_names_for_epsilon():
    with pytest.raises(TypeError, match="both eps and epsilon"):
        aiter.layer_norm(normal((1, 8)), eps=0.1, epsilon=0.2)


def test_layer_norm_with_add():
    (x, residual), (weight, bias, x_bias) = normal((2, 5, 96)), normal((3, 96))
    out, total = torch.empty_like(x), torch.empty_like(x)
    aiter.layernorm2d_fwd_with_add(out, x, residual, total, weight, bias, 0.5, x_bias)
    assert_near(total, x.double() + x_bias + residual)
    assert_near(out, layer_norm(x.double() + x_bias + residual, weight, bias, 0.5))


@pytest.mark.parametrize(
    ("function", "extra", "formula"),
    [
        (aiter.silu_and_mul, (), lambda g, u: functional.silu(g) * u),
        (aiter.silu_and_mul, (0.5,), lambda g, u: functional.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5)),
        (aiter.gelu_and_mul, (), lambda g, u: functional.gelu(g) * u),
        (aiter.gelu_tanh_and_mul, (), lambda g, u: functional.gelu(g, approximate="tanh") * u),
    ],
)
def test_activation(function, extra, formula):
    x, out = normal((2, 9, 96), torch.float16), normal((2, 9, 48), torch.float16)
    assert function(out, x, *extra) is None
    assert_near(out, formula(*x.double().chunk(2, -1)), slack=1e-5)


def test_situ():
    x = 8 * normal((5, 96))
    g, u = x.double().chunk(2, -1)
    gate = 4 * (g / 4).tanh() * g.sigmoid()
    assert_near(aiter.situ_and_mul(x, 4.0, 25.0), gate * 25 * (u / 25).tanh())
    assert_near(aiter.situ_and_mul(x, 4.0, None), gate * u)
