"""Drawn invalid calls are refused clearly, with little memory and before any write.

These tests limit their process's memory, so test_invalid_calls.py runs them in a child.
"""

import contextlib
import mmap
import re
import resource

import pytest
import torch

from tenon._testing.memory import Mirror, storage_bytes
from tests.property.numbered import drawn_call, drawn_test
from tests.property.spoilers import SPOILERS
from tests.support.process import process_bytes
from tests.support.samples import core_name

pytestmark = pytest.mark.once_per_device  # Validation comes before any back end.

SPARE_BYTES = 256 << 20


@contextlib.contextmanager
def capped_memory(target):
    """Within the block, the device has only SPARE_BYTES more to give."""
    if target.is_gpu:
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + SPARE_BYTES) / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (process_bytes().mapped + SPARE_BYTES, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_the_cap_holds(target):
    with capped_memory(target), pytest.raises((OSError, torch.OutOfMemoryError)):
        if target.is_gpu:
            torch.empty(8 * SPARE_BYTES, dtype=torch.uint8, device=target.device)
        else:
            mmap.mmap(-1, 8 * SPARE_BYTES)


def refused(target, call, complaint):
    memories = [storage_bytes(t) for t in call.tensors().values() if not t.is_meta]
    before = [memory.clone() for memory in memories]
    with target.force(), capped_memory(target), pytest.raises(ValueError) as caught:
        call.operator(**call.arguments)
    assert re.match(rf"{core_name(call)}: [\w.]+ ({complaint}).*, expected .", str(caught.value)), (
        caught.value
    )
    assert all(map(torch.equal, memories, before)), "the refused call wrote to its arguments"


@drawn_test(gpu=195, model=195, cpu=195)
def test_spoiled_calls(target, operator, draw):
    call = drawn_call(draw, target, operator)
    valid = call.but(**Mirror(target.device)(call.arguments))
    for spoil in SPOILERS:
        if spoiled := spoil(draw, valid):
            invalid, description, complaint = spoiled
            draw.story.append(f"{spoil.__name__}: {description}")
            refused(target, invalid, complaint)
            draw.story.pop()
