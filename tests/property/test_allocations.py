"""Drawn calls write every byte of the outputs that Tenon allocates."""

import pytest

from tests.property.drawers import DRAWERS
from tests.support.allocations import written

_RETURN_NOTHING = ("write_cache", "write_mla_cache")
_OUTPUTS = {
    "rope": ["q_out", "k_out"],
    "rope_and_cache": ["q_out"],
    "rms_norm_quantize": ["out"],
    "mla_prepare": ["q_out"],
    "route": ["weights", "ids"],
}


def without_outputs(call):
    operator = call.operator.__name__
    outputs = _OUTPUTS.get(operator, ["out", "residual_out"])
    if operator == "mla_prepare" and call["cache"].itemsize > 1:  # The query then has 16 bits too.
        outputs = [*outputs, "q_scale"]
    return {name: value for name, value in call.arguments.items() if name not in outputs}


@pytest.mark.parametrize("operator", [name for name in DRAWERS if name not in _RETURN_NOTHING])
def test_drawn_calls_write_all_that_they_allocate(target, operator, draws):
    def check(draw):
        call = draw.call(target)
        with target.force():
            written(target.device, call.operator, **without_outputs(call))

    draws.check(check, 500 if target.is_gpu else 78 if target.runs_gpu_code else 156)
