"""Puts Tenon first in vLLM's choice of an attention back end, for each layer that it can serve."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from tenon.vllm._releases import Declined, declining_drift
from tenon.vllm._support import require, require_family
from tenon.vllm._switches import Family

# A family's back end, and what it requires of the model beside the selector's questions.
_backends: dict[Family, tuple[type, Callable[[VllmConfig], None]]] = {}
# The reasons against Tenon for the layer that is being built.
_reasons: ContextVar[list[str] | None] = ContextVar("reasons", default=None)


def register(
    family: Family, backend: Any, check: Callable[[VllmConfig], None], layer: type, options: set[str]
) -> None:
    """Offer `backend` to each `layer`, unless that is given an option that is not among `options`."""
    register_backend(backend.get_name(), f"{backend.__module__}.{backend.__name__}")
    _watch_options(layer, frozenset(options))
    if not _backends:
        stock = selector._cached_get_attn_backend
        selector._cached_get_attn_backend = functools.wraps(stock)(functools.partial(_choose, stock))
        selector._cached_get_attn_backend.cache_clear = stock.cache_clear
    _backends[family] = backend, check


def require_chosen(layer: Any, backend: type) -> None:
    reasons = getattr(layer, "tenon_declined", None) or ["the model chooses its own back end"]
    require(issubclass(layer.get_attn_backend(), backend), reasons[0])


@functools.cache
def _watch_options(kind: type, options: frozenset[str]) -> None:
    """The selector hears of few of a layer's options. A back end gets the rest once it has been chosen."""
    construct = kind.__dict__["__init__"]
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def construct_and_watch(layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        reasons = [
            f"Tenon has no {name}"
            for name, value in given.items()
            if name not in options and not _is_unset(value, signature.parameters.get(name))
        ]
        token = _reasons.set(reasons)
        try:
            construct(layer, *args, **kwargs)
        finally:
            _reasons.reset(token)
        layer.__dict__["tenon_declined"] = reasons

    kind.__init__ = construct_and_watch  # type: ignore[misc]


def _is_unset(value: object, parameter: inspect.Parameter | None) -> bool:
    """An option that the layer does not name goes to the back end's constructor, whatever its value."""
    if parameter is None:
        return False
    return value is parameter.default or (parameter.default is None and value is False)


def _choose(stock: Callable[..., type], **question: Any) -> type:
    reasons = _reasons.get()
    if not reasons:
        try:
            with declining_drift():
                return backend_for(question["backend"], question["attn_selector_config"])
        except Declined as reason:
            if reasons is not None:
                reasons.append(str(reason))
    return stock(**question)


def backend_for(selected: Any, needs: AttentionSelectorConfig) -> type:
    config = get_current_vllm_config()
    family: Family = "attention" if not needs.use_mla else "sparse" if needs.use_sparse else "mla"
    require_family(family, config)
    require(family in _backends, "Tenon's back end did not load")
    backend: Any
    backend, check = _backends[family]
    require(
        selected is None or selected.name == backend.get_name(),
        f"{getattr(selected, 'name', '')} was asked for",
    )
    problems = backend.validate_configuration(device_capability=None, **needs._asdict())
    require(not problems, ", ".join(problems))
    other_half = "bfloat16" if needs.dtype == torch.float16 else "float16"
    require(needs.kv_cache_dtype != other_half, f"its cache is {other_half}, unlike the model")
    check(config)
    return backend  # type: ignore[no-any-return]
