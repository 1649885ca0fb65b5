"""Each operator of `torch.ops.tenon` as a function that takes its arguments only by name.

PyTorch is slow to match keywords, so each function is written out from the schema, as `dataclasses` writes
`__init__`. An optional argument that is left out is None. When only the dispatcher needs to see a call, it
goes straight there, past `torch.ops` and the wrapper of `_autograd.py`.
"""

# ruff: noqa: F401  (The template uses the imports.)

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import is_grad_enabled
from torch._C import _dispatch_call_boxed, _has_torch_function_variadic, _increment_version
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tenon._autograd import thread
from tenon._library import OPERATORS, call, ops, raise_refusal

_TEMPLATE = """
def {name}(*, {parameters}):
    if (
        is_dynamo_compiling()
        or _has_torch_function_variadic({tensors})
        or forward_ad._current_level >= 0
        or (is_grad_enabled() and ({wants_gradient}))
    ):
        return call(ops.{name}.default, {arguments})
    try:
        _dispatch_call_boxed(_HANDLES["{name}"], {arguments})
    except RuntimeError as error:
        raise_refusal(error)
        raise
    if thread.writes:
        {count_writes}
"""

_HANDLES = {name: getattr(ops, name).default._handle for name in OPERATORS}


def _source(name: str) -> str:
    arguments = getattr(ops, name).default._schema.arguments
    optional = [each.name for each in arguments if isinstance(each.type, torch.OptionalType)]
    defaults = dict.fromkeys(optional) | {a.name: a.default_value for a in arguments if a.has_default_value()}
    names = [each.name for each in arguments]
    tensors = [each.name for each in arguments if "Tensor" in str(each.type)]
    written = [each.name for each in arguments if each.is_write]
    return _TEMPLATE.format(
        name=name,
        parameters=", ".join(f"{each}={defaults[each]}" if each in defaults else each for each in names),
        arguments=", ".join(names),
        tensors=", ".join(tensors),
        wants_gradient=" or ".join(f"getattr({each}, 'requires_grad', False)" for each in tensors),
        count_writes="; ".join(f"{each} is None or _increment_version([{each}])" for each in written),
    )


exec("".join(map(_source, OPERATORS)))

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., None]: ...
