"""Measures how much of a thread's stack a call takes."""

import concurrent.futures
import ctypes
import threading

import torch

DOCUMENTED_STACK = 256 << 10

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
        torch.get_num_threads()  # A thread's first such call resets its count.
        torch.set_num_threads(1)
        low, size = _own_stack()
        ctypes.memset(low, ord(_PAINT), size - _UNPAINTED)
        with target.force():
            call.operator(**call.arguments)
        return _UNPAINTED + len(ctypes.string_at(low, size - _UNPAINTED).lstrip(_PAINT))

    threads, stack_size = torch.get_num_threads(), threading.stack_size(_ROOM)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(measure).result()
    finally:
        threading.stack_size(stack_size)
        torch.set_num_threads(threads)
