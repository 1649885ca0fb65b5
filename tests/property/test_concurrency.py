"""Calls from several threads, each on its own stream on a GPU, give the very bits of serial calls."""

import concurrent.futures
import contextlib
import threading

import torch

from tenon._testing.memory import Mirror
from tests.property.numbered import drawn_call, drawn_test
from tests.support.samples import CASES
from tests.support.targets import differences

ROUNDS = 3


@contextlib.contextmanager
def own_stream(target, start):
    """Wait for the other threads. On a GPU, also hold the stream back so that launches queue and overlap."""
    if not target.is_gpu:
        start.wait()
        yield
        return
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        start.wait()
        torch.cuda._sleep(4_000_000)
        yield
    stream.synchronize()


@drawn_test(gpu=195, model=39, cpu=39)
def test_concurrent_calls(target, operator, draw):
    """Threads have different data, so scratch memory that two of them shared would mix their results."""
    calls = [drawn_call(draw, target, name) for name in (operator,) * 3 + (draw.pick(*CASES),)]
    jobs = []
    for call in calls:
        if candidates := target.plan(call).candidates:
            kernel = draw.pick(*candidates)
            draw.story.append(f"thread {len(jobs)} runs {call.operator.__name__} on {kernel}")
            mirrors = [Mirror(target.device) for _ in range(ROUNDS)]
            jobs.append((call, kernel, mirrors, [mirror(call.arguments) for mirror in mirrors]))
    serial = [target.run(call, kernel) for call, kernel, _, _ in jobs]
    if target.is_gpu:
        torch.cuda.synchronize()
    start = threading.Barrier(len(jobs), timeout=60)

    def work(job):
        call, kernel, _, rounds = job
        with target.force(kernel), own_stream(target, start):
            for arguments in rounds:
                call.operator(**arguments)

    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(work, jobs))
    for thread, ((call, _, mirrors, _), expected) in enumerate(zip(jobs, serial, strict=True)):
        for mirror in mirrors:
            assert not differences(call, mirror, expected), f"thread {thread} differs from a serial call"
