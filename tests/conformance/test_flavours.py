"""An fp8 flavour that the device lacks is refused, never misread. The CPU takes both."""

import pytest

from tenon._testing.attention import paged_call
from tenon._testing.cache import write_cache_call
from tenon._testing.gemm import scaled_linear_call
from tenon._testing.memory import Mirror
from tenon._testing.moe import moe_call
from tests.support.samples import CASES, core_name, listed


@pytest.mark.parametrize(("operator", "settings", "argument"), listed("fp8"), ids=str)
def test_the_other_flavour(target, operator, settings, argument):
    call, mirror = CASES[operator].call(lambda _: target.other_fp8, **settings), Mirror(target.device)
    if not target.runs_gpu_code:
        target.check(call)
        return
    came, expected = (str(dtype).removeprefix("torch.") for dtype in (target.other_fp8, target.fp8))
    message = f"^{core_name(call)}: {argument} has type {came}, expected {expected},"
    with target.force(), pytest.raises(RuntimeError, match=message):
        call.operator(**mirror(call.arguments))
    assert call.but().faults(mirror) == []


@pytest.mark.parametrize("build", [write_cache_call, paged_call])
def test_keys_and_values_of_different_flavours(target, build):
    call = build(target.fp8_type, fp8=True)
    cache = call["cache"]
    with pytest.raises(ValueError, match=r"cache\.v has type float8_e4m3fn(uz)?, expected float8_e4m3fn"):
        target.plan(call.but(cache=cache._replace(v=cache.v.view(target.other_fp8))))


def test_operands_of_different_flavours(target):
    call = scaled_linear_call(target.fp8_type)
    weight = call["weight"]
    message = r"^scaled_linear: weight has type float8_e4m3fn(uz)?, expected float8_e4m3fn"
    with pytest.raises(ValueError, match=message):
        target.plan(call.but(weight=weight._replace(codes=weight.codes.view(target.other_fp8))))


@pytest.mark.parametrize("name", ["x", "w2.weight"])
def test_experts_and_tokens_of_different_flavours(target, name):
    call = moe_call(target.fp8_type, scheme="token", quantised_x=True)
    with pytest.raises(
        ValueError, match=rf"^moe: {name} has type float8_e4m3fn(uz)?, expected float8_e4m3fn"
    ):
        target.plan(call.with_field(name, call.tensors()[name].view(target.other_fp8)))
