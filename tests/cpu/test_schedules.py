"""Calls that cross the CPU kernels' own boundaries (slabs, splits, waves), on any number of threads."""

import math

import pytest
import torch

import tenon
from tenon._testing.attention import paged_call, varlen_call
from tenon._testing.gemm import batched_linear_call, linear_call, scaled_linear_call
from tenon._testing.judge import Same
from tenon._testing.mla import merge_parts_call, mla_call, prepare_call
from tenon._testing.moe import moe_call
from tenon._testing.norm import layer_norm_call
from tenon._testing.quant import quantize_call
from tenon._testing.routing import route_call, sort_call

CALLS = {
    "linear, streamed": lambda _: linear_call(m=1, n=300, k=530, out=torch.float32),
    "linear, several groups": lambda _: linear_call(m=600, n=130, k=200),
    "linear, several slabs": lambda _: linear_call(m=270, n=80, k=2104, shuffled=True, bias=True),
    "int8, streamed": lambda fp8: scaled_linear_call(fp8, 1, 300, 530, torch.int8, out=torch.float32),
    "blocks, several slabs": lambda fp8: scaled_linear_call(
        fp8, 270, 144, 2112, scales="block", shuffled=True
    ),
    "batched": lambda fp8: batched_linear_call(fp8, (5, 20, 70, 200)),
    "one scale for the tensor": lambda fp8: quantize_call(fp8, (70, 1000), group="tensor"),
    "prefill": lambda _: varlen_call(q_lens=[150, 1, 40], kv_lens=[300, 90, 40], causal=True),
    "split decode": lambda fp8: paged_call(fp8, kv_lens=[1500, 0, 600], heads=(3, 1), sinks=True),
    "split panel": lambda fp8: paged_call(fp8, kv_lens=[1100], q_lens=5, heads=(8, 1), window=(900, -1)),
    "norm": lambda _: layer_norm_call(shape=(70, 1000)),
    "mla, split and streamed": lambda fp8: mla_call(fp8, kv_lens=[1500, 0, 600, 9], heads=3, fp8=True),
    "mla, split jobs of two panels": lambda fp8: mla_call(fp8, kv_lens=[800, 2], q_lens=3, heads=67),
    "mla, every partial result in use": lambda fp8: mla_call(fp8, kv_lens=[48 * 256], heads=9, size=(24, 8)),
    "mla, parts that see no key": lambda fp8: mla_call(fp8, kv_lens=[520], q_lens=520, heads=1, size=(24, 8)),
    "mla_prepare": lambda fp8: prepare_call(fp8, tokens=90, queries=20, fp8=True, fp8_q=True, skips=True),
    "merge_parts": lambda _: merge_parts_call((5, 9, 3, 600), empties=True),
    "route": lambda _: route_call(70, 96, bias=torch.float32, groups=8, kept_groups=3),
    "sort, several shares": lambda _: sort_call(7001, 4, 50, among=60, skips=True),
    "moe, several waves of each kind": lambda fp8: moe_call(
        fp8, 1000, 81, 1, (64, 32), routing=[1] * 70 + [9] * 9 + [257, 592], scheme="tensor", exact=True
    ),
    "moe, several pieces of a row": lambda fp8: moe_call(fp8, 20, 2, 2, (1040, 1040), bias=torch.float32),
    "moe, mxfp4": lambda fp8: moe_call(
        fp8, 24, 3, 1, (288, 96), routing=[1, 3, 20], scheme="mxfp4", shuffled=True, interleaved=True
    ),
}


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
