"""Calls that cross the CPU kernels' own boundaries (slabs, splits, waves), on any number of threads."""

import math

import pytest
import torch

import tenon
from tenon._testing.judge import Same
from tests.support.samples import labelled

CALLS = labelled("threaded")


@pytest.fixture
def cpu(target):
    if target.runs_gpu_code:
        pytest.skip("concerns the CPU back ends")
    threads = torch.get_num_threads()
    yield target
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", CALLS)
def test_the_number_of_threads_changes_no_bit(cpu, name):
    call = CALLS[name](cpu.fp8_type)
    torch.set_num_threads(1)
    alone = cpu.run(call)
    assert call.faults(alone) == []
    again = call.but().expect(*(Same(e.tensor, alone.fetch(e.tensor)) for e in call.expectations))
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert again.faults(cpu.run(call)) == []


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_both_weight_layouts_give_the_same_bits(cpu, tokens):
    x, weight = torch.randn(tokens, 328).bfloat16(), torch.randn(80, 328).bfloat16()
    with cpu.force():
        shuffled = tenon.linear(x, tenon.shuffle_weight(weight), layout="shuffled", out_dtype=torch.float32)
        assert torch.equal(shuffled, tenon.linear(x, weight, out_dtype=torch.float32))


@pytest.mark.parametrize("row", [1, 2, 4, 8])
def test_an_infinite_query_leaves_the_rows_in_its_vector_alone(cpu, row):
    """Only row 0 has a peak that keeps rising, so its sums alone ask to be rescaled."""
    q = torch.zeros(16, 1, 32, dtype=torch.bfloat16)
    q[0] = 1
    k = torch.linspace(0.1, 1, 200)[:, None, None].repeat(1, 1, 32).bfloat16()
    v = torch.randn(200, 1, 32).bfloat16()
    starts = [torch.tensor([0, len(x)], dtype=torch.int32) for x in (q, k)]
    with cpu.force():
        clean = tenon.varlen_attention(q, k, v, *starts)
        q[row, 0, 0] = math.inf
        assert torch.equal(tenon.varlen_attention(q, k, v, *starts)[0], clean[0])
