"""Finds the layers that a model does not just call: it hands their weights to kernels of its own.

Many of vLLM's models fuse by hand, and nothing on a layer says so. Its source, or its parent's, does.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from vllm.platforms import current_platform

_DATA = ("weight", "cos_sin_cache")
_DESCRIPTIONS = ("dtype", "device", "shape", "size", "ndim")
_NOT_A_STEP = re.compile(r"^__|load|init|tie|repr|weights|config")


class _Use(NamedTuple):
    """`self.<child>` is used other than by a call, under `if self.<flag>` for each of the flags."""

    child: str  # Empty for the layer's own weight
    reads_data: bool  # Or else the whole layer is an argument.
    flags: tuple[str, ...]


def bypassed_layers(model: nn.Module) -> set[nn.Module]:
    found = set()
    for parent in model.modules():
        kind: type = type(parent)
        is_linear = any(base.__name__ == "LinearBase" for base in kind.__mro__)
        children = parent._modules | ({"": parent} if is_linear else {})
        for use in _uses(kind) if children else ():
            child = children.get(use.child)
            if child is None or any(getattr(parent, flag, True) is False for flag in use.flags):
                continue
            # A function that is given a linear layer or an activation calls it. One given a norm fuses it.
            if use.reads_data or "Norm" in type(child).__name__:
                found.add(child)
    return found


@functools.cache
def _uses(kind: type) -> list[_Use]:
    uses: list[_Use] = []
    for name, method in inspect.getmembers_static(kind, inspect.isfunction):
        if method.__module__.startswith("torch.") or _NOT_A_STEP.search(name):
            continue
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
        except (OSError, SyntaxError):  # It has no source, or a string in it defeats `dedent`.
            continue
        uses += [use for use in _walk(tree, ()) if use.child or name == "forward"]
    return uses


def _walk(node: ast.AST, flags: tuple[str, ...]) -> Iterator[_Use]:
    if isinstance(node, ast.Attribute):
        if node.attr in _DESCRIPTIONS:
            return
        if node.attr in _DATA and (child := _own(node.value)):
            yield _Use(child, True, flags)
        if _own(node) == "weight":
            yield _Use("", True, flags)
    if isinstance(node, ast.Call):
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        yield from (_Use(child, False, flags) for child in map(_own, arguments) if child)
    for inner in ast.iter_child_nodes(node):
        terms = _terms(node.test) if isinstance(node, ast.If) and inner in node.body else []
        if not any(map(_names_another_platform, terms)):
            yield from _walk(inner, (*flags, *filter(None, map(_own, terms))))


def _terms(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def _names_another_platform(term: ast.expr) -> bool:
    question = re.fullmatch(r"current_platform\.(is_(?:cuda|rocm|cpu|xpu|tpu))\(\)", ast.unparse(term))
    return question is not None and not getattr(current_platform, question[1])()


def _own(node: ast.AST) -> str | None:
    """Return the name in `self.<name>`."""
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
    return None
