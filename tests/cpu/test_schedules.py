"""Calls that cross the CPU kernels' own boundaries (slabs, splits, waves), on any number of threads."""

import math

import pytest
import torch

import tenon
from tests.support.process import threads
from tests.support.samples import labelled

CALLS = labelled("threaded")

pytestmark = pytest.mark.only_on("cpu", reason="concerns the CPU back ends")


@pytest.mark.parametrize("name", CALLS)
def test_the_number_of_threads_changes_no_bit(target, name):
    call = CALLS[name](target.fp8_type)
    with threads(1):
        again = target.as_repeated(call)
    for count in (2, 5):
        with threads(count):
            assert again.faults(target.run(call)) == []


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_both_weight_layouts_give_the_same_bits(target, tokens):
    x, weight = torch.randn(tokens, 328).bfloat16(), torch.randn(80, 328).bfloat16()
    with target.force():
        shuffled = tenon.linear(x, tenon.shuffle_weight(weight), layout="shuffled", out_dtype=torch.float32)
        assert torch.equal(shuffled, tenon.linear(x, weight, out_dtype=torch.float32))


@pytest.mark.parametrize("row", [1, 2, 4, 8])
def test_an_infinite_query_leaves_the_rows_in_its_vector_alone(target, row):
    """Only row 0 has a peak that keeps rising, so its sums alone ask to be rescaled."""
    q = torch.zeros(16, 1, 32, dtype=torch.bfloat16)
    q[0] = 1
    k = torch.linspace(0.1, 1, 200)[:, None, None].repeat(1, 1, 32).bfloat16()
    v = torch.randn(200, 1, 32).bfloat16()
    starts = [torch.tensor([0, len(x)], dtype=torch.int32) for x in (q, k)]
    with target.force():
        clean = tenon.varlen_attention(q, k, v, *starts)
        q[row, 0, 0] = math.inf
        assert torch.equal(tenon.varlen_attention(q, k, v, *starts)[0], clean[0])
