"""Says what a name in the plugin or in a release of vLLM stands for, from their source alone."""

import ast
import functools
import importlib.util
import re
from typing import NamedTuple

_SCOPES = (ast.ClassDef, ast.FunctionDef)


class Missing(Exception):
    pass


class Symbol(NamedTuple):
    """A node, within the function, class or module `parent`. None stands for what the source cannot tell."""

    module: str
    node: ast.AST
    parent: "Symbol | None" = None

    def child(self, node):
        return Symbol(self.module, node, self)

    def walk(self, kinds):
        """Yield each node of those kinds that is inside this one."""
        pending = [(self, self.node)]
        while pending:
            scope, outer = pending.pop()
            for node in ast.iter_child_nodes(outer):
                if isinstance(node, kinds):
                    yield scope.child(node)
                pending.append((scope.child(node) if isinstance(node, _SCOPES) else scope, node))

    def enclosing_class(self):
        return self if isinstance(self.node, ast.ClassDef) else self.parent and self.parent.enclosing_class()

    def __str__(self):
        return getattr(self.node, "name", self.module)


class Instance(Symbol):
    """An object of the class `node`."""


def is_vllm(symbol):
    return symbol is not None and symbol.module.partition(".")[0] == "vllm"


def bindings(node):
    """Return the node that gives each name of a scope its value, at run time."""
    arguments = ast.walk(node.args) if isinstance(node, ast.FunctionDef) else ()
    names = {argument.arg: argument for argument in arguments if isinstance(argument, ast.arg)}
    return names | dict(_bound(node.body, isinstance(node, ast.ClassDef)))


def _bound(body, in_class):
    for node in body:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, node
            case ast.Import() | ast.ImportFrom():
                yield from ((alias.asname or alias.name.partition(".")[0], node) for alias in node.names)
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                yield from zip(map(ast.unparse, names), values, strict=False)
            case ast.Assign(targets=targets):
                yield from ((ast.unparse(target), node.value) for target in targets)
            case ast.AnnAssign() if node.value or in_class:
                yield ast.unparse(node.target), node.value or node
            case ast.If() if ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING"):
                yield from _bound(node.orelse, in_class)
            case ast.If() | ast.Try() | ast.With() | ast.ExceptHandler():
                for part in ("handlers", "orelse", "body"):  # The usual path comes last, and so wins.
                    yield from _bound(getattr(node, part, ()), in_class)


