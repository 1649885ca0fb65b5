"""The CPU kernels with the deepest frames fit in the stack that the manual states."""

import pytest
import torch

from tenon._testing.attention import paged_call, varlen_call
from tenon._testing.gemm import batched_linear_call, scaled_linear_call
from tenon._testing.memory import BF16, FP16
from tenon._testing.mla import mla_call
from tenon._testing.moe import moe_call
from tenon._testing.routing import route_call, sort_call
from tests.support.stacks import DOCUMENTED_STACK, stack_bytes

CALLS = {
    "prefill": lambda _: varlen_call(q_lens=[40], size=256, dtype=FP16),
    "decode": lambda fp8: paged_call(fp8, size=256, dtype=FP16, layout="classic", fp8=True),
    "mla, tiled": lambda fp8: mla_call(fp8, heads=128, dtype=FP16, fp8=True),
    "mla, streamed": lambda fp8: mla_call(fp8, heads=1, dtype=FP16, fp8=True, fp8_q=True),
    "moe, tiled": lambda fp8: moe_call(fp8, 40, 2, 2, (64, 32), bias=BF16),
    "moe, tiled in blocks": lambda fp8: moe_call(fp8, 40, 2, 2, (128, 128), scheme="block"),
    "moe, tiled in mxfp4": lambda fp8: moe_call(fp8, 40, 2, 2, (64, 32), scheme="mxfp4"),
    "moe, streamed": lambda fp8: moe_call(fp8, 1, 2, 2, (64, 32), scheme="token", codes=torch.int8),
    "route": lambda _: route_call(2, 2048),
    "sort_experts": lambda _: sort_call(experts=2048),
    "scaled_linear, streamed": lambda fp8: scaled_linear_call(fp8, 1, 32, 64),
    "batched_linear": lambda fp8: batched_linear_call(fp8, (2, 20, 32, 64)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_fits_the_stack(target, name):
    if target.runs_gpu_code:
        pytest.skip("concerns the CPU back ends")
    assert stack_bytes(target, CALLS[name](target.fp8_type)) <= DOCUMENTED_STACK
