"""A call of an operator, kept as data together with what it must write."""

import inspect

import torch

from tenon.reference._numbers import bits
from tests.support.memory import same_view, storage_bytes


class Call:
    """An operator, its arguments by name, and expectations from `judge`. No other byte may change."""

    def __init__(self, operator, *args, **kwargs):
        self.operator = operator
        self.arguments = dict(inspect.signature(operator).bind(*args, **kwargs).arguments)
        self.expectations = []
        self.on_hopper = None  # Optionally, makes the expectations for Hopper's own kernels on a real GPU.

    def expect(self, *expectations):
        self.expectations += expectations
        return self

    def but(self, **changes):
        """Return the call with other arguments, and no expectations."""
        return Call(self.operator, **self.arguments | changes)

    def with_field(self, name, value):
        """`but` for one argument, which may be a field such as "cache.k"."""
        outer, _, field = name.partition(".")
        return self.but(**{outer: self[outer]._replace(**{field: value}) if field else value})

    def __getitem__(self, name):
        return self.arguments[name]

    def tensors(self):
        """Map the name of each tensor argument, such as "cache.k", to it."""
        flat = {}
        for name, value in self.arguments.items():
            fields = value._asdict() if hasattr(value, "_asdict") else {}
            flat |= {name: value} | {f"{name}.{field}": item for field, item in fields.items()}
        return {name: value for name, value in flat.items() if isinstance(value, torch.Tensor)}

    def faults(self, mirror):
        """Describe all that is wrong in `mirror`, the copy of the arguments that the call ran on."""
        allocations = {}
        for name, tensor in self.tensors().items():
            allocations.setdefault(_address(tensor), {})[name] = tensor
        assert all(_address(expectation.tensor) in allocations for expectation in self.expectations)

        faults = []
        for address, views in allocations.items():
            first = next(iter(views.values()))
            memory = mirror.memory(first).to(first.device, copy=True)
            outputs = [e for e in self.expectations if _address(e.tensor) == address]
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


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