class Program:
    """The `tenon` package in one folder, with the `vllm` package in another."""

    def __init__(self, tenon, vllm, moved):
        self.roots, self.moved, self.used_places = {"tenon": tenon, "vllm": vllm}, moved, set()
        self.module, self.bindings = functools.cache(self._module), functools.cache(bindings)

    def files(self, package):
        """Return the file of each module in a package, or of a single module."""
        root, path = self.roots[package.partition(".")[0]], self._path(package)
        files = sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
        return {
            ".".join(f.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): f for f in files
        }

    def _path(self, name):
        return self.roots[name.partition(".")[0]].joinpath(*name.split("."))

    def _module(self, name):
        if name.partition(".")[0] not in self.roots:
            return None
        path = self._path(name)
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.exists():
                return Symbol(name, ast.parse(file.read_bytes(), file))
        if not path.is_dir():
            raise Missing(f"there is no module {name}")
        return Symbol(name, ast.Module([], []))

    def place(self, place):
        module, _, names = place.partition(":")
        return functools.reduce(self.member, names.split("."), self.module(module))

    def find(self, name):
        for place in self.moved.get(name, ()):
            try:
                found = self.place(place)
            except Missing:
                continue
            self.used_places.add(place)
            return found
        raise Missing(f"no place in MOVED has {name}")

    def value(self, scope, node):
        """Follow an expression to its definition. What cannot be followed stands for itself."""
        match node:
            case ast.Name(id=name):
                scope = self.scope_of(scope, name)
                return scope and self._follow(scope, name)
            case ast.Attribute():
                return self.member(self.value(scope, node.value), node.attr)
            case ast.Subscript():
                generic = self.value(scope, node.value)
                return generic if generic and isinstance(generic.node, ast.ClassDef) else None
            case ast.Call(func=ast.Name(id="find"), args=[ast.Constant(value=name)]):
                return self.find(name)
        return scope.child(node)

    def scope_of(self, scope, name):
        while scope and name not in self.bindings(scope.node):
            scope = scope.parent
        return scope

    def _follow(self, scope, name):
        node = self.bindings(scope.node)[name]
        if isinstance(node, ast.Import | ast.ImportFrom):
            alias = next(a for a in node.names if name == (a.asname or a.name.partition(".")[0]))
            if isinstance(node, ast.Import) and not alias.asname:
                return self.module(name)
            return self.imported(scope, node, alias.name)
        if not isinstance(scope.node, ast.Module) and isinstance(node, ast.Name | ast.Attribute):
            scope = scope.parent if ast.unparse(node).partition(".")[0] == name else scope  # x = x.y
        return self.value(scope, node)

    def imported(self, scope, statement, name):
        if isinstance(statement, ast.Import):
            return self.module(name)
        package = scope.module if self._path(scope.module).is_dir() else scope.module.rpartition(".")[0]
        source = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
        if source == scope.module:
            return self.module(f"{source}.{name}")
        return self.module(source) if name == "*" else self.member(self.module(source), name)

    def member(self, owner, name):
        if owner is None or not isinstance(owner.node, ast.Module | ast.ClassDef):
            return None
        for scope in self.mro(owner) if isinstance(owner.node, ast.ClassDef) else [owner]:
            if name in self.bindings(scope.node):
                return self._follow(scope, name)
        if not is_vllm(owner) or name in ("__name__", "__module__", "__dict__", "__init__"):
            return None
        if isinstance(owner.node, ast.Module):
            path = self._path(f"{owner.module}.{name}")
            if path.is_dir() or path.with_suffix(".py").exists():
                return self.module(f"{owner.module}.{name}")
            for source in self._star_sources(owner):
                if source and not name.startswith("_") and name in self.bindings(source.node):
                    return self.member(source, name)
            if name in (lazy := self._lazy_names(owner)):
                return self._lazy_value(owner, name, lazy[name])
        raise Missing(f"{owner} has no {name}")

    def _star_sources(self, module):
        stars = [n for n in module.node.body if isinstance(n, ast.ImportFrom) and n.names[0].name == "*"]
        return [self.imported(module, star, "*") for star in stars]

    def _lazy_names(self, module):
        """Return the names that the module's `__getattr__` compares with, or finds in a table."""
        scope, names = self.bindings(module.node), {}
        for node in ast.walk(scope.get("__getattr__", ast.Pass())):
            match node:
                case ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant(value=name)]):
                    names[name] = None
                case ast.Name() if isinstance(table := scope.get(node.id), ast.Dict):
                    names |= {
                        getattr(k, "value", None): v for k, v in zip(table.keys, table.values, strict=True)
                    }
        return names

    def _lazy_value(self, module, name, entry):
        """An entry may name a place. Failing that, an annotation may say which class's members it has."""
        if isinstance(entry, ast.Constant) and re.fullmatch(r"[\w.]+:\w+", str(entry.value)):
            return self.place(importlib.util.resolve_name(entry.value, module.module))
        for node in ast.walk(module.node):
            if isinstance(node, ast.AnnAssign) and getattr(node.target, "id", "") == name:
                kind = self.value(module, node.annotation)
                return kind and Instance(*kind)
        return None

    def mro(self, kind):
        """Return the class and its bases in the two packages. A shared base comes after all that have it."""
        bases = [self.value(kind.parent, base) for base in kind.node.bases]
        line = [k for base in bases if base and isinstance(base.node, ast.ClassDef) for k in self.mro(base)]
        return [kind, *reversed(dict.fromkeys(reversed(line)))]
