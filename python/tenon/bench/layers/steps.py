"""The operator calls of a layer. Each can be run, checked and sized on its own."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import Quantized, reference
from tenon._testing.models import LATENT
from tenon.bench.check import check_rows
from tenon.bench.targets import mla, moe_inputs, routing


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)


def _bytes(*values: object) -> int:
    return sum(tensor.nbytes for tensor in _tensors(values))


class Step:
    """`function(ops, *arguments)`, where `ops` is `tenon` or `tenon.reference`."""

    native = True

    def __init__(self, name: str, function: Callable[..., Any], *arguments: Any) -> None:
        self.name = name
        self._function = function
        self._arguments = arguments

    def run(self, ops: ModuleType = tenon) -> Any:
        return self._function(ops, *self._arguments)

    def check(self, result: Any) -> None:
        """Raise unless `result` is what the reference makes of the same arguments."""
        pairs = zip(_tensors(result), _tensors(self.run(reference)), strict=True)
        for index, (got, expected) in enumerate(pairs):
            check_rows(f"output {index}", got, expected)

    def moved_bytes(self, result: Any) -> int:
        """Return the least that the step reads and writes."""
        return _bytes(self._arguments, result)

    def stored_bytes(self) -> int:
        """Return how much of that is weights or cache, which a model finds in memory rather than in L2."""
        return 0

    def copy(self) -> "Step":
        """Return the same step on other memory for the stored bytes."""
        return self


class Eager(Step):
    """Element-wise arithmetic for which Tenon has no operator. The check does it in float64."""

    native = False

    def run(self, ops: ModuleType = tenon) -> Any:
        return self._function(*(self._arguments if ops is tenon else map(Tensor.double, self._arguments)))


class Product(Step):
    """`function(ops, x, weight)`."""

    def stored_bytes(self) -> int:
        return _bytes(self._arguments[1])

    def copy(self) -> Step:
        x, weight = self._arguments
        weight = weight.clone() if isinstance(weight, Tensor) else Quantized(*map(Tensor.clone, weight))
        return Product(self.name, self._function, x, weight)


class Prepare(Step):
    """Joins the query, and stores each sequence's new token in the cache."""

    def __init__(
        self, parts: tuple[Tensor, ...], rotation: tenon.Rotation | None, inputs: mla.Inputs, slots: Tensor
    ) -> None:
        def prepare(ops: ModuleType, rows: Tensor, slots: Tensor) -> Any:
            return ops.mla_prepare(*parts, rotation, rows, slots, kv_scale=inputs.kv_scale)

        super().__init__("Q-prep, cache write", prepare, inputs.cache, slots)
        self._parts = parts

    def check(self, result: Tensor) -> None:
        rows, slots = self._arguments
        stored = rows.flatten(0, 1)[slots].unsqueeze(0)
        expected = torch.zeros_like(stored)
        check_rows("q", result, self._function(reference, expected, torch.arange(len(slots)).to(slots)))
        check_rows("the cache", stored, expected)

    def moved_bytes(self, result: Tensor) -> int:
        rows, slots = self._arguments
        return _bytes(self._parts, slots, result, rows.flatten(0, 1)[: len(slots)])


def _attend(
    ops: ModuleType, q: Tensor, cache: Tensor, table: Tensor, keys: Tensor, scale: Tensor | None
) -> Any:
    return ops.mla_attention(
        q[..., :LATENT], q[..., LATENT:], cache, table, keys, scale=mla.SCALE, kv_scale=scale
    )


class Attention(Step):
    """Attends with q in the place of the inputs' own."""

    def __init__(self, q: Tensor, inputs: mla.Inputs) -> None:
        _, cache, kv_scale, batch = self._inputs = inputs._replace(q=q.unsqueeze(1))
        super().__init__("attention", _attend, q, cache, batch.table, batch.keys, kv_scale)

    def check(self, result: Tensor) -> None:
        self._inputs.judge(thorough=True)(result.unsqueeze(1), 1)

    def stored_bytes(self) -> int:
        return self._inputs.cache.nbytes

    def copy(self) -> Step:
        return Attention(self._arguments[0], self._inputs._replace(cache=self._inputs.cache.clone()))


class Route(Step):
    def check(self, result: routing.Choice) -> None:
        routing.check_choice(result, self.run(reference))


class RoutedExperts(Step):
    """Only the experts that the router chose count."""

    def __init__(self, inputs: moe_inputs.Inputs) -> None:
        super().__init__("routed experts", lambda ops: inputs.apply(ops.moe))
        self._inputs = inputs

    def check(self, result: Tensor) -> None:
        self._inputs.judge(thorough=True)(result, 1)

    def moved_bytes(self, result: Tensor) -> int:
        return self.stored_bytes() + _bytes(self._inputs[:3], result)

    def stored_bytes(self) -> int:
        hidden = self._inputs.x.shape[1]
        inner = self._inputs.w1.weight.shape[1] // 2
        return len(self._inputs.ids.unique()) * moe_inputs.expert_bytes(self._inputs.scheme, hidden, inner)

    def copy(self) -> Step:
        """The weights are too large to copy, so the experts are renumbered."""
        ids = self._inputs.ids
        numbers = torch.randperm(len(self._inputs.w1.weight), dtype=ids.dtype, device=ids.device)
        return RoutedExperts(self._inputs._replace(ids=numbers[ids]))
