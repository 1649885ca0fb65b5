"""Finds elements that a function allocates and returns without writing them."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tenon._testing.memory import Mirror, storage_bytes

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


class Litter(TorchFunctionMode):
    """Within the block, uninitialised tensors are full of `byte`."""

    def __init__(self, byte):
        super().__init__()
        self._byte = byte

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in _ALLOCATORS:
            storage_bytes(result).fill_(self._byte)
        return result


def written(device, function, /, *args, **kwargs):
    """Run on copies of the arguments. Return the result, which must not depend on what new memory held."""

    def run(byte):
        own_args, own_kwargs = Mirror(device)((args, kwargs))
        with Litter(byte):
            return function(*own_args, **own_kwargs)

    first, second = run(0xA5), run(0x5A)
    for number, (a, b) in enumerate(zip(tree_leaves(first), tree_leaves(second), strict=True)):
        if a is not None:
            unwritten = int((storage_bytes(a) != storage_bytes(b)).sum())
            assert not unwritten, f"{unwritten} bytes of result {number}, {list(a.shape)}, are not written"
    return first
