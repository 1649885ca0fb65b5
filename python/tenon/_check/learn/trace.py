"""Runs a model without weights on a few tokens, and records what its layers do.

Linear layers and experts give random values. All else is the model's own code, so the numbers that pass
between them show what it computes.
"""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function, eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from tenon._check.layers import Attention, Norm
from tenon._check.learn import identify
from tenon._check.learn.hollow import Flow, Hollow, fill_vectors, flow_of, set_flow
from tenon._checkpoint.config import reason_of
from tenon._testing.memory import tensors_in
from tenon._testing.models import Heads

_TOKENS = 8


@dataclasses.dataclass(eq=False)
class Event:
    """A call of the module at `path`. `flow` is that of its input, and `result` that of its output."""

    path: str
    flow: Flow
    result: Flow = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.result = Flow(frozenset([self]))


@dataclasses.dataclass(eq=False)
class GemmEvent(Event):
    """`x` is the first row of its input. `out` has the first row of its output, or all of a router's."""

    weight: Tensor
    biased: bool
    x: Tensor
    out: Tensor


@dataclasses.dataclass(eq=False)
class NormEvent(Event):
    """`heads` is its input, if that is heads [H, T, D] which RoPE has already turned.

    `gated` is its output [T, H, D], if it also takes a gate.
    """

    norm: Norm | None
    heads: Tensor | None
    gated: Tensor | None


@dataclasses.dataclass(eq=False)
class AttentionEvent(Event):
    """`flows` are those of q, k and v. `gap` is empty if `layer` says all that it computes.

    `out` [H, Dv] is the first token's.
    """

    flows: list[Flow]
    q: Tensor
    layer: Attention
    gap: str
    is_sparse: bool
    out: Tensor


@dataclasses.dataclass(eq=False)
class MoeEvent(Event):
    """`flow` is that of the choice of experts: `weights` and `ids` [T, k]."""

    weights: Tensor
    ids: Tensor


def is_experts(module: nn.Module) -> bool:
    """transformers gives most expert layers one interface."""
    return hasattr(module, "has_gate") or isinstance(module, Llama4TextExperts)


def expert_sizes(module: Any) -> tuple[int, int, int]:
    """Return the number of experts, their width and their inner size."""
    count, width, inner = module.down_proj.shape
    return (count, inner, width) if getattr(module, "is_transposed", True) else (count, width, inner)


