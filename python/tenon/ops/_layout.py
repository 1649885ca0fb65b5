"""Remembers which weights are shuffled, since their shape and type do not tell.

The mark is on the tensor, where `deepcopy` and pickling keep it, and on the memory, where a view, `.data` and
a `Parameter` find it. `_copies.py` knows new memory. `is_shuffled` is AITER's name, which programs also set.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from tenon._autograd import Check, tracked
from tenon._library import ops
from tenon.ops._copies import Order, order_of_copy, shuffles
from tenon.ops._outputs import size

_STANDARD = 16  # The rows and the bytes of a piece that the products read


def mark(weight: Any, order: Order) -> None:
    """Note that `weight` is in this order."""
    weight.is_shuffled = True
    weight._shuffle_order = tuple(order)  # `torch.load` takes only plain types.
    if not is_compiling() and (memory := weight.untyped_storage()).nbytes() == weight.nbytes:
        memory._shuffle_order = tuple(order)


def check_layout(operator: str, name: str, weight: Tensor, layout: str, interleaved: bool = False) -> bool:
    """Say whether `weight` is known to be shuffled. Raise if it is not in the order about to be read."""
    shuffled = getattr(weight, "is_shuffled", None)
    if shuffled is False:
        return False
    order = getattr(weight, "_shuffle_order", None)
    if order is None and not is_dynamo_compiling() and shuffles:
        try:
            order = getattr(weight.untyped_storage(), "_shuffle_order", None)
        except (AttributeError, NotImplementedError):  # No dense tensor, which the operator will report
            return False
        order = order or order_of_copy(weight, layout, interleaved)
    if order is None and not shuffled:
        return False
    standard = (_STANDARD, _STANDARD, interleaved)
    if layout == "shuffled":
        if order not in (None, standard):
            raise ValueError(
                f"{operator}: {name} is shuffled in another order, expected pieces of 16 rows by 16 bytes, "
                f"{'with' if interleaved else 'without'} gate_up (interleave_halves)"
            )
    elif layout == "plain" and not _keeps_rows(weight, Order(*(order or standard)), interleaved):
        lost = "" if shuffled else ", and has lost is_shuffled"
        raise ValueError(f"{operator}: {name} is shuffled{lost}, expected plain rows for the plain layout")
    return True


def check_when_run(operator: str, check: Check) -> None:
    """Make compiled code check layouts too: it was traced with no memory, and calls `torch.ops` itself."""
    overload = getattr(ops, operator).default
    overload._op = tracked(operator, overload._op.__wrapped__, check, only_if=shuffles)


def _keeps_rows(weight: Tensor, order: Order, interleaved: bool) -> bool:
    """Pieces as wide as a row, or one row high, leave each row whole."""
    whole = order.chunk_bytes == size(weight, -1) * weight.itemsize or order.block_rows == 1
    return (
        whole
        and order.interleave_halves == interleaved
        and (not interleaved or order.block_rows == _STANDARD)
    )
