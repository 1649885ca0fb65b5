"""Tells autograd what an operator wrote, so that a backward pass raises rather than go wrong.

PyTorch sees nothing of an operator that writes its arguments and returns nothing. Its stable C ABI can
neither count a write nor record one, and a Python kernel in the dispatcher would convert every argument
twice, even under `no_grad`. So this wraps the function that `torch.ops.tenon.<operator>` calls.
"""

import functools
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch._C import DispatchKey, _increment_version
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta
from torch.autograd import forward_ad

_Dispatch = Callable[..., object]
Check = Callable[[Callable[[str], Any]], object]
"""Raises if it refuses a call. It gets a function that gives an argument by its name."""


class _Thread(threading.local):
    writes = True  # Not while it only plans


thread = _Thread()


def _refuse(operator: str, *_: object) -> NoReturn:
    raise RuntimeError(f"{operator}: autograd needs its gradient, expected inference only")


# The compiler traces a backward pass along with the forward one, so the error must wait inside an operator.
_library = torch.library.Library("tenon_autograd", "DEF")
_library.define("refuse(str operator, Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("refuse", _refuse, "CompositeExplicitAutograd")
_library.impl("refuse", lambda _, gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype), "Meta")


def _refusal(operator: str, form: tuple[torch.Size, torch.dtype], gradient: Tensor | None) -> Tensor | None:
    """Stand for the gradient of a tensor of this form."""
    return None if gradient is None else torch.ops.tenon_autograd.refuse(operator, gradient, *form)


class _Written(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operator: str, *tensors: Tensor) -> Tensor:
        """The first tensor was computed from the others."""
        context.tenon_operator, context.forms = operator, [(t.shape, t.dtype) for t in tensors]
        context.set_materialize_grads(False)
        context.mark_dirty(tensors[0])
        return tensors[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *(_refusal(context.tenon_operator, form, gradient) for form in context.forms)


def _revive(arguments: Iterable[object]) -> None:
    """PyTorch disowns a view from `split` or `no_grad` if its base later gets a history. Ours suits any."""
    for view in arguments:
        if not isinstance(view, Tensor) or view._base is None or view.output_nr > 0:
            continue
        if hasattr(view._base.grad_fn, "tenon_operator"):
            try:
                _ = view.grad_fn
            except RuntimeError:
                _set_creation_meta(view, CreationMeta.DEFAULT)


def record(operator: str, outputs: Iterable[Tensor], arguments: tuple[object, ...]) -> None:
    """Make a backward pass raise if it goes through `outputs`, which were written from `arguments`.

    The forward pass must go on even where PyTorch refuses to work in place: on a leaf that wants a gradient,
    and on a view from `split` that has one. These keep their history, with a hook in it that raises.
    """
    sources = [value for value in arguments if isinstance(value, Tensor) and value.requires_grad]
    if not sources or not is_grad_enabled():
        return
    for out in outputs:
        base: Any = out if out._base is None else out._base
        frozen = base.requires_grad and base is not out and _get_creation_meta(out) != CreationMeta.DEFAULT
        if not frozen:  # A new version would make it and its siblings unusable.
            _increment_version([out])
        if frozen or (base.requires_grad and base.is_leaf):
            if not hasattr(base, "_tenon_hooked"):
                base.register_hook(functools.partial(_refusal, operator, (base.shape, base.dtype)))
                base._tenon_hooked = True
        elif base.is_floating_point() and not base.is_inference():
            _Written.apply(operator, base, *sources)
            _revive(arguments)


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _is_below_autograd() -> bool:
    """A tensor subclass or a mode, as the compiler uses them, makes each call again from there."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.AutogradFunctionality)


def tracked(
    operator: str, dispatch: _Dispatch, check: Check | None = None, only_if: Collection[object] = ()
) -> _Dispatch:
    """Wrap the function behind an operator. `check` comes first, in each call while `only_if` has items."""
    schema = getattr(torch.ops.tenon, operator).default._schema
    names = [argument.name for argument in schema.arguments]
    written = [place for place, argument in enumerate(schema.arguments) if argument.is_write]

    @functools.wraps(dispatch)
    def run(*args: object, **kwargs: object) -> object:
        values = args + tuple(map(kwargs.get, names[len(args) :])) if kwargs else args
        if check and only_if:
            check(dict(zip(names, values, strict=False)).get)
        if forward_ad._current_level >= 0 and any(map(_has_tangent, values)):
            _refuse(operator)
        wants_gradient = False
        if is_grad_enabled():
            for value in values:  # Plain loops, since `any` and comprehensions cost a call each
                if value is not None and getattr(value, "requires_grad", False) is True:
                    wants_gradient = True
                    _revive(values)
                    break
        result = dispatch(*args, **kwargs) if kwargs else dispatch(*args)
        if not thread.writes:
            return result
        outputs = []
        for place in written:
            out = values[place]
            if out is not None and isinstance(out, Tensor):
                outputs.append(out)
        if not wants_gradient:
            _increment_version(outputs)
        elif not _is_below_autograd():
            record(operator, outputs, values)
        return result

    return run
