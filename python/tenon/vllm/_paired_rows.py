"""gpt-oss's experts alternate gate and up rows, and Tenon's kernels want the gates first.

16-bit rows are reordered in place. Whatever loads or saves them later still sees the checkpoint's order.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_MARK = "gates_first"  # On a parameter, not its layer: some reloads fill new parameters, and others the old.


def put_gates_first(layer: nn.Module) -> None:
    for parameter in _first_product(layer).values():
        if not getattr(parameter, _MARK, False):
            _reorder(parameter, gates_first=True)


def hide_from_loaders(layer: nn.Module, model: nn.Module) -> None:
    layer.register_state_dict_post_hook(_save_paired)
    for module in model.modules():
        if hasattr(module, "load_weights") and any(inner is layer for inner in module.modules()):
            _load_paired(module, layer)


def _load_paired(module: Any, layer: nn.Module) -> None:
    layers = vars(module).setdefault("tenon_paired_layers", [])
    if not layers:
        module.load_weights = _loading_paired(module.load_weights, layers)
    layers.append(layer)


def _loading_paired(load: Callable[..., Any], layers: list[nn.Module]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        parameters = [p for layer in layers for p in _first_product(layer).values()]
        reordered = [p for p in parameters if getattr(p, _MARK, False)]
        for parameter in reordered:
            _reorder(parameter, gates_first=False)
        try:
            loaded = load(*args, **kwargs)
            # Some loaders are generators, which load only as they are read.
            return list(loaded) if hasattr(loaded, "__next__") else loaded
        finally:
            for parameter in reordered:
                _reorder(parameter, gates_first=True)

    return load_weights


def _save_paired(layer: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name, parameter in _first_product(layer).items():
        if getattr(parameter, _MARK, False):
            state[prefix + name] = parameter.data.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def _first_product(layer: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weight [E, 2I, K], and its bias."""
    return {name: p for name, p in layer.named_parameters(recurse=False) if name.startswith("w13_")}


@torch.no_grad()
def _reorder(parameter: nn.Parameter, gates_first: bool) -> None:
    rows = parameter.data.unflatten(1, (-1, 2) if gates_first else (2, -1))
    parameter.data.copy_(rows.transpose(1, 2).flatten(1, 2))
    setattr(parameter, _MARK, gates_first)
