"""Attaches Tenon to a model.

The model keeps its modules, parameters and outer `forward`, so the loss, `logits_to_keep`, `generate` and
saving remain transformers' own. Two methods are replaced: the `forward` of the decoder stack and that of
the output layer.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

import tenon
from tenon.transformers import _forward, _support
from tenon.transformers._weights import fuse

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(model: _Model) -> _Model:
    """Put a Llama, Qwen2, Qwen3 or Mistral causal language model on Tenon's operators, and return it.

    The model is changed in place, for inference only. It must be in bf16 or fp16, in eval mode and on one
    device. Otherwise, or if any layer cannot be served, a ValueError names it and nothing is changed.
    """
    if _is_attached(model):
        return model
    _support.check_model(model)
    stack = model.get_submodule("model")
    _forward.prepare(stack)
    _attach(stack, "forward", _forward.forward)
    _attach(stack, "_apply", _convert)
    _attach_output_layer(model.get_submodule("lm_head"))
    model.register_forward_pre_hook(_follow_output_layer)
    return model


class _Method:
    """A function bound to a module weakly, so that `del model` frees the weights at once."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self._module = weakref.ref(module)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets methods bound to the copy."""
        return _Method, (self._module(), self._function)


def _attach(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    setattr(module, name, _Method(module, function))


def _is_attached(model: object) -> bool:
    return type(model) in _support.MODELS and isinstance(model.model.forward, _Method)  # type: ignore[attr-defined]


def _attach_output_layer(layer: Any) -> None:
    fuse([layer.weight])
    _attach(layer, "forward", _project)


def _project(layer: nn.Linear, x: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.detach()
    return tenon.linear(x.detach(), layer.weight.detach(), bias)


def _follow_output_layer(model: Any, _args: object) -> None:
    """`resize_token_embeddings` and adapters replace the output layer: take on the new one, or refuse it."""
    if not isinstance(model.lm_head.forward, _Method):
        _support.check_output_layer(model)
        _attach_output_layer(model.lm_head)


def _convert(stack: Any, *args: Any, **kwargs: Any) -> Any:
    """`to`, `cuda` and `half` come through here, and must free the memory that the model leaves."""
    type(stack)._apply(stack, *args, **kwargs)
    _forward.forget_if_changed(stack)
    return stack
