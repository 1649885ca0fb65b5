"""Calls that run at once share no workspace or counters. Each has its own data, which sharing would mix."""

import subprocess
import sys

import pytest
import torch

import tenon
from tenon._testing.attention import paged_call
from tenon._testing.gemm import linear_call
from tenon._testing.mla import mla_call
from tenon._testing.moe import moe_call

pytestmark = pytest.mark.large

# Each splits a sum, and most leave room on the GPU for a second call.
BUILDERS = {
    "linear": lambda _: linear_call(m=4, n=384, k=7168),
    "attention": lambda fp8: paged_call(fp8, kv_lens=[6000, 900], heads=(8, 2), size=128),
    "small attention": lambda fp8: paged_call(fp8, kv_lens=[2000], heads=(4, 1), size=128),
    "mla": lambda fp8: mla_call(fp8, kv_lens=[6000, 900], heads=16),
    "moe": lambda fp8: moe_call(fp8, tokens=8, experts=16, top_k=4, size=(2048, 256)),
}


def run(call, times=1):
    return [call.operator(**call.arguments | {"out": None}) for _ in range(times)]


def held_streams():
    """Two streams that wait a while, so that launches queue up on both and then overlap."""
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
    return streams


def on_two_streams(calls):
    streams, results = held_streams(), [[], []]
    for _ in range(50):
        for call, stream, outs in zip(calls, streams, results, strict=True):
            with torch.cuda.stream(stream):
                outs.extend(run(call))
    return results


def in_two_graphs(calls):
    """PyTorch captures both on one stream."""
    graphs, results = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for call, graph in zip(calls, graphs, strict=True):
        with torch.cuda.graph(graph):
            results.append(run(call, 50))
    for graph, stream in zip(graphs, held_streams(), strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    return results


def in_two_branches_of_a_graph(calls):
    graph, branch = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        branch.wait_stream(torch.cuda.current_stream())
        results = [run(calls[0], 50)]
        with torch.cuda.stream(branch):
            results.append(run(calls[1], 50))
        torch.cuda.current_stream().wait_stream(branch)
    graph.replay()
    torch.cuda.synchronize()
    return results


@pytest.mark.parametrize("together", [on_two_streams, in_two_graphs, in_two_branches_of_a_graph])
@pytest.mark.parametrize("name", BUILDERS)
def test_two_calls_at_once(target, name, together):
    calls = [BUILDERS[name](target.fp8_type) for _ in range(2)]
    for kernel in target.candidates(calls[0]):
        with target.force(kernel):
            results = together(calls)
        torch.cuda.synchronize()
        for call, outs in zip(calls, results, strict=True):
            assert not call.expectations[0].fault(outs[0]), kernel
            assert (torch.stack(outs) == outs[0]).all(), kernel


@pytest.mark.parametrize("name", ["attention", "mla"])
def test_the_kept_counters_are_used_and_left_zero(target, name):
    """A plan's workspace has room for counters, which a call that gets the back end's does not allocate."""

    def requested():
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"]

    call = BUILDERS[name](target.fp8_type)
    planned = target.plan(call).workspace_bytes
    for mode in (tenon.check_indices(), torch.cuda.graph(torch.cuda.CUDAGraph()), tenon.check_indices()):
        with target.force(), mode:  # Debug mode reports a counter that is not zero.
            before = requested()
            call.operator(**call.arguments)
            assert requested() - before < planned


FIRST_CALL = """
import torch, tenon
from tenon._testing.attention import paged_call

with torch.device("cuda"):
    call = paged_call(None, kv_lens=[6000, 900], heads=(8, 2), size=128, lse=False)
arguments = call.without("out")
{}
"""
CAPTURED = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = tenon.paged_attention(**arguments)
for _ in range(3):
    out.zero_()
    graph.replay()
    assert not call.expectations[0].fault(out)
"""
# Its warm-up runs eagerly in the graph's pool, and it then looks there for memory that is still in use.
COMPILED = """
attend = torch.compile(lambda: tenon.paged_attention(**arguments), mode="reduce-overhead", fullgraph=True)
for _ in range(5):
    assert not call.expectations[0].fault(attend().clone())
assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
"""


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("program", [CAPTURED, COMPILED], ids=["captured", "compiled"])
def test_the_first_call_of_a_process_may_be_in_a_graph(program):
    subprocess.run([sys.executable, "-c", FIRST_CALL.format(program)], check=True, timeout=300)
