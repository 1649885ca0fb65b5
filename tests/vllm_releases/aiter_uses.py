"""Finds the names of `aiter` in an engine's source, and says what the facade lacks of them."""

import ast
import enum
import importlib
import inspect
import re
from collections import defaultdict

from tests.vllm_releases.signatures import call_misfit, unknown_keywords

_IMPORTERS, _GETTERS = ("find_spec", "import_module", "_has_module"), ("getattr", "hasattr")
_MENTION = re.compile(rb"""(import |from |ops\.|\(\s*["'])aiter\b""")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def _is_aiter(name):
    return name.partition(".")[0] == "aiter"


def _own_nodes(scope):
    """Walk a scope, but not the functions in it."""
    nodes = list(ast.iter_child_nodes(scope))
    for node in nodes:
        if not isinstance(node, _FUNCTIONS):
            nodes += ast.iter_child_nodes(node)
    return nodes


def _imports(node):
    """Yield (local name, what it stands for, what is imported)."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            root = alias.name.partition(".")[0]
            yield alias.asname or root, alias.name if alias.asname else root, alias.name
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            name = f"{'.' * node.level}{node.module}.{alias.name}"
            yield alias.asname or alias.name, name, name


def _meanings(node, names):
    match node:
        case ast.Attribute(ast.Attribute(ast.Name("torch"), "ops"), "aiter"):
            return {"torch.ops.aiter"}
        case ast.Name(name):
            return names.get(name, set())
        case ast.Attribute(value, attribute):
            return {f"{name}.{attribute}" for name in _meanings(value, names)}
        case ast.Call(ast.Name(getter), [value, ast.Constant(str(attribute)), *_]) if getter in _GETTERS:
            return {f"{name}.{attribute}" for name in _meanings(value, names)}
        case ast.Call(ast.Name(function) | ast.Attribute(_, function), [ast.Constant(str(name)), *_]):
            return {name} if function in _IMPORTERS and _is_aiter(name) else set()
    return set()


def _scan(scope, outer, file, lines, found):
    nodes, own = _own_nodes(scope), defaultdict(set)
    for node in nodes:
        for local, meaning, imported in _imports(node):
            own[local] |= {meaning} if _is_aiter(meaning) else set()
            if _is_aiter(imported):
                found[imported].append((file, None))
    names = outer | own
    for node in nodes:
        for name in _meanings(node, names) if isinstance(node, ast.Name | ast.Attribute | ast.Call) else ():
            found[name].append((file, None))
        for name in _meanings(node.func, names) if isinstance(node, ast.Call) else ():
            found[name].append((file, node))
        if isinstance(node, _FUNCTIONS):
            text = "\n".join(lines[node.lineno - 1 : node.end_lineno])
            if "aiter" in text or any(local in text for local, meanings in names.items() if meanings):
                _scan(node, names, file, lines, found)


def uses(folder):
    """Return {name: [(file, call or None)]}. A name that only leads to longer ones is left out."""
    found = defaultdict(list)
    for path in sorted(folder.rglob("*.py")):
        source = path.read_bytes()
        if b"aiter" in source and _MENTION.search(source) and "test" not in path.relative_to(folder).parts:
            _scan(ast.parse(source), {}, path.relative_to(folder), source.decode().split("\n"), found)
    parents = {name.rpartition(".")[0] for name in found}
    return {
        name: places
        for name, places in found.items()
        if (name not in parents or any(call for _, call in places)) and "__" not in name
    }


def served(name):
    """Return the facade's object of this name, or None."""
    parts = ["tenon", *name.removeprefix("torch.ops.").split(".")]
    found = importlib.import_module("tenon")
    for count, part in enumerate(parts[1:], 2):
        if not hasattr(found, part):
            try:
                importlib.import_module(".".join(parts[:count]))
            except ImportError:
                return None
        found = getattr(found, part)
    return None if getattr(found, "__qualname__", "").startswith("placeholder.") else found


def lacks(name, places):
    """Yield the name if it is absent, `name(keyword=)` if a keyword is, or `name(N)` for N arguments."""
    found = served(name)
    if found is None:
        yield name
    elif callable(found) and not isinstance(found, enum.EnumType):
        taken = inspect.signature(found)
        for call in (call for _, call in places if call):
            unknown = unknown_keywords(taken, call)
            yield from (f"{name}({keyword}=)" for keyword in unknown)
            if call_misfit(taken, call, unknown):
                yield f"{name}({len(call.args)})"
