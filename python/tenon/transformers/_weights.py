"""Joins a model's weights without keeping a second copy of them."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

_CACHE_LINE = 64
_MADV_PAGEOUT = 21


def fuse(parameters: Sequence[Tensor]) -> Tensor:
    """Return the parameters stacked along their first dimension, and make each a view of the result.

    They keep their identity, names and values, so `state_dict`, saving and in-place updates work as before.
    A single parameter moves only if its rows are not aligned, as is usual in a memory-mapped checkpoint.
    """
    first = parameters[0]
    if len(parameters) == 1 and first.is_contiguous() and first.data_ptr() % _CACHE_LINE == 0:
        return first.detach()
    with torch.inference_mode(first.is_inference()):
        fused = first.new_empty((sum(map(len, parameters)), *first.shape[1:]))
        for parameter, part in zip(
            parameters, fused.split_with_sizes(list(map(len, parameters))), strict=True
        ):
            old = parameter.detach()
            parameter.data = part.copy_(old)
            page_out(old)
    return fused


def transpose(parameter: Tensor) -> Tensor:
    """Return a stack of matrices with each transposed in memory, and make the parameter a view of that."""
    old = parameter.detach()
    if not old.mT.is_contiguous() or old.data_ptr() % _CACHE_LINE != 0:
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = old.mT.clone(memory_format=torch.contiguous_format).mT
        page_out(old)
    return parameter.detach().mT


def page_out(tensor: Tensor) -> None:
    """Let go of the resident pages of a tensor that lies in a memory-mapped checkpoint.

    The mapping outlives the tensor, so its pages would go on counting as this process's memory. The advice
    changes no contents, and a kernel that lacks it is ignored.
    """
    mapped = tensor.is_cpu and not tensor.untyped_storage().resizable()
    if sys.platform == "linux" and mapped and tensor.is_contiguous():
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        length = tensor.data_ptr() + tensor.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)
