"""In fp16, an intermediate past 65,504 does no harm to a result that is within range."""

import math

import pytest
import torch

import tenon
from tenon import Experts, KvCache, Rotation
from tenon._testing.call import Call
from tenon._testing.judge import Near
from tenon._testing.memory import FP16, FP32, filled, int32, int64, placed, poisoned, scalar
from tenon._testing.moe import moe_call
from tests.support.cases import case, check_each, with_each


def _two_experts(tokens, gates, ups, downs, weights, expected):
    """Expert e has one channel of h, silu(gates[e]) * ups[e], which `downs[e]` takes to one of y."""
    w1, w2 = torch.zeros(2, 32, 16), torch.zeros(2, 16, 16)
    w1[:, 0, 0], w1[:, 16, 0], w2[:, 0, 0] = map(torch.tensor, (gates, ups, downs))
    out = poisoned((tokens, 16), FP16)
    call = Call(
        tenon.moe,
        *(filled((tokens, 16), 1, FP16), placed(torch.tensor([weights] * tokens)), int32([[0, 1]] * tokens)),
        *(Experts(placed(w1, FP16)), Experts(placed(w2, FP16))),
        out=out,
    )
    return call.expect(Near(out, torch.tensor([expected] + [0.0] * 15)))


@pytest.mark.parametrize("tokens", [1, 130])
def test_an_expert_past_the_range(target, tokens):
    target.check(_two_experts(tokens, [32.0, 32.0], [32.0, 8.0], [96.0, 1.0], [0.125, 0.875], 12_512))


@pytest.mark.parametrize(
    ("gates", "ups", "downs", "weights", "expected"),
    [
        pytest.param([384.0, 32.0], [256.0, 8.0], [0.125, 1.0], [1.0, 0.875], 12_512, id="h"),
        pytest.param([6e4, 6e4], [32768.0, 32768.0], [2.0**-20, 0.0], [1.0, 1.0], 1875, id="vast h"),
        pytest.param([32.0, 32.0], [32.0, 32.0], [96.0, -95.0], [1.0, 1.0], 1024, id="experts cancel"),
        pytest.param([32.0, 32.0], [32.0, 8.0], [96.0, 1.0], [0.0, 1.0], 256, id="no weight"),
        pytest.param([32.0, 32.0], [32.0, 8.0], [96.0, 1.0], [1.0, 1.0], math.inf, id="the result too"),
    ],
)
def test_other_ways_past_the_range(target, gates, ups, downs, weights, expected):
    target.check(_two_experts(2, gates, ups, downs, weights, expected))


LOUD_LAYERS = [
    case(size=(64, 136), bias=FP32, skips=True),
    case(size=(33, 13), weight_first=True, live=4),
    case(size=(16, 4104), tokens=1, experts=1, top_k=1),
    case(scheme="tensor"),
    case(scheme="tensor", static="xh"),
    case(scheme="token", codes=torch.int8, row_scales=True),
    case(scheme="block", size=(128, 128)),
    case(scheme="mxfp4"),
]
test_loud_layers = check_each(moe_call, with_each(LOUD_LAYERS, [{"dtype": FP16, "loud": True, "experts": 2}]))


def _rotation(cos, sin):
    return Rotation(int64([0]), filled((1, 8), cos, FP32), filled((1, 8), sin, FP32))


def _halves(first, second):
    return torch.tensor([first] * 8 + [second] * 8, dtype=torch.float64)


def test_a_rotated_key_that_its_scale_brings_back(target):
    """(2^15, 1.5 * 2^15) turns to (-2^14, 2.5 * 2^15)."""
    q, v, k = (
        *(filled((1, 1, 16), 1, FP16) for _ in range(2)),
        placed(_halves(32768, 49152)[None, None], FP16),
    )
    cache = KvCache(*(poisoned((1, 1, 1, 16), target.fp8) for _ in range(2)), "nhd", scalar(512), scalar(1))
    q_out = poisoned(q.shape, FP16)
    call = Call(tenon.rope_and_cache, q, k, v, _rotation(1, 1), cache, int64([0]), q_out=q_out)
    target.check(
        call.expect(Near(q_out, _halves(0, 2)), Near(cache.k, _halves(-32, 160)), Near(cache.v, 1.0))
    )


def test_a_normalised_head_that_the_rotation_brings_back(target):
    """One element of 16 is normalised to 4, weighted to 80,000, and shared between two."""
    q, k, v = (placed(torch.eye(16)[None, :1], FP16) for _ in range(3))
    weight, q_out = filled((16,), 20_000, FP16), poisoned(q.shape, FP16)
    cache = KvCache(*(poisoned((1, 1, 1, 16), FP16) for _ in range(2)), "nhd")
    norms = {"q_norm_weight": weight, "k_norm_weight": weight}
    call = Call(tenon.rope_and_cache, q, k, v, _rotation(0.5, 0.5), cache, int64([0]), q_out=q_out, **norms)
    turned = 40_000 * (torch.eye(16)[0] + torch.eye(16)[8])
    target.check(call.expect(Near(q_out, turned), Near(cache.k, turned), Near(cache.v, v[0, 0].clone())))


def test_latent_rows_that_their_scales_bring_back(target):
    q_rope, k_rope = (placed(_halves(32768, 49152).view(shape), FP16) for shape in ((1, 1, 16), (1, 16)))
    cache, q_out = (poisoned((1, 1, 32), target.fp8) for _ in range(2))
    call = Call(
        tenon.mla_prepare,
        *(filled((1, 1, 16), 512, FP16), q_rope, filled((1, 16), 512, FP16), k_rope),
        *(_rotation(1, 1), cache, int64([0])),
        q_scale=scalar(512),
        kv_scale=scalar(512),
        q_out=q_out,
    )
    row = torch.cat([_halves(1, 1), _halves(-32, 160)])
    target.check(call.expect(Near(q_out, row), Near(cache, row)))


def test_products_that_cancel(target):
    """Each half of K adds up to 2^31, whichever way it is split."""
    weight = torch.full((16, 2048), 256.0)
    weight[:, 1024:] *= -1
    out = poisoned((3, 16), FP16)
    call = Call(
        tenon.linear, filled((3, 2048), 8192, FP16), placed(weight, FP16), filled((16,), 7, FP16), out=out
    )
    target.check(call.expect(Near(out, 7.0)))


def test_the_norm_of_a_sum_past_the_range(target):
    x, residual = (filled((2, 64), 49152, FP16) for _ in range(2))
    out, residual_out = (poisoned(x.shape, FP16) for _ in range(2))
    call = Call(tenon.add_rms_norm, x=x, residual=residual, weight=None, out=out, residual_out=residual_out)
    target.check(call.expect(Near(out, 1.0), Near(residual_out, math.inf)))
