"""Lets a model run on the CPU although its matrices have no values, and follows where its data flows."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tenon._testing.memory import tensors_in

# Functions that compute more than a sum, a product of elements or a copy. Some layer must account for each.
_NOTABLE = {
    *("matmul", "bmm", "baddbmm", "mm", "addmm", "einsum", "linear", "conv1d", "conv2d", "cumsum"),
    *("scaled_dot_product_attention", "softmax", "log_softmax", "logsumexp", "topk", "sort", "argmax", "max"),
    *("sigmoid", "tanh", "silu", "gelu", "relu", "softplus", "log_sigmoid", "erf", "exp", "expm1", "log"),
    *("clamp", "clip", "pow", "square", "sqrt", "rsqrt", "normalize", "layer_norm", "rms_norm", "group_norm"),
}
_IN_PLACE = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__"
_LARGEST_RESULT = 2**24  # Anything larger that comes of a matrix is itself a matrix, and gets no values.


@dataclasses.dataclass(eq=False)
class Step:
    """One call of a notable function, by a module's own code."""

    path: str
    function: str


@dataclasses.dataclass(eq=False)
class Flow:
    """What a tensor was computed from: the nearest layers before it, and the steps since. Views share one."""

    sources: frozenset[Any] = frozenset()
    steps: frozenset[Step] = frozenset()


def flow_of(x: Tensor) -> Flow:
    flow: Flow = getattr(x.untyped_storage(), "flow", None) or Flow()
    return flow


def set_flow(x: Tensor, flow: Flow) -> Tensor:
    vars(x.untyped_storage())["flow"] = flow
    return x


def _has_floats(inputs: list[Tensor]) -> bool:
    return any(x.is_floating_point() for x in inputs) and all(x.numel() for x in inputs)


def fill_vectors(module: Any, owner: Any, generator: torch.Generator) -> None:
    """Give values to all but the matrices: computed ones to tables such as RoPE's, and else random ones.

    `owner` is the model, or the part of one, that knows how to compute the module's tables.
    """
    owner = module if hasattr(module, "_init_weights") else owner
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.is_meta and buffer.numel() <= _LARGEST_RESULT:
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    if module._non_persistent_buffers_set:
        owner._init_weights(module)
    is_depthwise = isinstance(module, nn.Conv1d) and module.groups == module.in_channels
    for name, x in module.named_parameters(recurse=False):
        if x.dim() < 2 or is_depthwise or (x.numel() == max(x.shape) and name != "weight"):
            values = torch.rand(x.shape, generator=generator) + 0.5
            module._parameters[name] = nn.Parameter(values.to(x.dtype), requires_grad=False)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set and buffer.is_floating_point():
            buffer.copy_(torch.rand(buffer.shape, generator=generator) + 0.5)
    for child in module.children():
        fill_vectors(child, owner, generator)


class Hollow(TorchFunctionMode):
    """Within it, whatever a matrix on the meta device is applied to gives random values.

    `product(x, weight, transposed, biased)` gives the result of a linear layer. `stack` must hold the paths
    of the modules that are running.
    """

    def __init__(self, product: Callable[[Tensor, Tensor, bool, bool], Tensor | None]) -> None:
        super().__init__()
        self.stack: list[str] = [""]
        self.steps: list[Step] = []
        self.used: set[int] = set()  # The ids of parameters
        self._product, self._paused = product, False
        self._generator = torch.Generator().manual_seed(0)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is Tensor.device:
            return torch.device("cpu")
        inputs = tensors_in(args, kwargs)
        if any(x.is_meta for x in inputs):
            if (out := self._linear(name, *args, **kwargs)) is not None:
                return out
            out = self._without_values(func, name, args, kwargs, inputs)
        else:
            out = func(*args, **kwargs)
        if isinstance(out, Tensor | tuple | list) and not isinstance(out, torch.Size):
            self.used.update(id(x) for x in inputs if isinstance(x, nn.Parameter))
        self._follow(name, inputs, out)
        return out

    def _linear(self, function: str, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if function == "linear":
            x, weight, *bias = tensors_in(args, kwargs)
            return self._product(x, weight, False, bool(bias))
        if function == "addmm":
            return self._product(args[1], args[2], True, True)
        return self._product(args[0], args[1], True, False) if function.strip("_") == "matmul" else None

    def _without_values(self, func: Any, name: str, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        def fill(x: Tensor) -> Tensor:
            is_view = any(x.untyped_storage() is each.untyped_storage() for each in inputs)
            return x if is_view or x.numel() > _LARGEST_RESULT else self.random(*x.shape).to(x.dtype)

        if name in ("to", "type_as"):  # All is in fp32 on the CPU already.
            return args[0]
        if all(x.is_meta for x in inputs):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
        return tree_map_only(Tensor, fill, func(*args, **kwargs))

    def _follow(self, name: str, inputs: list[Tensor], out: Any) -> None:
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        storages = [x.untyped_storage() for x in inputs]
        made = (x for x in tensors_in(out) if all(x.untyped_storage() is not each for each in storages))
        if not (outputs := inputs[:1] if in_place else list(made)):
            return
        only_a_model = name.startswith("new_") or name.endswith("_like")
        flows = (
            []
            if only_a_model
            else [flow_of(x) for x in (inputs[:1] if name in ("to", "type_as") else inputs)]
        )
        if name == "embedding":
            flows = [Flow(frozenset([self.stack[-1]]))]
        flow = Flow(
            frozenset().union(*(x.sources for x in flows)), frozenset().union(*(x.steps for x in flows))
        )
        if flow.sources and name.strip("_") in _NOTABLE and _has_floats(inputs):
            self.steps.append(Step(self.stack[-1], name.strip("_")))
            flow.steps |= {self.steps[-1]}
        for x in outputs:
            set_flow(x, flow)
