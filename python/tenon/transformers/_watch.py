"""Notices any change to what a decoder was built from.

Every step asks, so the modules are walked once, and a question only runs built-in functions over flat lists.
"""

import itertools
import operator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from tenon.transformers._architectures import FUNCTIONS, METHODS, REGISTRIES, globals_of

_CONFIG = (
    *("sliding_window", "attention_chunk_size", "rope_interleave", "is_causal"),
    *("_attn_implementation", "_experts_implementation"),
)


class Watch:
    """A record of a stack's layers, final norm and RoPE: classes, hooks, settings, children and tensors.

    The embedding and RoPE's frequencies are read afresh at each call, so they need no watching.
    """

    def __init__(self, stack: Any) -> None:
        parts = [*stack.layers.modules(), *stack.norm.modules()]
        self._rotary = stack.rotary_emb
        self._modules = [*parts, self._rotary]
        classes = {type(stack), *map(type, self._modules)}
        self._methods = [(kind, name) for kind in classes for name in METHODS if hasattr(kind, name)]
        self._registered = [
            (functions, name)
            for setting, functions in REGISTRIES
            if (name := getattr(stack.config, f"_{setting}", None)) in functions
        ]
        configs = (getattr(module, "config", stack.config) for module in self._modules)
        self._configs = list({id(config): config for config in configs}.values())
        self._hooks = [_global_forward_hooks, _global_forward_pre_hooks]
        self._hooks += [hooks for m in self._modules for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._tensors = [x for part in parts for x in (*part.parameters(False), *part.buffers(False))]

        entries = [(stack._modules, name) for name in ("layers", "norm", "rotary_emb")]
        entries += [(vars(stack.layers), "_modules")]  # Deleting a layer replaces this.
        entries += [(vars(self._rotary), "forward"), *(entry for part in parts for entry in _entries(part))]
        entries += [(globals_of(stack), name) for name in FUNCTIONS]
        self._tables, self._keys = zip(*entries, strict=True)
        self._layers = stack.layers
        self._objects = list(map(dict.get, self._tables, self._keys))
        self._values = self._read_values()

    def changed(self) -> bool:
        """Say whether anything differs from the record. A change that was undone is none."""
        objects = map(dict.get, self._tables, self._keys)
        return any(map(operator.is_not, objects, self._objects)) or self._read_values() != self._values

    def _read_values(self) -> list[object]:
        return [
            len(self._layers),
            list(map(type, self._modules)),
            list(map(len, self._hooks)),
            list(map(Tensor.data_ptr, self._tensors)),
            list(itertools.starmap(getattr, self._methods)),
            [functions.get(name) for functions, name in self._registered],
            [getattr(config, name, None) for config in self._configs for name in _CONFIG],
            [list(getattr(config, "layer_types", None) or ()) for config in self._configs],
            (self._rotary.rope_type, self._rotary.attention_scaling),
        ]


def _entries(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Return the dictionary and the key of each thing that the module holds."""
    idle = ("in_features", "out_features", "training") if type(module) is nn.Linear else ()  # For speed
    settings = [name for name in vars(module) if not name.startswith("_") and name not in idle]
    settings += [name for name in METHODS if hasattr(type(module), name)]
    tables: tuple[dict[str, Any], ...] = module._modules, module._parameters, module._buffers
    return [(vars(module), name) for name in settings] + [(table, name) for table in tables for name in table]
