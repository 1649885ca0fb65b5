"""The operator calls of a layer. Each can be run, checked and sized on its own."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import Quantized, reference
from tenon._testing.call import Call
from tenon._testing.memory import tensors_in
from tenon.bench.check import check_rows
from tenon.bench.targets import moe_inputs, routing
from tenon.bench.targets.batch import judge_batch


def _bytes(*values: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(values))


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
        pairs = zip(tensors_in(result), tensors_in(self.run(reference)), strict=True)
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
        self, parts: tuple[Tensor, ...], rotation: tenon.Rotation | None, attention: Call, slots: Tensor
    ) -> None:
        def prepare(ops: ModuleType, rows: Tensor, slots: Tensor) -> Any:
            return ops.mla_prepare(*parts, rotation, rows, slots, kv_scale=attention["kv_scale"])

        super().__init__("Q-prep, cache write", prepare, attention["cache"], slots)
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


class Built(Step):
    """A call that a builder made, on the layer's own activations."""

    def __init__(self, name: str, call: Call) -> None:
        def run(ops: ModuleType, *_: object) -> Any:
            return getattr(ops, call.operator.__name__)(**call.arguments)

        super().__init__(name, run, *call.arguments.values())
        self._call = call


class Attention(Built):
    def check(self, result: Tensor) -> None:
        judge_batch(self._call, thorough=True)(result, 1)

    def stored_bytes(self) -> int:
        return _bytes(self._call["cache"])

    def copy(self) -> Step:
        return Attention(self.name, self._call.but(cache=self._call["cache"].clone()))


class Route(Step):
    def check(self, result: routing.Choice) -> None:
        routing.check_choice(result, self.run(reference))


class RoutedExperts(Built):
    """Only the experts that the router chose count."""

    def check(self, result: Tensor) -> None:
        moe_inputs.judge_tokens(self._call)(result, 1)

    def moved_bytes(self, result: Tensor) -> int:
        return self.stored_bytes() + _bytes(self._arguments[:3], result)

    def stored_bytes(self) -> int:
        x, _, ids, w1 = self._arguments[:4]
        each = moe_inputs.expert_bytes(self._call["scheme"], x.shape[1], w1.weight.shape[1] // 2)
        return len(ids.unique()) * each

    def copy(self) -> Step:
        """The weights are too large to copy, so the experts are renumbered."""
        ids = self._call["ids"]
        numbers = torch.randperm(len(self._call["w1"].weight), dtype=ids.dtype, device=ids.device)
        return RoutedExperts(self.name, self._call.but(ids=numbers[ids]))
