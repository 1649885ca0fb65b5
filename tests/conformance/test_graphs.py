"""CUDA graphs. Capture fails if a call synchronises, allocates or leaves the caller's stream."""

import math

import pytest
import torch

import tenon
from tenon._testing.attention import paged_call
from tenon._testing.call import Call
from tenon._testing.judge import Near
from tenon._testing.memory import BF16, Mirror, int32
from tenon._testing.mla import mla_call
from tenon._testing.moe import moe_call
from tenon.reference._numbers import bits

pytestmark = pytest.mark.large


def capture(target, kernel, operator, arguments, pool=None):
    graph = torch.cuda.CUDAGraph()
    with target.force(kernel), torch.cuda.graph(graph, pool=pool):
        operator(**arguments)
    return graph


def test_every_operator_replays(target, sample):
    for kernel in target.candidates(sample):
        mirror = Mirror(target.device)
        graph = capture(target, kernel, sample.operator, mirror(sample.arguments))
        assert sample.but().faults(mirror) == [], f"{kernel} ran during capture"
        graph.replay()
        assert target.as_judged(sample, kernel).faults(mirror) == [], kernel


@pytest.mark.parametrize("quantised", [False, True])
def test_split_sums_replay_in_any_order(target, quantised):
    """A counter that is zeroed outside the graph makes the second graph, or a second replay, go wrong."""
    inputs = {"x": torch.ones(4, 7168, dtype=BF16), "weight": torch.ones(384, 7168, dtype=BF16)}
    operator = tenon.scaled_linear if quantised else tenon.linear
    if quantised:
        inputs = {name: tenon.Quantized(x.to(target.fp8), torch.ones(1)) for name, x in inputs.items()}
    outs = torch.empty(2, 4, 384, dtype=BF16)
    for kernel in target.candidates(Call(operator, **inputs)):
        pool = torch.cuda.graph_pool_handle()
        graphs = [capture(target, kernel, operator, inputs | {"out": out}, pool) for out in outs]
        wrong = 0
        for which in [1, 0] * 51:
            outs.fill_(math.nan)
            graphs[which].replay()
            wrong += (outs[which] != 7168).sum()
        assert wrong == 0, kernel


def test_a_graph_outlives_a_larger_call_and_follows_its_lengths(target):
    cache = tenon.KvCache(torch.randn(300, 16, 8, 128, dtype=BF16), torch.ones(300, 16, 8, 128, dtype=BF16))
    table = torch.arange(300, dtype=torch.int32)[None]
    lengths, out, lse = int32([1]), torch.empty(1, 32, 128, dtype=BF16), torch.empty(32, 1)
    call = Call(tenon.paged_attention, torch.zeros_like(out), cache, table, lengths, out=out, lse=lse)
    for kernel in target.candidates(call):
        graph = capture(target, kernel, call.operator, call.arguments)
        with target.force(kernel):
            many = torch.zeros(256, 32, 128, dtype=BF16)
            tenon.paged_attention(many, cache, table.repeat(64, 1), int32([4800] * 64))
        canaries = [
            torch.full((1 << power,), 0x5A, dtype=torch.uint8) for power in range(9, 27) for _ in range(2)
        ]
        for length in (4097, 1, 4800, 130):
            lengths.fill_(length)
            out.fill_(math.nan)
            lse.fill_(math.nan)
            graph.replay()
            assert not Near(out, 1.0).fault(out), kernel
            assert not Near(lse, math.log(length), 1e-5).fault(lse), kernel
        assert (torch.cat(canaries) == 0x5A).all(), kernel
        lengths.fill_(1)


def replay_each(target, first, *others):
    """Capture the first call, and replay it on the data of each. All fill tensors of the same shapes."""
    for kernel in target.candidates(first):
        mirror = Mirror(target.device)
        graph = capture(target, kernel, first.operator, mirror(first.arguments))
        for call in (first, *others, first):
            for name, tensor in call.tensors().items():
                bits(mirror(first.tensors()[name])).copy_(bits(tensor))
            graph.replay()
            expectations = target.as_judged(call, kernel).expectations
            for output, expectation in zip(first.expectations, expectations, strict=True):
                assert not expectation.fault(mirror(output.tensor)), kernel
            eager = target.run(call, kernel).fetch(call["out"])
            assert torch.equal(bits(mirror(first["out"])), bits(eager)), kernel


def test_a_graph_follows_a_changed_batch(target):
    shapes = {"heads": (8, 2), "size": 128, "spare_pages": 0}
    first = paged_call(target.fp8_type, q_lens=[1, 1, 198], kv_lens=[1600, 160, 320], **shapes)
    second = paged_call(target.fp8_type, q_lens=[150, 50, 0], kv_lens=[480, 1600, 0], **shapes)
    replay_each(target, first, second)


