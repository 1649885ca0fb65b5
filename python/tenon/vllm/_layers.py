"""Offers each layer of a new model to its family, before the weights load, and logs the outcome."""

import functools
from collections.abc import Callable, Iterator

from torch import nn
from vllm.config import VllmConfig
from vllm.platforms import current_platform

import tenon
from tenon.vllm import _activation, _backends, _linear, _norm, _rope
from tenon.vllm._support import Declined, require_family
from tenon.vllm._switches import USE, Family
from tenon.vllm._table import Placement, logger, render

# It puts a layer on Tenon and names the operators, or raises Declined and changes nothing.
Take = Callable[[nn.Module, VllmConfig], str]

_FAMILIES: list[tuple[Family, Callable[[nn.Module], bool], Take]] = [
    ("norm", _norm.matches, _norm.take),
    ("activation", _activation.matches, _activation.take),
    ("linear", _linear.matches, _linear.take),
    ("rope", _rope.matches, _rope.take),
    ("attention", _backends.is_attention, _backends.take_attention),
]


@functools.cache
def prepare() -> None:
    """Enter Tenon in the choices that vLLM's layers make in their constructors."""
    _backend()
    _backends.register()


def place(model: nn.Module, config: VllmConfig) -> None:
    table = render(list(_offer_layers(model, config)))
    logger.info_once("Tenon %s, on its %s back end:\n%s", tenon.__version__, _backend(), table)


def _offer_layers(model: nn.Module, config: VllmConfig) -> Iterator[Placement]:
    for name, layer in model.named_modules():
        for family, matches, take in _FAMILIES:
            if matches(layer):
                try:
                    require_family(family, config)
                    yield Placement(family, name, True, take(layer, config))
                except Declined as reason:
                    yield Placement(family, name, False, str(reason))


def _backend() -> str:
    """Return the name of the back end that will run, or fail if there is none."""
    candidates = [b for b in tenon.backends() if b.device_type == current_platform.device_type]
    for backend in candidates:
        if backend.devices:
            return backend.name
    problems = "; ".join(f"{b.name}: {b.problem}" for b in candidates) or "this build has no back end for it"
    raise RuntimeError(f"{USE} is set, but Tenon cannot run on {current_platform.device_name} ({problems})")
