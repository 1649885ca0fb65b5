"""Lists where the plugin does not fit a release of vLLM."""

import ast
import re
from collections import defaultdict
from typing import NamedTuple

from tests.vllm_releases import signatures
from tests.vllm_releases.signatures import (
    call_misfit,
    decorators,
    method_signature,
    override_misfit,
    unknown_keywords,
)
from tests.vllm_releases.symbols import Instance, Missing, Program, is_vllm

# Unrelated classes of vLLM have methods with these names, so a call by one says nothing about Tenon's.
COMMON = {"__init__", "__call__", "forward", "apply", "build", "check"}


class Replacement(NamedTuple):
    """Once its first `bound` arguments are given, `ours` stands in for `stock` in the package `callers`."""

    ours: str
    bound: int
    stock: str
    callers: str | None = None


class Findings(NamedTuple):
    """A misfit is a fault. The others are faults only if every supported release has them."""

    misfits: set[str]
    unheard: set[str]  # Members of Tenon's classes that override nothing, and that nobody uses.
    spare_places: set[str]


def _name(call):
    return getattr(call.node.func, "attr", None) or getattr(call.node.func, "id", None)


def _where(call):
    return f"{call.module}:{call.node.lineno}"


class Release(Program):
    """`strangers` are calls in vLLM, each as `module:method`, that never reach Tenon's objects."""

    def __init__(self, tenon, vllm, moved, replacements=(), strangers=()):
        super().__init__(tenon, vllm, moved)
        self.misfits, self.unheard, self._strangers = set(), set(), strangers
        self._plugin = [
            symbol for name in self.files("tenon.vllm") for symbol in self.module(name).walk(ast.AST)
        ]
        self._reads = {s.node.attr for s in self._nodes(ast.Attribute) if isinstance(s.node.ctx, ast.Load)}
        self._offered = defaultdict(list)  # By name: Tenon's function, its signature and vLLM bases.
        for check, kinds in (
            (self._check_import, ast.Import | ast.ImportFrom),
            (lambda symbol: self.value(symbol.parent, symbol.node), ast.Attribute | ast.Call),
            (self._check_call, ast.Call),
            (self._check_class, ast.ClassDef),
        ):
            for symbol in self._nodes(kinds):
                self._resolving(check, symbol)
        self._check_keywords()
        for replacement in replacements:
            wanted = f"tenon.vllm.{replacement.ours}"
            (ours,) = (s for s in self._nodes(ast.FunctionDef) if f"{s.module}:{s}" == wanted)
            self._resolving(self._check_replacement, ours, replacement)

    def findings(self):
        places = {place for places in self.moved.values() for place in places}
        return Findings(self.misfits, self.unheard, places - self.used_places)

    def _nodes(self, kinds):
        return [symbol for symbol in self._plugin if isinstance(symbol.node, kinds)]

    def _report(self, symbol, misfit, subject=""):
        if misfit:
            self.misfits.add(f"{symbol.module}: {subject}{misfit}")

    def _resolving(self, check, symbol, *arguments):
        try:
            check(symbol, *arguments)
        except Missing as error:
            self._report(symbol, error)

    def _check_import(self, statement):
        for alias in statement.node.names:
            self._resolving(lambda s, name: self.imported(s, s.node, name), statement, alias.name)

    def _check_call(self, call):
        function, receiver = call.node.func, getattr(call.node.func, "value", None)
        if receiver and ast.unparse(receiver) == "super()":
            callees, is_bound = [self._definition(self.mro(call.enclosing_class())[1:], function.attr)], True
        else:
            callees = [callee := self.value(call.parent, function)]
            is_bound = isinstance(self.value(call.parent, receiver), Instance)
            if callee and isinstance(callee.node, ast.IfExp):
                callees = [
                    self.value(callee.parent, branch) for branch in (callee.node.body, callee.node.orelse)
                ]
        for callee in filter(None, callees):
            if taken := self._signature(callee, is_bound):
                self._report(call, call_misfit(taken, call.node), f"its call of {callee}: ")

    def _signature(self, callee, is_bound):
        """Return None unless vLLM declares it."""
        if isinstance(callee.node, ast.ClassDef):
            line = self.mro(callee)
            if constructor := self._definition(line, "__init__"):
                return self._signature(constructor, True)
            marks = decorators(callee.node) | set(map(ast.unparse, callee.node.bases))
            if is_vllm(callee) and marks & {"dataclass", "config", "NamedTuple"}:
                return signatures.fields_signature([kind.node for kind in reversed(line)])
        if is_vllm(callee) and isinstance(callee.node, ast.FunctionDef):
            is_bound |= "classmethod" in decorators(callee.node)
            return method_signature(callee.node) if is_bound else signatures.signature(callee.node)
        return None

    def _definition(self, classes, name):
        owner = next((kind for kind in classes if name in self.bindings(kind.node)), None)
        return owner and owner.child(self.bindings(owner.node)[name])

    def _check_class(self, kind):
        """A class that Tenon subclasses may stay abstract, and one that it builds has its own constructor."""
        line = self.mro(kind)
        bases = list(filter(is_vllm, line))
        subclassed = {ast.unparse(base) for s in self._nodes(ast.ClassDef) for base in s.node.bases}
        built_here = str(kind) in subclassed or any(_name(s) == str(kind) for s in self._nodes(ast.Call))
        inherited = {n.attr for base in bases for n in ast.walk(base.node) if isinstance(n, ast.Attribute)}
        for name in {name for owner in line for name in self.bindings(owner.node)} if bases else ():
            ours, stock = self._definition(line, name), self._definition(bases, name)
            if is_vllm(ours):
                if "abstractmethod" in decorators(ours.node) and str(kind) not in subclassed:
                    self._report(kind, f"{kind} does not implement {name}")
                continue
            label = f"{ours.parent}.{name}"
            if not stock and name not in inherited | self._reads and ours.module.startswith("tenon.vllm"):
                self.unheard.add(label)
            if not isinstance(ours.node, ast.FunctionDef) or (name == "__init__" and built_here):
                continue
            taken = method_signature(ours.node)
            if stock and isinstance(stock.node, ast.FunctionDef):
                may_rename = name == "__init__" or name not in COMMON  # No check reads a common name's calls.
                self._report(
                    ours, override_misfit(taken, method_signature(stock.node), may_rename), f"{label} "
                )
            if name not in COMMON:
                self._offered[name].append((ours, taken, bases))

    def _check_replacement(self, ours, replacement):
        stock, taken = self.place(replacement.stock), signatures.signature(ours.node, replacement.bound)
        owner = stock.enclosing_class()
        self._report(ours, override_misfit(taken, self._signature(stock, owner is not None)), f"{ours} ")
        if replacement.callers:
            calls = self._calls(replacement.callers, [str(stock)])
            calls = [call for call in calls if self._may_reach(call, self.mro(owner) if owner else [])]
            self._report(ours, not calls and f"nothing in {replacement.callers} calls {stock}")
            for call in calls:
                self._report(ours, call_misfit(taken, call.node), f"{ours}, called at {_where(call)}: ")
            self.unheard.discard(f"{ours.parent}.{ours}")

    def _check_keywords(self):
        """Where Tenon's methods share a name, a call is for those that its other arguments fit."""
        for call in self._calls("vllm", self._offered, r"\.", r"(?![^()=]*\))"):
            offered = [o for o in self._offered[_name(call)] if self._may_reach(call, o[2])]
            lacks = [(ours, taken, unknown_keywords(taken, call.node)) for ours, taken, _ in offered]
            meant = [entry for entry in lacks if not call_misfit(entry[1], call.node, ignoring=entry[2])]
            for ours, _, keywords in meant or lacks:
                misfit = keywords and f"lacks {', '.join(keywords)}, which {_where(call)} passes"
                self._report(ours, misfit, f"{ours.parent}.{ours} ")

    def _calls(self, package, names, before="", after=""):
        """Yield the calls of those names, parsing only the files in which one has those surroundings."""
        pattern = re.compile(rf"{before}(?:{'|'.join(names)})\({after}")
        for module, file in self.files(package).items():
            if file.exists() and pattern.search(file.read_text("utf-8")):
                wanted = {name for name in names if f"{module}:{name}" not in self._strangers}
                yield from (call for call in self.module(module).walk(ast.Call) if _name(call) in wanted)

    def _may_reach(self, call, bases):
        """A call on `self` stays in its line of classes. One on an import or a class names its callee."""
        match getattr(call.node.func, "value", None):
            case ast.Name(id="self" | "cls"):
                return call.enclosing_class() in bases
            case ast.Call(func=ast.Name(id="super")):
                return False
            case ast.Name(id=name):
                scope = self.scope_of(call.parent, name)
                node = scope and self.bindings(scope.node)[name]
                return not isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)
        return True
