"""Calls of Tenon's operators in a functionalised graph.

There, an operator that writes into its arguments is wrapped in `auto_functionalized` or
`auto_functionalized_v2`. The wrapper leaves each written tensor, a base, as it was, and returns a new version
of it. In the first form every written argument is its own base, and `slice_scatter` carries a view's new
version into the tensor that it views. In the second, arguments are described as views of shared bases.
"""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from tenon.fusion._graph import fake, insert, region
from tenon.fusion._region import Region

_VIEW_FIELDS = ("alias", "size", "stride", "storage_offset", "slice_dim", "slice_start", "slice_end")
_NAMESPACES = ("tenon", "tenon_vllm")  # The plugin has cache writes that find their cache by a layer's name.


@dataclasses.dataclass(frozen=True)
class Output:
    """An argument that is written: all of `base`, or the part that `view` gives in the wrapper's terms."""

    base: Node
    view: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def region(self) -> Region:
        whole, view = region(self.base), fake(dict(self.view))
        if "size" in view:
            return Region(whole.dtype, view["size"], view["stride"], view["storage_offset"])
        if "slice_dim" in view:
            start = view["slice_start"]
            return whole.sliced(view["slice_dim"], start, view["slice_end"] - start)
        return whole


@dataclasses.dataclass(frozen=True)
class Call:
    """One call. `arguments` follows the schema: an `Output` is written, and any other node is read.

    Item i + 1 of `node` is the new version of `bases[i]`.
    """

    node: Node
    name: str
    arguments: Mapping[str, Any]
    bases: list[Node | None]

    @classmethod
    def parse(cls, node: Node, name: str | None = None) -> Self | None:
        """Return the call that the node makes, if it is one of Tenon's (and has that name)."""
        if node.target not in (auto_functionalized, auto_functionalized_v2):
            return None
        target = node.args[0]
        if not isinstance(target, OpOverload) or target.namespace not in _NAMESPACES:
            return None
        if name not in (None, target._opname) or not _keeps_traced_layouts(node):
            return None
        given: Mapping[str, Any] = node.kwargs
        written = _written_names(target)
        arguments = {argument.name: given.get(argument.name) for argument in target._schema.arguments}
        if node.target is auto_functionalized:
            bases = [given[key] for key in written]
            arguments |= {key: Output(given[key]) for key in written if given[key] is not None}
        else:
            bases = list(given["_all_bases"])
            for key in written:
                if (index := given[f"_{key}_base_index"]) is not None:
                    view = {
                        field: given[f"_{key}_{field}"]
                        for field in _VIEW_FIELDS
                        if f"_{key}_{field}" in given
                    }
                    arguments[key] = Output(bases[index], view)
        return cls(node, target._opname, arguments, bases)

    @classmethod
    def add(cls, before: Node, target: OpOverload, arguments: Mapping[str, Any]) -> Self:
        """Add a call to the graph. Arguments that are left out are None."""
        bases: list[Node | None] = []
        given: dict[str, Any] = {}
        written = _written_names(target)
        for key in (argument.name for argument in target._schema.arguments):
            value = arguments.get(key)
            if key not in written:
                given[key] = value
            elif value is None:
                given[f"_{key}_base_index"] = None
            else:
                if value.base not in bases:
                    bases.append(value.base)
                given[f"_{key}_base_index"] = bases.index(value.base)
                given |= {f"_{key}_{field}": part for field, part in value.view.items()}
        node = insert(before, auto_functionalized_v2, target, **given, _all_bases=bases)
        # Inductor gives an operator exactly these strides; without them it may choose its own.
        node.meta["eager_input_vals"] = fake((node.args, node.kwargs))
        return cls(node, target._opname, arguments, bases)

    def sibling(self, name: str) -> Any:
        """Return the operator of that name in this one's namespace."""
        target: Any = self.node.args[0]
        return getattr(getattr(torch.ops, target.namespace), name).default

    def __getitem__(self, key: str) -> Any:
        return self.arguments[key]

    def pick(self, *keys: str) -> dict[str, Any]:
        return {key: self.arguments[key] for key in keys}

    def without(self, *keys: str) -> dict[str, Any]:
        return {key: value for key, value in self.arguments.items() if key not in keys}

    def outputs(self, base: Node) -> dict[str, Output]:
        """Return the written arguments that lie in `base`."""
        return {k: v for k, v in self.arguments.items() if isinstance(v, Output) and v.base is base}

    def versions(self) -> dict[Node, Node]:
        """Map each node that takes a new version from this call to the base that it succeeds."""
        items = {user: self.bases[fake(user.args[1]) - 1] for user in self.node.users if user.args[1] != 0}
        return {item: base for item, base in items.items() if base is not None}

    def add_version(self, before: Node, base: Node) -> Node:
        """Add a node for the new version of `base`."""
        return insert(before, operator.getitem, self.node, self.bases.index(base) + 1)


def written_by(node: Node) -> list[Node]:
    """List the tensors that a node of any library will update in place, if Inductor can arrange it."""
    arguments: Any
    if node.target is auto_functionalized_v2:
        arguments = node.kwargs["_all_bases"]
    elif node.target is auto_functionalized and isinstance(node.args[0], OpOverload):
        arguments = [node.kwargs.get(key) for key in _written_names(node.args[0])]
    elif node.target is torch.ops.aten.slice_scatter.default:
        arguments = node.args[0]
    else:
        return []
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Node)]


def _written_names(target: OpOverload) -> list[str]:
    return [a.name for a in target._schema.arguments if a.alias_info and a.alias_info.is_write]


def _keeps_traced_layouts(node: Node) -> bool:
    """Say whether the fake tensors, which the pass reasons from, have the strides that the call will get."""
    if "eager_input_vals" not in node.meta:
        return True
    traced, now = node.meta["eager_input_vals"][1], fake(node.kwargs)
    pairs = (
        pair for key in now for pair in zip(tree_leaves(traced[key]), tree_leaves(now[key]), strict=True)
    )
    return all(
        Region.of(then).matches(dataclasses.replace(Region.of(tensor), offset=then.storage_offset()))
        for then, tensor in pairs
        if isinstance(then, torch.Tensor) and isinstance(tensor, torch.Tensor)
    )