def padded_steps(build, **settings):
    """Decodes, which turn into mixed batches and back, as a server pads them to 320 tokens of 12 sequences.

    A last sequence with no queries has the pages that are left over, so that all tensors keep their shapes.
    """
    steps = [
        [(1, keys) for keys in range(100, 4500, 400)],
        [(1, 9000), (4, 3000), (100, 6000), (0, 0), (150, 150), (17, 700), (1, 1)],
        [(1, 15_000)],
        [(320, 500)],
        [(8, keys) for keys in range(8, 3000, 290)],
        [],
    ]
    for step in steps:
        left_over = 2000 - sum(-(-keys // 16) for _, keys in step)
        q_lens, kv_lens = zip(*step, *[(0, 0)] * (11 - len(step)), (0, 16 * left_over), strict=True)
        spare = {"spare_tokens": 320 - sum(q_lens), "spare_pages": 2000 - -(-max(kv_lens) // 16)}
        yield build(q_lens=q_lens, kv_lens=kv_lens, max_query_len=1, may_skip=False, **spare, **settings)


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (paged_call, {"heads": (8, 2), "size": 128}),
        (paged_call, {"heads": (8, 1), "size": 256, "fp8": True, "scales": "token", "fp8_q": True}),
        (mla_call, {"heads": 16}),
        (mla_call, {"heads": 12, "fp8": True}),
    ],
)
def test_a_graph_of_decodes_follows_any_batch(target, build, settings):
    replay_each(target, *padded_steps(build, fp8_type=target.fp8_type, **settings))


@pytest.mark.parametrize("fp8", [False, True])
def test_a_graph_follows_changed_latent_lengths(target, fp8):
    """Each batch has 8 queries, and 260 pages of which one sequence has 200."""
    batches = [([1, 1, 6], [3200, 480, 480]), ([4, 4, 0], [945, 3185, 0]), ([2, 3, 3], [1, 940, 3199])]
    replay_each(target, *(mla_call(target.fp8_type, keys, q, heads=16, fp8=fp8) for q, keys in batches))


@pytest.mark.parametrize("scheme", ["none", "tensor", "token", "block", "mxfp4"])
def test_a_graph_follows_changed_routing(target, scheme):
    shapes = {"tokens": 200, "experts": 16, "among": 20, "top_k": 4, "size": (1024, 256), "exact": True}
    routings = [{"live": 2}, {"live": 200, "routing": "skewed"}, {"live": 150, "skips": True}, {"live": 0}]
    replay_each(target, *(moe_call(target.fp8_type, scheme=scheme, **shapes, **each) for each in routings))


@pytest.mark.parametrize("latent", [False, True])
def test_lengths_written_by_the_launch_just_ahead(target, latent):
    """The decode kernels read the lengths while that launch still runs, and must notice that they changed."""
    batch, experts, width = 4, 2048, 576 if latent else 128
    cache = torch.randn(batch * experts // 16, 16, width, dtype=BF16)
    table = torch.arange(len(cache), dtype=torch.int32).view(batch, -1)
    q = torch.randn(batch, 16, width, dtype=BF16)
    logits, lengths = torch.empty(1, experts), torch.zeros(1, 64, dtype=torch.int32)
    out = torch.empty(batch, 16, 512 if latent else width, dtype=BF16)

    def attend(out=None):
        if latent:
            return tenon.mla_attention(
                *q.split(512, -1), cache, table, lengths[0, -batch:], scale=0.1, out=out
            )
        kv = tenon.KvCache(cache[:, :, None], cache[:, :, None])
        return tenon.paged_attention(q, kv, table, lengths[0, -batch:], out=out)

    def step():
        tenon.route(logits, 64, ids=lengths)  # A slow way to write random lengths
        attend(out)

    graph = capture(target, None, step, {})
    for _ in range(20):
        logits.normal_()
        graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(out, attend())


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("norms", [0, 1, 2])
@pytest.mark.parametrize("writer", ["tenon", "torch", None])
def test_a_product_waits_for_whatever_writes_its_weight(target, writer, norms, rows):
    """A captured product loads early a weight that no running kernel writes. This one's writer is slow."""
    a, b = torch.randn(2, 256, 1 << 16, dtype=BF16)
    weight, x = torch.randn(256, 256, dtype=BF16), torch.randn(rows, 256, dtype=BF16)
    spare, out = torch.empty_like(weight), torch.empty_like(x)

    def chain():
        product = tenon.linear(a, b, out=weight if writer == "tenon" else spare)
        if writer == "torch":
            weight.copy_(product.T)
        y = x
        for _ in range(norms):
            y = tenon.rms_norm(y, None)
        with target.force(kernel):
            tenon.linear(y, weight, out=out)

    for kernel in target.candidates(Call(tenon.linear, x, weight)):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chain()
        for _ in range(3):
            a.normal_()
            x.normal_()
            graph.replay()
            replayed = out.clone()
            chain()
            assert torch.equal(replayed, out), kernel


@pytest.mark.parametrize("forks_first", [False, True])
def test_two_streams_may_follow_one_norm(target, forks_first):
    x, weight = torch.randn(40, 2048, dtype=BF16), torch.randn(2048, 2048, dtype=BF16)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def layer():
        main = torch.cuda.current_stream()
        y = tenon.rms_norm(tenon.linear(x, weight), None)
        side.wait_stream(main)
        results = []
        for stream in (side, main) if forks_first else (main, side):
            with torch.cuda.stream(stream):
                results.append(tenon.linear(tenon.rms_norm(y, None) if stream is side else y, weight))
        main.wait_stream(side)
        return torch.stack(results)

    with torch.cuda.graph(graph):
        replayed = layer()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, layer())
