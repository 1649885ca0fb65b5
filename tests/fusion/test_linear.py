"""Linear -> gated activation, quantise -> block-scaled linear, and two norms of one matrix."""

import pytest
import torch

import tenon
from tests.fusion.harness import normal

pytestmark = pytest.mark.once_per_device


def mlp(x, weight, bias):
    return tenon.gated_activation(tenon.linear(x, weight, bias), "swiglu", limit=2.0)


def fused_mlp(x, weight, bias):
    return tenon.gated_linear(x, weight, bias, "swiglu", limit=2.0)


def launches_of(compiler, function, arguments):
    """The kernel that has the name of a fused call depends on the device."""
    launches = compiler.run(function, arguments).launches
    assert sum(launches.values()) == 1
    return launches


@pytest.mark.parametrize(("tokens", "how"), [((5,), {"inductor": True}), ((2, 3), {"dynamic": True})])
def test_an_activation_joins_its_product(compiler, tokens, how):
    arguments = [normal(*tokens, 64), normal(48, 64), normal(48)]
    launches = launches_of(compiler, fused_mlp, arguments)
    compiler.check(mlp, arguments, fused={"linear_activation": 1}, launches=launches, like=fused_mlp, **how)


def gate_up_is_returned(x, weight):
    gate_up = tenon.linear(x, weight)
    return tenon.gated_activation(gate_up), gate_up


@pytest.mark.parametrize(
    "function",
    [
        gate_up_is_returned,
        lambda x, weight: tenon.gated_activation(tenon.linear(x, weight, out_dtype=torch.float32)),
        lambda x, weight: tenon.gated_activation(tenon.linear(x, weight).view(-1, 24)),
        lambda x, weight: tenon.gated_activation(tenon.linear(x, weight)[:, :32]),
    ],
    ids=["read elsewhere", "fp32", "other rows", "some columns"],
)
def test_other_products_stay(compiler, function):
    compiler.check_left_alone(function, [normal(5, 64), normal(48, 64)])


def block_operands(fp8, k=256):
    return [normal(3, k), torch.randn(144, k).to(fp8), torch.rand(2, k // 128)]


def test_a_quantiser_joins_its_product(compiler, target):
    def separate(x, codes, scales):
        rows = tenon.quantize(x, tenon.Scheme(codes.dtype, 128, column_major=True))
        return tenon.scaled_linear(rows, tenon.Quantized(codes, scales))

    def by_hand(x, codes, scales):
        return tenon.quantizing_linear(x, tenon.Quantized(codes, scales))

    arguments = block_operands(target.fp8)
    launches = launches_of(compiler, by_hand, arguments)
    compiler.check(
        separate, arguments, fused={"quantize_linear": 1}, launches=launches, like=by_hand, inductor=True
    )


@pytest.mark.parametrize("kind", ["two readers", "scales returned", "scales by row"])
def test_other_quantisers_stay(compiler, target, kind):
    def function(x, codes, scales):
        rows, weight = tenon.quantize(x, tenon.Scheme(codes.dtype, 128)), tenon.Quantized(codes, scales)
        others = {
            "two readers": lambda: tenon.scaled_linear(rows, weight),
            "scales returned": lambda: rows.scales,
        }
        return tenon.scaled_linear(rows, weight), others.get(kind, tuple)()

    x, codes, scales = block_operands(target.fp8, 128)
    compiler.check_left_alone(function, [x, codes, torch.rand(144, 1) if kind == "scales by row" else scales])


@pytest.mark.parametrize("quantises", [False, True])
def test_two_norms_of_one_matrix_are_one_launch(compiler, quantises):
    scheme = tenon.Scheme(torch.int8) if quantises else None

    def separate(x, gain):
        kv, q = tenon.rms_norm(x[:, 128:192], gain[:64], 0.5), tenon.rms_norm(x[:, :128], gain, 0.25)
        return tenon.quantize(q, scheme) if scheme else q, kv

    def by_hand(x, gain):
        second = tenon.SecondNorm(x[:, 128:192], gain[:64], x.new_empty(5, 64), 0.5)
        q = None if scheme else x.new_empty(5, 128)
        return tenon.rms_norm_quantize(
            x[:, :128], gain, scheme, 0.25, second=second, normed=q
        ) or q, second.out

    fused = {"two_norms": 1} | ({"norm_quantize": 1} if quantises else {})
    compiler.check(
        separate, [normal(5, 200), normal(128)], fused=fused, launches={"quantize": 1}, like=by_hand
    )


def test_a_norm_of_another_norm_stays(compiler):
    compiler.check_left_alone(
        lambda x, gain: tenon.rms_norm(tenon.rms_norm(x, gain), gain), [normal(5, 64), normal(64)]
    )
