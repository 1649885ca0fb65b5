"""Keys that weigh next to nothing beside a heavy one still count, for together they may make the result."""

import math

import pytest
import torch

import tenon
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Near
from tenon._testing.memory import BF16, FP16, int32, poisoned, scalar
from tests.support.cases import case

PAGE = 64

# The heavy key's logit is `gap` above the others', and it lies at the fraction `place` of the keys.
CASES = [
    case(gap=17.5),
    case(gap=27.0, value=2.0**15, place=0.5),
    case(gap=27.0, value=2.0**15, fp8=True),
    case(gap=45.0, dtype=BF16, fp8=True),
    case(gap=200.0, value=2.0**15, heavy_value=1),
]


def expect_mean(call, keys, gap, value, heavy_value):
    """A weight is rounded to 16 bits; in the heavy key's own run of 128, by up to 2^-36 of that key's.

    The fp32 sums are rounded once for every 32 keys, and all the same way, as their terms are equal.
    """
    out, weight = call["out"], math.exp(-gap)
    mean = value * (heavy_value + (keys - 1) * weight) / (1 + (keys - 1) * weight)
    relative = torch.finfo(out.dtype).eps / 2 + (keys / 32 + 8 * gap) * ROUNDOFF
    return call.expect(Near(out, mean, relative * mean + 127 * value * min(weight, 2**-36)))


def pages(rows, dtype):
    """Return the rows as a cache, its block table and their count."""
    return (
        rows.to(dtype).unflatten(0, (-1, PAGE)),
        int32([list(range(len(rows) // PAGE))]),
        int32([len(rows)]),
    )


def attention_call(target, keys, gap, value=1.0, heavy_value=0, place=0.0, dtype=FP16, fp8=False):
    """The faint keys have V = `value`, and the heavy one `heavy_value` times that."""
    q, k, v = torch.zeros(17, 1, 8, dtype=dtype), torch.zeros(keys, 1, 8), torch.ones(keys, 1, 8)
    heavy, stored = int(place * keys), target.fp8 if fp8 else dtype
    q[..., 0], k[heavy, :, 0], v[heavy] = 1, 1, heavy_value
    k, *batch = pages(k, stored)
    v, *_ = pages(v if fp8 else v * value, stored)
    cache = tenon.KvCache(k, v, "nhd", None, scalar(value) if fp8 else None)
    call = Call(
        tenon.paged_attention, q, cache, *batch, scale=gap, causal=False, out=poisoned(q.shape, dtype)
    )
    return expect_mean(call, keys, gap, value, heavy_value)


def mla_call(target, keys, gap, value=1.0, heavy_value=0, place=0.0, dtype=FP16, fp8=False):
    """Likewise, with the scores in the rope part."""
    q, rows = torch.zeros(1, 9, 576, dtype=dtype), torch.zeros(keys, 576)
    heavy = int(place * keys)
    q[..., 512], rows[:, :512] = 1, 1
    rows[heavy, :512], rows[heavy, 512] = heavy_value, 1
    call = Call(
        tenon.mla_attention,
        *(*q.split([512, 64], -1), *(pages(rows, target.fp8) if fp8 else pages(rows * value, dtype))),
        scale=gap / value,
        kv_scale=scalar(value) if fp8 else None,
        out=poisoned((1, 9, 512), dtype),
    )
    return expect_mean(call, keys, gap, value, heavy_value)


@pytest.mark.parametrize("settings", CASES)
def test_attention(target, settings):
    target.check(attention_call(target, 2048 if target.kind == "model" else 131_072, **settings))


@pytest.mark.parametrize("settings", CASES)
def test_mla(target, settings):
    target.check(mla_call(target, 512 if target.kind == "model" else 8192, **settings))


@pytest.mark.only_on("cpu", "gpu", reason="too slow for a wave model")
def test_a_long_context_is_right_to_the_last_bit(target):
    call = attention_call(target, 131_072, 17.5)
    target.check(call.but().expect(Near(call["out"], 131_071 / (math.exp(17.5) + 131_071), 2**-19)))


@pytest.mark.only_on("cpu", reason="a matrix unit may drop a term below 2^-24 of its sum")
def test_faint_keys_add_to_a_heavy_key_on_the_cpu(target):
    call = attention_call(target, 131_072, 17.5, heavy_value=1)
    many = call.but(q=call["q"].repeat(4, 1, 1), out=poisoned((68, 1, 8), FP16))  # Too many rows to be split
    target.check(expect_mean(many, 131_072, 17.5, 1.0, 1))


def test_small_values_count_beside_a_large_one_that_has_no_weight(target):
    """With a scale for each token, the weights carry the values' scales."""
    keys, small = 2048, 1.1e-4
    call = attention_call(target, keys, -60.0, heavy_value=1, fp8=True)
    scales = torch.full((keys // PAGE, 1, PAGE), small)
    scales[0, 0, 0] = 6e4
    call = call.with_field("cache.v_scale", scales)
    target.check(call.expect(Near(call["out"], small, small * torch.finfo(FP16).eps / 2)))
