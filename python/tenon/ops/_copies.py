"""Recognises a copy of a shuffled weight by its bytes, since PyTorch carries no mark into new memory.

Each shuffle notes a hash of a grid of bytes from each matrix. A product reads that grid only from a weight
with no mark whose matrices have the shape of some that were shuffled, and not again until either changes.
"""

from collections import Counter, OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tenon._autograd import thread

_GRID = 16  # About this many rows, and bytes of each, are read.
_TELLING = 32  # If a shuffle changes fewer of them, a plain weight might match by chance.
_MOST_NOTED = 1 << 17  # Four times the matrices of DeepSeek-V3's experts

_Form = tuple[int, int]  # A matrix's rows, and the bytes of each


class Order(NamedTuple):
    """The arguments of `shuffle_weight`."""

    block_rows: int
    chunk_bytes: int
    interleave_halves: bool


shuffles: Counter[_Form] = Counter()  # How many this process has made
_orders: OrderedDict[tuple[_Form, int], Order] = OrderedDict()


def can_read(weight: Tensor) -> bool:
    """Say whether the bytes exist, and reading them would disturb no trace or capture of a graph."""
    return not (
        is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_keys(weight).has(torch._C.DispatchKey.Python)
        or weight.layout != torch.strided
        or weight.dim() < 2
        or weight.numel() == 0
        or weight.stride(-1) != 1
        or not (weight.is_cpu or (weight.is_cuda and not torch.cuda.is_current_stream_capturing()))
    )


def _form(weight: Tensor) -> _Form:
    """A vector has none, and nor has a fake tensor of symbolic sizes."""
    shape = weight.shape
    if len(shape) < 2 or type(shape[-2]) is not int or type(shape[-1]) is not int:
        return 0, 0
    return shape[-2], shape[-1] * weight.itemsize


def _grids(weight: Tensor) -> Any:
    """Return a NumPy array with a row for each matrix. Odd steps reach every byte of an element."""
    rows, row_bytes = _form(weight)
    grids = weight.detach().view(torch.uint8)[..., :: rows // _GRID | 1, :: row_bytes // _GRID | 1]
    return grids.reshape(-1, grids.shape[-2] * grids.shape[-1]).cpu().numpy()


def note(plain: Tensor, shuffled: Tensor, order: Order) -> None:
    """Remember the result of a shuffle. On a GPU this waits for it."""
    if is_compiling():
        return
    form = _form(shuffled)
    shuffles[form] += 1
    if thread.writes and can_read(plain) and can_read(shuffled):
        for before, after in zip(_grids(plain), _grids(shuffled), strict=True):
            if (before != after).sum() >= _TELLING:
                _orders[form, hash(after.tobytes())] = order
        while len(_orders) > _MOST_NOTED:
            _orders.popitem(last=False)


def order_of_copy(weight: Tensor, layout: str, interleaved: bool) -> Order | None:
    """Return the order of a shuffle that gave the bytes of a weight, which is about to be read so."""
    form = _form(weight)
    if form not in shuffles or not can_read(weight):
        return None
    # A buffer that is read in another layout has probably been refilled, perhaps with no new version.
    state = form, shuffles[form], layout, 0 if weight.is_inference() else weight._version
    found: dict[int, tuple[object, Order | None]] = vars(weight.untyped_storage()).setdefault("_shuffles", {})
    address = weight.data_ptr()
    if address not in found or found[address][0] != state:
        matches = (_orders.get((form, hash(grid.tobytes()))) for grid in _grids(weight))
        found[address] = state, next(filter(None, matches), None)
    order = found[address][1]
    if order is not None and form[0] == 2 * order.block_rows:  # Two blocks are the same interleaved.
        return order._replace(interleave_halves=interleaved)
    return order
