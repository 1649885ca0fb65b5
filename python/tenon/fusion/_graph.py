"""Reads and adds FX nodes, and keeps the fake tensor on each one true."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tenon.fusion._region import Region, equal

aten = torch.ops.aten


def fake(argument: Any) -> Any:
    """Return the argument with each node in it replaced by its fake tensor or symbolic size."""
    return map_arg(argument, lambda node: node.meta.get("val"))


def region(node: Node) -> Region:
    return Region.of(fake(node))


def source(node: Node) -> Node:
    """Return the node's first input: what a view looks at, or what a scatter updates."""
    return node.all_input_nodes[0]


def is_view(node: Node) -> bool:
    """Say whether the node is a view, a list of views (a split) or one item of such a list."""
    if node.target is operator.getitem:
        return is_view(source(node))
    if not (isinstance(node.target, OpOverload) and node.target.is_view):
        return False
    result, viewed = fake(node), fake(source(node))
    if not isinstance(result, torch.Tensor):
        return result is not None
    # Inductor spells every view `reshape`, which may also copy.
    return viewed is not None and result.untyped_storage()._cdata == viewed.untyped_storage()._cdata


def root(node: Node) -> Node:
    """Return the tensor that the node is a view of, or the node itself."""
    while is_view(node):
        node = source(node)
    return node


def insert(before: Node, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
    """Add a call of `target` to the graph."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    _evaluate(node, detect_fake_mode(fake(before.all_input_nodes)))
    return node


def size(before: Node, tensor: Node, dim: int) -> int | Node:
    """Return a size of the tensor, as an argument for another node."""
    length = fake(tensor).shape[dim]
    if isinstance(length, int):
        return length
    return insert(before, aten.sym_size.int, tensor, dim % fake(tensor).dim())


def reshaped_like(before: Node, tensor: Node, model: Node) -> Node | None:
    """View the tensor's rows in the shape of `model`. Return None if that changes a row or needs a copy."""
    shape = fake(model).shape
    if equal(fake(tensor).shape, shape):
        return tensor
    if not (equal(fake(tensor).shape[-1:], shape[-1:]) and region(tensor).reshapes_to(shape)):
        return None
    middle = [size(before, model, dim) for dim in range(1, len(shape) - 1)]
    return insert(before, aten.reshape.default, tensor, [-1, *middle, size(before, tensor, -1)])


def rebased(before: Node, view: Node, tensor: Node) -> Node:
    """Return the same view of another tensor, which is laid out like the view's root."""
    if not is_view(view):
        return tensor
    assert callable(view.target)
    return insert(before, view.target, rebased(before, source(view), tensor), *view.args[1:], **view.kwargs)


def replace(old: Node, new: Node) -> None:
    """Erase `old`. Its users get `new`, and its views become views of `new`."""
    views = _views_of(old)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    for view in views:
        _evaluate(view, detect_fake_mode([fake(new)]))


def remove_unused(graph: Graph) -> None:
    """Erase the views, sizes and allocations that nothing uses."""
    for node in reversed(graph.nodes):
        if not node.users and (is_view(node) or node.target in (aten.empty.memory_format, aten.sym_size.int)):
            graph.erase_node(node)


def _views_of(node: Node) -> list[Node]:
    """List the views of a tensor, each before its own views."""
    return [view for user in node.users if is_view(user) for view in (user, *_views_of(user))]


def _evaluate(node: Node, fake_mode: Any) -> None:
    assert callable(node.target)
    with fake_mode, enable_python_dispatcher():
        node.meta["val"] = node.target(*fake(node.args), **fake(node.kwargs))
