"""Offers each layer of a new model to its family, before the weights load, and logs the outcome."""

import functools
from collections.abc import Callable

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import is_local_first_rank
from vllm.platforms import current_platform

import tenon
from tenon.vllm import (
    _activation,
    _backends,
    _experts,
    _fusion,
    _linear,
    _norm,
    _rope,
    _routing,
    _scaled_linear,
)
from tenon.vllm._support import Declined, require_family
from tenon.vllm._switches import USE, Family
from tenon.vllm._table import Placement, logger, render

# It puts a layer on Tenon and names the operators, or raises Declined and changes nothing.
Take = Callable[[nn.Module, VllmConfig], str]

_FAMILIES: list[tuple[Family, Callable[[nn.Module], bool], Take]] = [
    ("norm", _norm.matches, _norm.take),
    ("activation", _activation.matches, _activation.take),
    ("linear", _linear.matches, _linear.take),
    ("quant", _scaled_linear.matches, _scaled_linear.take),
    ("rope", _rope.matches, _rope.take),
    ("attention", _backends.is_attention, _backends.take_attention),
    ("mla", _backends.is_mla, _backends.take_mla),
    ("routing", _routing.matches, _routing.take),
    ("moe", _experts.matches, _experts.take),
]


def build(create_model: Callable[[], nn.Module], config: VllmConfig) -> nn.Module:
    backend = _backend()
    _register()
    # A model's constructor hands the compiler its options, so the pass must be among them already.
    placements = [_offer("fusion", "graph", config, _fusion.take)]
    model = create_model()
    for name, layer in model.named_modules():
        for family, matches, take in _FAMILIES:
            if matches(layer):
                placements.append(_offer(family, name, config, functools.partial(take, layer)))
    for name, layer in _linear.embeddings_used_as_heads(model).items():
        placements.append(_offer("linear", name, config, functools.partial(_linear.take, layer)))
    if is_local_first_rank():
        logger.info("Tenon %s, on its %s back end:\n%s", tenon.__version__, backend, render(placements))
    return model


@functools.cache
def _register() -> None:
    """Enter Tenon in the choices that vLLM's layers make in their constructors."""
    _backends.register()
    _scaled_linear.register()
    _experts.register()


def _offer(family: Family, name: str, config: VllmConfig, take: Callable[[VllmConfig], str]) -> Placement:
    try:
        require_family(family, config)
        return Placement(family, name, True, take(config))
    except Declined as reason:
        return Placement(family, name, False, str(reason))


def _backend() -> str:
    """Return the name of the back end that will run, or fail if there is none."""
    candidates = [b for b in tenon.backends() if b.device_type == current_platform.device_type]
    for backend in candidates:
        if backend.devices:
            return backend.name
    problems = "; ".join(f"{b.name}: {b.problem}" for b in candidates) or "this build has no back end for it"
    raise RuntimeError(f"{USE} is set, but Tenon cannot run on {current_platform.device_name} ({problems})")
