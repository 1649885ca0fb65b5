"""Calls on the CPU fit in the stack that the manual states."""

import concurrent.futures
import ctypes
import threading

import pytest

from tests.property.numbered import drawn_call, drawn_test
from tests.support.process import threads
from tests.support.samples import labelled

pytestmark = pytest.mark.only_on("cpu", reason="concerns the CPU back ends")

DOCUMENTED_STACK = 256 << 10
DEEPEST = labelled("deepest")

_ROOM = 2 << 20
_UNPAINTED = 64 << 10  # For the frames that do the painting
_PAINT = b"\xa5"


def _own_stack():
    """Return the lowest address of this thread's stack, and its size."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    low, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes) == 0
    libc.pthread_attr_getstack(attributes, ctypes.byref(low), ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return low.value, size.value


def stack_bytes(target, call):
    """Return the stack that a thread needs to do all the call's work, with Python's frames and PyTorch's."""

    def measure():
        low, size = _own_stack()
        ctypes.memset(low, ord(_PAINT), size - _UNPAINTED)
        with threads(1), target.force():
            call.operator(**call.arguments)
        return _UNPAINTED + len(ctypes.string_at(low, size - _UNPAINTED).lstrip(_PAINT))

    stack_size = threading.stack_size(_ROOM)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(measure).result()
    finally:
        threading.stack_size(stack_size)


@pytest.mark.parametrize("name", DEEPEST)
def test_the_deepest_frames_fit_the_stack(target, name):
    assert stack_bytes(target, DEEPEST[name](target.fp8_type)) <= DOCUMENTED_STACK


@drawn_test(cpu=78)
def test_drawn_calls_fit_the_stack(target, operator, draw):
    assert stack_bytes(target, drawn_call(draw, target, operator)) <= DOCUMENTED_STACK
