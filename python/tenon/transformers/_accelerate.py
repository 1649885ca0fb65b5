"""Attaches Tenon to a model.

The model keeps its modules, parameters and outer `forward`, so the loss, `logits_to_keep`, `generate` and
saving remain transformers' own. Two methods are replaced: the `forward` of the decoder stack and that of
the output layer. Two steps of `generate` get checks. Quantising also replaces the decoder layers' linear
modules and experts, and so ends saving.

A model with linear attention keeps its whole decoder, and gets Tenon only inside those layers.
"""

import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

from torch import Tensor, nn
from transformers.generation.candidate_generator import EarlyExitCandidateGenerator

import tenon
from tenon.transformers import _delta, _forward, _generation, _quant, _quantized, _support
from tenon.transformers._architectures import MODELS
from tenon.transformers._mla import is_mla
from tenon.transformers._quant import SchemeName
from tenon.transformers._weights import fuse

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(
    model: _Model, *, quantize: SchemeName | None = None, kv_cache: Literal["fp8"] | None = None
) -> _Model:
    """Put a causal language model on Tenon's operators, and return it.

    It may be a Llama, Mistral, Qwen2, Qwen3, Mixtral, Qwen3-MoE, DeepSeek-V2 or V3, or Llama-4 text model.
    The model is changed in place, for inference only. It must be in bf16 or fp16, in eval mode and on one
    device. Otherwise, or if any layer cannot be served, a ValueError names it and nothing is changed.

    `quantize` quantises the decoder layers' linear layers and experts for good, and frees their 16-bit
    weights: "int8" and "fp8" have a scale for each token and output channel, "fp8-tensor" for each tensor,
    and "fp8-block" for each 128 inputs and 128 x 128 weights. "int4" turns only the weights to 4 bits, and
    "mxfp4" only those of the routed experts. The embedding, the routers and `lm_head` stay as they are.

    `kv_cache="fp8"` keeps a DeepSeek model's latent cache in fp8 from now on.

    Of Qwen3.5, Qwen3-Next and Kimi Linear, only the delta rule and its gated norm run on Tenon, and neither
    option applies.
    """
    check_options("accelerate", quantize, kv_cache)
    if layers := _delta.layers_of(model):
        refuse_options("accelerate: ", quantize, kv_cache)
        _support.check_linear_attention(model, layers)
        _hook_linear_attention(model)
        return model
    attached = _is_attached(model)
    if attached and quantize is None and kv_cache is None:
        return model
    if attached:
        _support.check_stack(model.model)
    else:
        _support.check_model(model)
    stack = model.get_submodule("model")
    if kv_cache is not None:
        _check_fp8_cache(stack)
    names = [] if quantize is None else _quant.modules_to_quantize(stack, quantize)
    if kv_cache is not None and not hasattr(stack, _forward.FP8_CACHE):
        _forward.forget(stack)
        setattr(stack, _forward.FP8_CACHE, True)
    try:
        if quantize is not None and names:
            _forward.forget(stack)
            _quant.quantize_modules(stack, names, quantize)
    finally:
        _guard_checkpoints(model, stack)  # Even half-quantised, a model must not be saved.
    _forward.prepare(stack)
    if not attached:
        _take_over(model, stack)
    return model


def _take_over(model: nn.Module, stack: nn.Module) -> None:
    _attach(stack, "_apply", _convert)
    _attach(stack, "forward", _forward.forward)
    _attach(model, "_prepare_cache_for_generation", _generation.prepare_cache)
    _attach(model, "_get_candidate_generator", _drafter)
    _attach_output_layer(model.get_submodule("lm_head"))
    model.register_forward_pre_hook(_follow_output_layer)


def _hook_linear_attention(model: nn.Module) -> None:
    for name, layer in _delta.layers_of(model).items():
        _delta.hook(name, layer)
        _attach(_delta.norm_of(layer), "forward", _delta.gated_norm)  # Its own hook is lost in pickling.
    _attach(model, "set_use_kernels", _set_use_kernels)


