"""Joins a model's weights without keeping a second copy of them."""

import ctypes
import itertools
import mmap
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_CACHE_LINE = 64
_MADV_PAGEOUT = 21
_SHARED = "_tenon_shared"


def fuse(parameters: Sequence[Tensor]) -> Tensor:
    """Return the parameters stacked along their first dimension, and make each a view of the result.

    They keep their identity, names and values, so `state_dict`, saving and in-place updates work as before.
    They stay where they are if they are already stacked and aligned, which in a memory-mapped checkpoint
    even a single one seldom is.
    """
    first = parameters[0]
    shape = (sum(map(len, parameters)), *first.shape[1:])
    if first.data_ptr() % _CACHE_LINE == 0 and _are_stacked(parameters):
        return first.detach().as_strided(shape, first.stride())
    with torch.inference_mode(first.is_inference()):
        fused = first.new_empty(shape)
        for parameter, part in zip(
            parameters, fused.split_with_sizes(list(map(len, parameters))), strict=True
        ):
            old = parameter.detach()
            parameter.data = part.copy_(old)
            page_out(old)
    return fused


def mark_shared(layers: nn.Module) -> None:
    """Mark the parameters that several linear layers use: each can be a view of only one fused matrix."""
    children = (
        child for parent in layers.modules() for child in parent._modules.values() if child is not None
    )
    for parameter, uses in Counter(x for child in children for x in child.parameters(False)).items():
        if uses > 1:
            setattr(parameter, _SHARED, True)


def is_shared(layer: nn.Module) -> bool:
    return any(hasattr(parameter, _SHARED) for parameter in layer.parameters())


def _are_stacked(parts: Sequence[Tensor]) -> bool:
    return all(part.is_contiguous() for part in parts) and all(
        a.untyped_storage() is b.untyped_storage()
        and a.data_ptr() + a.nbytes == b.data_ptr()
        and (a.shape[1:], a.stride()) == (b.shape[1:], b.stride())
        for a, b in itertools.pairwise(parts)
    )


def save_apart(model: nn.Module) -> None:
    """Make `state_dict` show each fused parameter as the whole of a storage, which safetensors demands."""
    for module in model.modules():
        fused = any(map(_is_part, module.parameters(recurse=False)))
        if fused and _narrow_storages not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(_narrow_storages)


def _is_part(x: Tensor) -> bool:
    return x.is_contiguous() and 0 < x.nbytes < x.untyped_storage().nbytes()


def _narrow_storages(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    """A slice of a storage is the same memory, so nothing is copied and writes still reach the model."""
    for name, parameter in module.named_parameters(recurse=False):
        x = state[prefix + name]
        if x is not parameter and _is_part(x):  # With `keep_vars` the caller wants the parameter itself.
            start = x.storage_offset() * x.itemsize
            state[prefix + name] = x.new_empty(0).set_(
                x.untyped_storage()[start : start + x.nbytes], 0, x.shape
            )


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
