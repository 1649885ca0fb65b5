"""Offers each layer of a new model to its family, before the weights load, and logs the outcome.

A family is a module with `owns(layer, site)`, which knows its layers, and `take(layer, site)`, which puts one
on Tenon and names the operators, or raises Declined and changes nothing. If vLLM's constructors make the
choice, it also has `register()`, and if its layers hold what looks like other families', `parts(model)`.
A family imports no other but one that it extends, so a name that vLLM moves costs little.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.parallel_state import is_local_first_rank

import tenon
from tenon.vllm._bypass import bypassed_layers
from tenon.vllm._card import card
from tenon.vllm._releases import Declined, declining_drift
from tenon.vllm._support import Site, require_family
from tenon.vllm._switches import Family
from tenon.vllm._table import ALL, Placement, logger, render

# Norms and activations come after the quantised layers, because they go wherever their quantisers do.
_ORDER: tuple[Family, ...] = (
    *("linear", "quant", "norm", "activation"),
    *("rope", "attention", "mla", "sparse", "delta", "residual", "routing", "moe"),
)


def build(create_model: Callable[[], nn.Module], config: VllmConfig) -> nn.Module:
    device = card()
    families = {family: _load(family) for family in _ORDER}
    # A model's constructor hands the compiler its options, so the pass must be among them already.
    placements = [_offer("fusion", "graph", config, lambda: _import("fusion").take(config))]
    model = create_model()
    bypassed = bypassed_layers(model)
    with set_current_vllm_config(config):
        parts = {part for each in families.values() if hasattr(each, "parts") for part in each.parts(model)}
        for family, module in families.items():
            placements += _place(family, module, Site(config, model, bypassed), parts)
    if is_local_first_rank():
        table = render(placements)
        if not device.is_measured():
            table += f"\nTenon has not been measured on {device.name}: compare with `tenon bench serve`."
        logger.info("Tenon %s, on its %s back end:\n%s", tenon.__version__, device.backend, table)
    return model


def _import(family: Family) -> ModuleType:
    return importlib.import_module(f"tenon.vllm._{family}")


@functools.cache
def _load(family: Family) -> ModuleType | Declined:
    try:
        with declining_drift():
            module = _import(family)
            if hasattr(module, "register"):
                module.register()
    except Declined as reason:
        return reason
    return module


def _place(
    family: Family, module: ModuleType | Declined, site: Site, parts: set[nn.Module]
) -> list[Placement]:
    """`parts` of larger layers have no rows of their own."""
    try:
        if isinstance(module, Declined):
            raise module
        with declining_drift():
            layers = {
                name: each
                for name, each in site.model.named_modules()
                if each not in parts and module.owns(each, site)
            }
    except Declined as reason:
        return [Placement(family, ALL, "vLLM", str(reason))]
    placements = {
        layer: _offer(family, name, site.config, functools.partial(module.take, layer, site))
        for name, layer in layers.items()
    }
    for layer in bypassed_layers(site.model) & placements.keys():  # To take one may end its bypass.
        if placements[layer].owner == "Tenon":
            detail = "the model also has its own kernel for it"
            placements[layer] = placements[layer]._replace(owner="either", detail=detail)
    return list(placements.values())


def _offer(family: Family, name: str, config: VllmConfig, take: Callable[[], str]) -> Placement:
    try:
        with declining_drift():
            require_family(family, config)
            return Placement(family, name, "Tenon", take())
    except Declined as reason:
        return Placement(family, name, "vLLM", str(reason))
