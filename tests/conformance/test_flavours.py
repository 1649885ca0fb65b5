"""An fp8 flavour that the device lacks is refused, never misread. The CPU takes both."""

import pytest

from tests.support.errors import raises
from tests.support.samples import CASES, core_name, listed


@pytest.mark.parametrize(("operator", "settings", "argument"), listed("fp8"), ids=str)
def test_the_other_flavour(target, operator, settings, argument):
    call = CASES[operator].call(lambda _: target.other_fp8, **settings)
    if not target.runs_gpu_code:
        target.check(call)
        return
    came, expected = (str(dtype).removeprefix("torch.") for dtype in (target.other_fp8, target.fp8))
    raises(
        target, call, RuntimeError, f"^{core_name(call)}: {argument} has type {came}, expected {expected},"
    )


@pytest.mark.parametrize(
    ("operator", "settings", "name"),
    [
        ("write_cache", {"fp8": True}, "cache.v"),
        ("paged_attention", {"fp8": True}, "cache.v"),
        ("scaled_linear", {}, "weight.codes"),
        *(("moe", {"scheme": "token", "quantised_x": True}, name) for name in ("x", "w2.weight")),
    ],
    ids=str,
)
def test_arguments_of_different_flavours(target, operator, settings, name):
    call = CASES[operator].call(target.fp8_type, **settings)
    complaint = f"{CASES[operator].reported_name(name)} has type float8_e4m3fn(uz)?, expected float8_e4m3fn"
    mixed = call.with_field(name, call.tensors()[name].view(target.other_fp8))
    raises(target, mixed, ValueError, f"^{core_name(call)}: {complaint}")