class Trace:
    """`events` are in the order of their calls. `steps` has what modules computed in their own code."""

    def __init__(self, model: Any) -> None:
        self.model, self.modules = model, dict(model.named_modules())
        self.events: list[Event] = []
        self.ran: set[str] = set()
        self._hollow = Hollow(self._product)
        self.steps = self._hollow.steps
        self._paths = {module: path for path, module in self.modules.items()}
        self._masks: list[tuple[Tensor, tuple[bool, int] | None]] = []
        self._expert_counts = {expert_sizes(x)[0] for x in self.modules.values() if is_experts(x)}
        try:
            self._run()
        except Exception as error:  # Each model's own code may raise anything.
            place = self._hollow.stack[-1] or "its forward"
            raise ValueError(
                f"{type(model).__name__} does not run: in {place}, {reason_of(error)}"
            ) from error

    def _run(self) -> None:
        fill_vectors(self.model, self.model, torch.Generator().manual_seed(0))
        self._matrices = {id(x.untyped_storage()): x for x in self.model.parameters() if x.dim() == 2}
        for path, module in self.modules.items():
            self._watch(path, module)
        with (
            torch.no_grad(),
            _as_eager(ALL_ATTENTION_FUNCTIONS, self._attention),
            _as_eager(ALL_MASK_ATTENTION_FUNCTIONS, self._mask),
            _plain_functions({type(x).__module__ for x in self.modules.values()}),
            self._hollow,
        ):
            self.model(input_ids=torch.arange(3, 3 + _TOKENS)[None], use_cache=False)
        used = self._hollow.used
        self.ran |= {
            path for path, x in self.modules.items() if not used.isdisjoint(map(id, x.parameters(False)))
        }

    def _watch(self, path: str, module: Any) -> None:
        def enter(*_args: Any) -> None:
            self._hollow.stack.append(path)
            self.ran.add(path)

        def leave(*_args: Any) -> None:
            self._hollow.stack.pop()

        module.register_forward_pre_hook(enter, prepend=True)
        module.register_forward_hook(leave)
        if is_experts(module):
            module.forward = functools.partial(self._experts, path)
        elif "Norm" in type(module).__name__ and not any(module.children()):
            module.register_forward_hook(functools.partial(self._norm, path), with_kwargs=True)

    def _record(self, event: Event, out: Tensor) -> Tensor:
        self.events.append(event)
        return set_flow(out, event.result)

    def _in_attention(self) -> bool:
        return any("Attention" in type(self.modules[path]).__name__ for path in self._hollow.stack)

    def _product(self, x: Tensor, weight: Tensor, transposed: bool, biased: bool) -> Tensor | None:
        whole = self._matrices.get(id(weight.untyped_storage()))
        if x.is_meta or whole is None or weight.dim() != 2 or not 0 < weight.numel() == whole.numel():
            return None
        (n, k), rows = reversed(weight.shape) if transposed else weight.shape, x.numel() // x.shape[-1]
        if k != x.shape[-1]:
            raise ValueError(f"a layer with {k} inputs is given {x.shape[-1]}")
        if n in self._expert_counts and not self._in_attention():
            out = kept = self._hollow.random(rows, n)
        else:  # Tokens are alike, so that only RoPE tells them apart. A few large values show any limit.
            kept = self._hollow.random(1, n) * (1.5 * self._hollow.random(1, n)).exp()
            out = kept.expand(rows, n)
        first = x.reshape(rows, k)[0].clone()
        event = GemmEvent(self._hollow.stack[-1], flow_of(x), whole, biased, first, kept)
        return self._record(event, out.reshape(*x.shape[:-1], n).clone(memory_format=torch.contiguous_format))

    def _norm(self, path: str, module: Any, args: Any, kwargs: Any, out: Any) -> Any:
        with self._hollow.paused():
            x = tensors_in(args, kwargs)[0]
            if not isinstance(out, Tensor) or out.is_meta:
                return None
            norm = None
            if args and not any(y.is_meta for y in module.parameters()):
                fresh = self._hollow.random(*x.shape) + 1  # Random weights may have made x infinite.
                norm = identify.norm(module, fresh, module.forward(fresh, *args[1:], **kwargs))
            if norm is not None:
                self.steps[:] = [step for step in self.steps if step.path != path]
                norm = norm._replace(rows=max(x.numel() // (_TOKENS * norm.width), 1))
            heads = None
            if x.dim() == 4 and _TOKENS in x.shape[1:3]:
                heads = next((y for y in (x[0], x[0].transpose(0, 1)) if y.shape[1] == _TOKENS), None)
            is_gated = len(tensors_in(args, kwargs)) == 2 and out.numel() % (_TOKENS * out.shape[-1]) == 0
            gated = out.reshape(_TOKENS, -1, out.shape[-1]) if is_gated else None
            return self._record(NormEvent(path, flow_of(x), norm, heads, gated), out.clone())

    def _experts(self, path: str, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        with self._hollow.paused():
            choice = sorted(tensors_in(args, kwargs), key=lambda y: y.is_floating_point())
            if choice:
                ids, weights = (y.reshape(-1, y.shape[-1]) for y in choice[:2])
                flows = flow_of(ids), flow_of(weights)
                flow = Flow(flows[0].sources | flows[1].sources, flows[0].steps | flows[1].steps)
            else:  # Llama-4 gives every expert every token, times its weight or 0.
                router = next(each for each in reversed(self.events) if isinstance(each, GemmEvent))
                weights, ids = router.out.sigmoid().topk(self.modules[router.path].top_k)
                flow = Flow(router.result.sources, flow_of(x).steps)
            return self._record(MoeEvent(path, flow, weights, ids), torch.ones_like(x))

    def _mask(self, mask_function: Any = causal_mask_function, **kwargs: Any) -> Any:
        with self._hollow.paused():
            mask = eager_mask(mask_function=mask_function, **kwargs)
            if mask is not None:
                self._masks.append((mask, identify.extent(mask_function, kwargs.get("local_size"))))
            return mask

    def _attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        with self._hollow.paused():
            mask = args[0] if args else kwargs.pop("attention_mask", None)
            extent = next((known for each, known in self._masks if each is mask), None)
            extent = (False, 0) if mask is None else extent
            heads = Heads(query.shape[1], key.shape[1], query.shape[3], value.shape[3])
            if heads.query % heads.kv:
                raise ValueError(f"there are {heads.kv} KV heads, expected a divisor of {heads.query} heads")
            scale, cap = kwargs.get("scaling") or heads.key_size**-0.5, kwargs.get("softcap") or 0.0
            layer = Attention(heads, scale, *(extent or (True, 0)), cap, kwargs.get("s_aux") is not None)
            gap = ""
            is_sparse = kwargs.get("indices") is not None
            if is_sparse:  # So few keys are all chosen, and its mask is then judged with its results.
                extent = True, 0
            if kwargs.get("block_indices") is not None:
                gap = "Tenon has no block-sparse attention"
            elif query.shape[2] != key.shape[2]:
                gap = "its keys are not the tokens' own"
            elif extent is None:
                gap = "it has a mask or a bias of its own"
            elif not self._is_ordinary(module, layer, (query, key, value), mask, kwargs):
                gap = "Tenon's attention gives other results than the model's"
            flows = [flow_of(x) for x in (query, key, value)]
            out = self._hollow.random(len(query), query.shape[2], heads.query, heads.value_size)
            event = AttentionEvent(
                self._paths[module],
                flows[0],
                flows,
                query[0].clone(),
                layer,
                gap,
                is_sparse,
                out[0, 0].clone(),
            )
            return self._record(event, out), None

    def _is_ordinary(
        self, module: Any, layer: Attention, like: tuple[Tensor, ...], mask: Any, options: dict[str, Any]
    ) -> bool:
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        if eager is None or any(isinstance(x, Tensor) and x.is_meta for x in options.values()):
            return False
        q, k, v = (self._hollow.random(*x.shape) for x in like)
        q *= 4 / (layer.scale * layer.heads.key_size**0.5)
        module.num_key_value_groups = layer.heads.query // layer.heads.kv  # MLA's configs may misstate it.
        out = eager(module, q, k, v, mask, **options)[0]
        return identify.attends_as(layer, q[0], k[0], v[0], options.get("s_aux"), out[0])


@contextmanager
def _plain_functions(files: Iterable[str]) -> Iterator[None]:
    """Keep the model's scans and convolutions in PyTorch, whichever GPU packages are installed."""
    with ExitStack() as patches:
        for file in (sys.modules[name] for name in files if name.startswith("transformers.models.")):
            for name, value in list(vars(file).items()):
                function = value
                if isinstance(value, nn.Module):  # With the `kernels` package, a module closes over it.
                    function = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
                if inspect.isfunction(function) and function.__module__ == file.__name__:
                    patches.enter_context(mock.patch.object(file, name, _unpadded(inspect.unwrap(function))))
        yield


def _unpadded(function: Callable[..., Any]) -> Callable[..., Any]:
    """A scan pads its tokens to whole chunks, which takes gigabytes at the usual size."""
    signature = inspect.signature(function)
    if "chunk_size" not in signature.parameters or not re.search("scan|delta", function.__name__):
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.arguments["chunk_size"] = _TOKENS
        return function(*bound.args, **bound.kwargs)

    return call


@contextmanager
def _as_eager(interface: Any, function: Any) -> Iterator[None]:
    interface["eager"] = function
    try:
        yield
    finally:
        del interface["eager"]
