"""The suite's own tools must notice small faults."""

import math
import os

import pytest
import torch

from tenon import reference
from tenon._testing.attention import paged_call
from tenon._testing.gemm import linear_call
from tenon._testing.judge import Near, half_ulp
from tenon._testing.memory import Mirror, filled, int32
from tenon._testing.norm import rms_norm_call
from tests.support.targets import dirty_workspace


def test_half_ulp():
    magnitudes = torch.tensor([0.0, 1.0, 1.99, 2.0, 448.0], dtype=torch.float64)
    assert half_ulp(magnitudes, torch.float8_e4m3fn).tolist() == [2**-10, 2**-4, 2**-4, 2**-3, 16]


@pytest.mark.parametrize(
    ("value", "result", "right"),
    [
        (1.003, 1.0, True),
        (1.005, 1.0, False),
        (1.0, math.nan, False),
        (1.0, math.inf, False),
        (-math.inf, -math.inf, True),
        (-math.inf, math.inf, False),
        (-math.inf, -1e38, False),
        (math.nan, 7.0, True),
        (math.nan, math.nan, False),
    ],
)
def test_near(value, result, right):
    assert (Near(filled((1,), 7), value).fault(filled((1,), result)) == "") == right


def test_the_reference_runs_once_and_only_when_it_is_needed(monkeypatch):
    runs, rms_norm = [], reference.rms_norm
    monkeypatch.setattr(reference, "rms_norm", lambda **inputs: runs.append(1) or rms_norm(**inputs))
    call = rms_norm_call()
    assert not runs
    assert len(call.expectations) == len(call.expectations) == len(runs) == 1


def faults_after(call, damage):
    """Write the ideal result, then damage the arguments."""
    mirror = Mirror("cpu")
    for expectation in call.expectations:
        mirror(expectation.tensor).copy_(expectation.value)
    assert call.faults(mirror) == []
    damage(mirror(call.arguments))
    return "\n".join(call.faults(mirror))


def test_one_element_off_by_two_steps_is_found():
    torch.default_generator.manual_seed(0)
    faults = faults_after(linear_call(), lambda arguments: arguments["out"].view(torch.int16)[1, 2].add_(2))
    assert faults.startswith("out: 1 of 96 elements")


def test_a_write_past_a_row_or_to_an_input_is_found():
    def overrun(arguments):
        arguments["out"].as_strided((1, 65), (0, 1))[0, 64] = 0

    assert "2 bytes outside the outputs changed" in faults_after(rms_norm_call(pad=8), overrun)
    assert "from the start of x" in faults_after(rms_norm_call(), lambda arguments: arguments["x"][0].zero_())


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (lambda: rms_norm_call(round_steps=True), {"round_steps": False}),
        (lambda: rms_norm_call(add=True, round_steps=True), {"round_steps": False}),
        (lambda: paged_call(None, kv_lens=[2000]), {"kv_lens": int32([1999])}),
    ],
)
def test_a_nearly_right_operator_is_found(build, change):
    torch.default_generator.manual_seed(0)
    call, mirror = build(), Mirror("cpu")
    call.operator(**mirror(call.arguments | change))
    assert call.faults(mirror)


@pytest.mark.once_per_device
@pytest.mark.parametrize("size", [1000, 3 << 20])
def test_a_workspace_is_dirty(target, size):
    if target.is_gpu and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):
        pytest.skip("PyTorch's caching allocator is switched off")
    with dirty_workspace(target.device, size, 0xA5):
        workspace = torch.empty(size, dtype=torch.uint8, device=target.device)
    assert (workspace.cpu() == 0xA5).all()
