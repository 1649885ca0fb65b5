"""The same input gives the same bits, whatever the workspace held and whichever thread calls."""

import concurrent.futures
import functools

import pytest
import torch

from tenon._testing.attention import paged_call, varlen_call
from tenon._testing.gemm import linear_call, scaled_linear_call
from tenon._testing.judge import Same
from tenon._testing.memory import Mirror
from tenon._testing.mla import mla_call
from tenon._testing.moe import moe_call
from tenon._testing.norm import layer_norm_call, rms_norm_call
from tenon._testing.quant import quantize_call
from tenon._testing.routing import sort_call
from tests.support.samples import SAMPLES

# Calls that split a sum, where the order of the parts could vary
SMALL = {
    "rms_norm": lambda _: rms_norm_call(shape=(3, 9000), dtype=torch.float32),
    "layer_norm": lambda _: layer_norm_call(shape=(3, 9000), dtype=torch.float32),
    "linear": lambda _: linear_call(m=4, n=48, k=4096, out=torch.float32),
    "block linear": lambda fp8: scaled_linear_call(fp8, 4, 32, 2048, scales="block", out=torch.float32),
    "quantize": lambda fp8: quantize_call(fp8, shape=(40, 520), group="tensor"),
    "prefill": lambda _: varlen_call(q_lens=[70, 9], kv_lens=[200, 9], heads=(2, 1), causal=True),
    "decode": lambda fp8: paged_call(fp8, kv_lens=[2000, 3, 500], heads=(4, 1)),
    "mla": lambda fp8: mla_call(fp8, kv_lens=[400, 3, 70], heads=2),
    "sort": lambda _: sort_call(tokens=300, top_k=4, among=9),
    "moe": lambda fp8: moe_call(fp8, tokens=4, experts=8, top_k=8, size=(64, 32), skips=True),
    "moe by tensor": lambda fp8: moe_call(
        fp8, size=(512, 32), scheme="tensor", skips=True, live=4, exact=False
    ),
    "moe by blocks": lambda fp8: moe_call(fp8, size=(160, 144), experts=2, scheme="block", exact=False),
}
FULL_SIZE = {
    "linear decode": lambda _: linear_call(m=16, n=2112, k=7168, out=torch.float32),
    "linear prefill": lambda _: linear_call(m=8192, n=512, k=4096, out=torch.float32),
    "block decode": lambda fp8: scaled_linear_call(fp8, 16, 2112, 7168, scales="block"),
    "block prefill": lambda fp8: scaled_linear_call(fp8, 8192, 512, 4096, scales="block"),
    "prefill": lambda _: varlen_call(q_lens=[1500, 700], heads=(16, 4), size=128, causal=True),
    "decode": lambda fp8: paged_call(fp8, kv_lens=[8192, 3, 5000], heads=(32, 8), size=128),
    "mla": lambda fp8: mla_call(fp8, kv_lens=[8192, 3, 5000], q_lens=2, heads=16, fp8=True),
    **{
        f"moe {scheme} {tokens}": functools.partial(
            moe_call, tokens=tokens, experts=16, top_k=8, size=(3584, 384), scheme=scheme, exact=False
        )
        for scheme in ("none", "tensor", "token", "block", "mxfp4")
        for tokens in (8, 300)
    },
}


def same_as(call, mirror):
    """The call, expecting the very bits that it gave in `mirror`, which must be right."""
    assert call.faults(mirror) == []
    return call.but().expect(*(Same(e.tensor, mirror.fetch(e.tensor)) for e in call.expectations))


@pytest.mark.parametrize("name", SMALL)
def test_the_workspace_may_hold_anything(target, name):
    call = SMALL[name](target.fp8_type)
    for kernel in target.candidates(call):
        again = same_as(target.as_judged(call, kernel), target.run(call, kernel))
        for byte in (0x00, 0x01, 0x7F):
            assert again.faults(target.run(call, kernel, byte)) == [], kernel


@pytest.mark.parametrize("name", SMALL)
def test_repeated_runs(target, name):
    call = SMALL[name](target.fp8_type)
    again = same_as(target.as_judged(call, target.plan(call).kernel), target.run(call))
    # A wave model is slow, and under a sanitizer so is a GPU, which has the full-size test below.
    for _ in range(2 if target.runs_gpu_code else 100):
        assert again.faults(target.run(call)) == []


@pytest.mark.large
@pytest.mark.parametrize("name", FULL_SIZE)
def test_a_hundred_full_size_runs(target, name):
    call = FULL_SIZE[name](target.fp8_type).but(out=None)
    for kernel in target.candidates(call):
        with target.force(kernel):
            first = call.operator(**call.arguments)
            differences = sum((call.operator(**call.arguments) != first).sum() for _ in range(100))
        assert differences == 0, kernel


def test_calls_from_several_threads(target):
    calls = [build(target.fp8_type) for build in SAMPLES.values()]
    serial = [same_as(call, target.run(call)) for call in calls]

    def run(call):
        mirror = Mirror(target.device)
        with target.force():
            call.operator(**mirror(call.arguments))
        return call.faults(mirror)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(run, serial * 3))
