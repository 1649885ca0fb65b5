"""An fp8 flavour that the device lacks is refused, never misread. The CPU takes both."""

import pytest

from tests.support.attention import merge_call, paged_call
from tests.support.memory import Mirror
from tests.support.rope import rope_and_cache_call, write_cache_call
from tests.support.samples import core_name


@pytest.mark.parametrize(
    ("build", "option", "argument"),
    [
        (write_cache_call, "fp8", "cache.k"),
        (rope_and_cache_call, "fp8", "cache.k"),
        (paged_call, "fp8", "cache.k"),
        (paged_call, "fp8_out", "out"),
        (merge_call, "fp8_out", "out"),
    ],
)
def test_the_other_flavour(target, build, option, argument):
    call, mirror = build(lambda _: target.other_fp8, **{option: True}), Mirror(target.device)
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
