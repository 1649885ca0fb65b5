"""Shows which operators a piece of code calls."""

from torch.utils._python_dispatch import TorchDispatchMode


class Work(TorchDispatchMode):
    """Lists the operators that run in a block, leaving out views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.name():
            self.names.append(operator.name())
        return operator(*args, **kwargs or {})
