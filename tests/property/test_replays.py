"""A captured decode step gives the bits of the eager one for 10,000 replays, and takes no more memory."""

import random

import pytest
import torch

import tenon
from tenon._testing.memory import BF16, FP32
from tests.property.numbered import SEED
from tests.property.strategies import given_one_draw
from tests.support.process import process_bytes

REPLAYS, WARM_UP, STATES = 10_000, 500, 50
BATCH, HIDDEN, EXPERTS, INNER, PAGE, MOST_KEYS = 8, 4096, 16, 128, 16, 2048


def matrix(*shape):
    return (torch.randn(shape) * shape[-1] ** -0.5).to(BF16)


class DecodeStep:
    """Reads `x` and `lengths`. Each operator runs on the kernel at `preference` among those that take it.

    The products have few rows and a long K, so the streaming kernels split them.
    """

    def __init__(self, target, preference):
        self.target, self.preference = target, preference
        self.x = torch.zeros(BATCH, HIDDEN, dtype=BF16)
        self.lengths = torch.zeros(BATCH, dtype=torch.int32)
        blocks = BATCH * MOST_KEYS // PAGE
        self.table = torch.randperm(blocks).int().view(BATCH, -1)
        self.cache = tenon.KvCache(*torch.randn(2, blocks, PAGE, 2, 128, dtype=BF16))
        self.latents = torch.randn(blocks, PAGE, 576, dtype=BF16)
        self.w_q, self.w_latent = matrix(8 * 128, HIDDEN), matrix(16 * 576, 8 * 128)
        self.w_out, self.router = matrix(HIDDEN, 16 * 512), matrix(EXPERTS, HIDDEN)
        self.w1 = tenon.Experts(matrix(EXPERTS, 2 * INNER, HIDDEN))
        self.w2 = tenon.Experts(matrix(EXPERTS, HIDDEN, INNER))

    def run(self, operator, *args, **kwargs):
        with self.target.force():
            candidates = tenon.plan(operator, *args, **kwargs).candidates
        kernel = candidates[min(self.preference, len(candidates) - 1)]
        self.target.ran.add(kernel)
        with self.target.force(kernel):
            return operator(*args, **kwargs)

    def __call__(self):
        """Return every result, exactly, in one fp32 vector."""
        batch = (self.table, self.lengths)
        q = self.run(tenon.linear, self.x, self.w_q)
        heads = self.run(tenon.paged_attention, q.view(BATCH, 8, 128), self.cache, *batch)
        latent_q = self.run(tenon.linear, q + heads.flatten(1), self.w_latent)
        halves = latent_q.view(BATCH, 16, 576).split(512, -1)
        latent = self.run(tenon.mla_attention, *halves, self.latents, *batch, scale=0.1)
        hidden = self.x + self.run(tenon.linear, latent.flatten(1), self.w_out)
        logits = self.run(tenon.linear, hidden, self.router, out_dtype=FP32)
        weights, ids = self.run(tenon.route, logits, 4, renormalize=True)
        out = self.run(tenon.moe, hidden, weights, ids, self.w1, self.w2)
        return torch.cat([x.flatten().float() for x in (q, heads, latent, hidden, logits, weights, ids, out)])


def drawn_lengths(state):
    lengths = []
    given_one_draw(
        f"{SEED} {state}",
        lambda draw: lengths.extend(draw.many(BATCH, lambda: draw.count(draw.size(MOST_KEYS)))),
    )
    return lengths


def device_bytes():
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@pytest.mark.large
@pytest.mark.parametrize("preference", [0, 1], ids=["default kernels", "second choices"])
def test_a_decode_step_neither_drifts_nor_leaks(target, preference):
    order, step = random.Random(SEED), DecodeStep(target, preference)
    inputs = torch.randn(STATES, BATCH, HIDDEN, dtype=BF16)
    lengths = torch.tensor([drawn_lengths(state) for state in range(STATES)], dtype=torch.int32)

    def enter(state):
        step.x.copy_(inputs[state])
        step.lengths.copy_(lengths[state])

    eager = []
    for state in range(STATES):
        enter(state)
        eager.append(step())
        assert eager[-1].isfinite().all()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    wrong = torch.zeros(WARM_UP + REPLAYS, dtype=torch.bool)

    def replay(numbers):
        for number in numbers:
            state = order.randrange(STATES)
            enter(state)
            graph.replay()
            wrong[number].copy_((result.view(torch.int32) != eager[state].view(torch.int32)).any())
            if number % WARM_UP == 0:  # Keeps the driver's queue, which is host memory, short.
                torch.cuda.synchronize()

    replay(range(WARM_UP))
    on_device, on_host = device_bytes(), process_bytes().resident
    replay(range(WARM_UP, WARM_UP + REPLAYS))
    assert device_bytes() == on_device
    assert process_bytes().resident - on_host < 16 << 20
    assert not wrong.any(), f"{int(wrong.sum())} replays differ, the first at {int(wrong.nonzero()[0])}"
