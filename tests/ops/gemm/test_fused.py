"""Linear layers with the step after or before them: one launch on some kernels, and two on the others."""

import pytest
import torch

import tenon
from tenon._testing.gemm import batched_linear_call, gated_linear_call, quantizing_linear_call
from tenon._testing.memory import BF16, FP16, FP32, Mirror
from tests.support.cases import case, check_each, in_types, large
from tests.support.process import vast

GATED = [
    case(m=1, n=8, k=8),
    case(m=9, n=41, k=600, bias=True, activation="gelu_tanh"),
    case(m=33, n=24, k=72, activation="swiglu", limit=1.5),
    case(m=(2, 3), n=16, k=61, activation="gelu", out_pad=3),
    case(m=130, n=72, k=64, pad=8, out_pad=8),
    case(m=2, n=8, k=0, bias=FP32),
    large(m=8, n=12288, k=4096),
    large(m=2100, n=3584, k=1024),
]
QUANTIZING = [
    case(m=1, n=16, k=16),
    case(m=3, n=144, k=2320, bias=BF16, by_column=True),
    case(m=8, n=48, k=400, shuffled=True, weight_k=512, pad=8),
    case(m=20, n=130, k=131, out=FP32),
    case(m=2, n=8, k=0, bias=FP16),
    # In slices of x: whole and partial ones, and those that a long row leaves short
    case(m=37, n=40, k=272, out=FP32, bias=FP32, pad=8),
    case(m=5, n=16, k=7184),
    large(m=128, n=128, k=2048),
    large(m=2, n=7168, k=7168),
    large(m=700, n=2112, k=7168),
]
SWAPPED, TRANSPOSED = (1, 0, 2), (0, 2, 1)
UNQUANTISED = [
    case(shape=(2, 3, 72, 128), codes="none", x_order=SWAPPED, weight_order=TRANSPOSED),  # As W_UK is stored
    case(shape=(2, 17, 40, 520), codes="none", x_order=SWAPPED, out_order=SWAPPED),
    case(shape=(1, 2, 9, 37), codes="none", weight_order=TRANSPOSED, bias=FP32, out_scale=0.3),
]

test_gated_linear = check_each(gated_linear_call, in_types(GATED))
test_quantizing_linear = check_each(quantizing_linear_call, in_types(QUANTIZING))
test_batched_linear_in_16_bits = check_each(batched_linear_call, in_types(UNQUANTISED))


@pytest.mark.only_on("gpu", "model", reason="the CPU has no fused kernel")
def test_a_decode_is_one_launch_and_the_plan_shows_any_other(target):
    def kernels(call):
        return [step.kernel for step in target.plan(call).steps]

    assert kernels(gated_linear_call(1, 64, 256)) == ["gpu.gated_linear_stream"]
    assert kernels(gated_linear_call(1, 64, 256, activation="gelu")) in (  # By the number of SMs
        ["gpu.linear_stream", "gpu.activation"],
        ["gpu.linear_narrow", "gpu.activation"],
    )
    assert kernels(quantizing_linear_call(target.fp8_type, m=1, k=256)) == ["gpu.quantizing_linear_stream"]
    wide = quantizing_linear_call(target.fp8_type, m=40, n=16384, k=2048)  # Every block would quantise x
    assert kernels(wide)[0] == "gpu.quantize"
    assert kernels(quantizing_linear_call(target.fp8_type, m=300, k=256))[0] == "gpu.quantize"


@pytest.mark.only_on("gpu", "model", reason="the CPU has no fused kernel")
def test_a_forced_fused_kernel_says_why_it_cannot_run(target):
    call = gated_linear_call(activation="gelu")
    with pytest.raises(RuntimeError, match="expected silu, gelu_tanh or swiglu"):
        target.plan_in_place(call.operator, Mirror(target.device)(call.arguments), "gpu.gated_linear_stream")


def test_rows_pass_between_two_launches_in_slices(target):
    with target.device:
        x, weight, out = vast((70_000, 64), BF16), vast((16384, 64), BF16), vast((70_000, 8192), BF16)
    plan = target.plan_in_place(
        tenon.gated_linear, {"x": x, "weight": weight, "activation": "gelu", "out": out}
    )
    assert len(plan.steps) == 2 * 5
    assert plan.workspace_bytes <= 1 << 30


@pytest.mark.large
@pytest.mark.only_on("gpu", reason="it takes a gigabyte")
def test_each_slice_has_its_own_rows(target):
    x, weight = (torch.randn(rows, 64, device=target.device).to(BF16) for rows in (20_000, 16384))
    with target.force():
        expected = tenon.gated_activation(tenon.linear(x, weight), "gelu")
        assert len(tenon.plan(tenon.gated_linear, x, weight, None, "gelu").steps) == 4
        torch.testing.assert_close(tenon.gated_linear(x, weight, None, "gelu"), expected)
