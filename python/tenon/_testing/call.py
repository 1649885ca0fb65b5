"""A call of an operator, kept as data together with what it must write."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor

from tenon._testing.judge import Expectation
from tenon._testing.memory import Mirror, address, same_view, storage_bytes
from tenon.reference._numbers import bits

Oracle = Callable[["Call"], Iterable[Expectation]]


class Call:
    """An operator, its arguments by name, and what it must write. No other byte may change."""

    def __init__(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.operator = operator
        self.arguments = dict(inspect.signature(operator).bind(*args, **kwargs).arguments)
        # Optionally, makes the expectations for a kernel that runs NVIDIA's fp8 instructions on a real GPU.
        self.with_short_sums: Callable[[], Iterable[Expectation]] | None = None
        self._expectations: list[Expectation] = []
        self._oracle: Oracle | None = None
        self._device = torch.get_default_device()

    def expect(self, *expectations: Expectation) -> Self:
        self.expectations.extend(expectations)
        return self

    def expect_later(self, oracle: Oracle) -> Self:
        """Leave it to `oracle(self)` to make the expectations, when they are first read."""
        self._oracle = oracle
        return self

    def settled(self) -> Self:
        """Make the expectations now, as a caller must before it changes an input or runs in place."""
        if self._oracle:
            with self._on_its_device():
                self._expectations += self._oracle(self)
            self._oracle = None
        return self

    @property
    def expectations(self) -> list[Expectation]:
        return self.settled()._expectations

    def for_kernel(self, kernel: str) -> "Call":
        """Return the call with what it expects of this kernel on a real device."""
        if not (self.with_short_sums and _has_short_sums(kernel)):
            return self
        with self._on_its_device():
            return self.but().expect(*self.with_short_sums())

    def _on_its_device(self) -> AbstractContextManager[object]:
        """A device's context slows every call into PyTorch, so it is entered only if it changes anything."""
        return nullcontext() if self._device == torch.get_default_device() else self._device

    def but(self, **changes: Any) -> "Call":
        """Return the call with other arguments, and no expectations."""
        return Call(self.operator, **self.arguments | changes)

    def with_field(self, name: str, value: Any) -> "Call":
        """`but` for one argument, which may be a field such as "cache.k"."""
        outer, _, field = name.partition(".")
        return self.but(**{outer: self[outer]._replace(**{field: value}) if field else value})

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def without(self, *names: str) -> dict[str, Any]:
        """Return the other arguments."""
        return {name: value for name, value in self.arguments.items() if name not in names}

    def tensors(self) -> dict[str, Tensor]:
        """Map the name of each tensor argument, such as "cache.k", to it."""
        flat: dict[str, Any] = {}
        for name, value in self.arguments.items():
            fields = value._asdict() if hasattr(value, "_asdict") else {}
            flat |= {name: value} | {f"{name}.{field}": item for field, item in fields.items()}
        return {name: value for name, value in flat.items() if isinstance(value, Tensor)}

    def faults(self, mirror: Mirror) -> list[str]:
        """Describe all that is wrong in `mirror`, the copy of the arguments that the call ran on."""
        allocations: dict[int, dict[str, Tensor]] = {}
        for name, tensor in self.tensors().items():
            allocations.setdefault(address(tensor), {})[name] = tensor
        assert all(address(expectation.tensor) in allocations for expectation in self.expectations)

        faults = []
        for start, views in allocations.items():
            first = next(iter(views.values()))
            memory = mirror.memory(first).to(first.device, copy=True)
            outputs = [e for e in self.expectations if address(e.tensor) == start]
            for expectation in outputs:
                if fault := expectation.fault(same_view(expectation.tensor, memory)):
                    names = [
                        name for name, t in views.items() if t.data_ptr() == expectation.tensor.data_ptr()
                    ]
                    faults.append(f"{' = '.join(names or views)}: {fault}")
            for expectation in outputs:
                bits(same_view(expectation.tensor, memory)).copy_(bits(expectation.tensor))
            if not torch.equal(memory, storage_bytes(first)):
                stray = (memory != storage_bytes(first)).nonzero() - first.storage_offset() * first.itemsize
                faults.append(
                    f"{len(stray)} bytes outside the outputs changed, {stray.min()} to {stray.max()} bytes "
                    f"from the start of {next(iter(views))}"
                )
        return faults


def _has_short_sums(kernel: str) -> bool:
    """Hopper's own kernels, and the tiled products on a card with an fp8 `mma.sync`."""
    if kernel in ("gpu.linear_tiled", "gpu.moe_tiled") and torch.version.cuda and torch.cuda.is_available():
        card = torch.cuda.get_device_capability()
        return card == (8, 9) or card >= (12, 0)
    return kernel.startswith("hopper.")