def _set_use_kernels(model: Any, *args: Any, **kwargs: Any) -> None:
    """`train` and `eval` come through here, and transformers then fills every hook anew."""
    type(model).set_use_kernels(model, *args, **kwargs)
    _hook_linear_attention(model)


def _guard_checkpoints(model: nn.Module, stack: nn.Module) -> None:
    if _quantized.is_quantized(stack):
        # Each is reached before anything has been written or loaded.
        _attach(model, "save_pretrained", _refuse_checkpoints)
        _attach(stack, "_save_to_state_dict", _refuse_checkpoints)
        _attach(stack, "_load_from_state_dict", _refuse_checkpoints)


def check_options(function: str, quantize: object, kv_cache: object) -> None:
    """Raise ValueError unless each is None or one of its names."""
    options = ("quantize", quantize, get_args(SchemeName)), ("kv_cache", kv_cache, ("fp8",))
    for option, value, names in options:
        if value not in (None, *names):
            raise ValueError(
                f"{function}: {option} is {value!r}, expected {', '.join(map(repr, names))} or None"
            )


def refuse_options(prefix: str, quantize: object, kv_cache: object) -> None:
    for option, value in (("quantize", quantize), ("kv_cache", kv_cache)):
        if value is not None:
            raise ValueError(
                f"{prefix}{option} is {value!r} for a model with linear attention, expected None"
            )


def _check_fp8_cache(stack: Any) -> None:
    if not all(is_mla(layer.self_attn) for layer in stack.layers):
        raise ValueError(
            f"accelerate: kv_cache is 'fp8' for a {stack.config.model_type} model, "
            "expected it only for DeepSeek's latent cache"
        )


def _refuse_checkpoints(*_args: object, **_kwargs: object) -> None:
    raise ValueError(
        "save_pretrained, state_dict and load_state_dict: the model is quantised, "
        "expected 16-bit weights: save or load before quantising"
    )


class _Method:
    """A function bound to a module weakly, so that `del model` frees the weights at once."""

    def __init__(self, module: object, function: Callable[..., Any]) -> None:
        self._module = weakref.ref(module)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (module := self._module()) is None:
            raise ReferenceError("the accelerated model is deleted, expected it to outlive any shallow copy")
        return self._function(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets methods bound to the copy."""
        return _Method, (self._module(), self._function)


def _attach(module: object, name: str, function: Callable[..., Any]) -> None:
    setattr(module, name, _Method(module, function))


def _is_attached(model: object) -> bool:
    return type(model) in MODELS and isinstance(model.model.forward, _Method)  # type: ignore[attr-defined]


def _attach_output_layer(layer: Any) -> None:
    fuse([layer.weight])
    _attach(layer, "forward", _project)


def _project(layer: nn.Linear, x: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.detach()
    return tenon.linear(x, layer.weight.detach(), bias)


def _follow_output_layer(model: Any, _args: object) -> None:
    """`resize_token_embeddings` and adapters replace the output layer: take on the new one, or refuse it."""
    if not isinstance(model.lm_head.forward, _Method):
        _support.check_output_layer(model)
        _attach_output_layer(model.lm_head)


def _drafter(model: Any, *args: Any, **kwargs: Any) -> Any:
    drafter = type(model)._get_candidate_generator(model, *args, **kwargs)
    if isinstance(drafter, EarlyExitCandidateGenerator):
        _attach(drafter, "get_candidates", _generation.draft)
    return drafter


def _convert(stack: Any, *args: Any, **kwargs: Any) -> Any:
    """`to`, `cuda` and `half` come through here, and must free the memory that the model leaves."""
    before = [parameter.data_ptr() for parameter in stack.parameters()]
    try:
        return type(stack)._apply(stack, *args, **kwargs)
    finally:
        if before != [parameter.data_ptr() for parameter in stack.parameters()]:
            _forward.forget(stack)
