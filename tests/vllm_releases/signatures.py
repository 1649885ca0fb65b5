"""Says whether a function, as its source declares it, takes a call."""

import ast
from inspect import Parameter, Signature

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def decorators(node):
    return {
        ast.unparse(getattr(d, "func", d)).rpartition(".")[2] for d in getattr(node, "decorator_list", ())
    }


def _parameter(name, kind, default=None):
    return Parameter(name, kind, default=... if default else Parameter.empty)


def signature(function, bound=0):
    """Leave out the first `bound` parameters. A key that it reads from its `**kwargs` is required."""
    given = function.args
    named = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(named) - len(given.defaults)) + given.defaults
    found = [_parameter(a.arg, _POSITIONAL[a in given.args], d) for a, d in zip(named, defaults, strict=True)]
    found = found[bound:] + ([Parameter(given.vararg.arg, Parameter.VAR_POSITIONAL)] if given.vararg else [])
    keywords = {a.arg: default for a, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)}
    for node in ast.walk(function) if given.kwarg else ():
        match node:
            case ast.Subscript(ast.Name(given.kwarg.arg), ast.Constant(str(key)), ast.Load()):
                keywords[key] = None
    found += [_parameter(name, Parameter.KEYWORD_ONLY, default) for name, default in keywords.items()]
    return Signature(found + ([Parameter(given.kwarg.arg, Parameter.VAR_KEYWORD)] if given.kwarg else []))


def method_signature(function):
    return signature(function, "staticmethod" not in decorators(function))


def fields_signature(classes):
    """Return the constructor of a dataclass or named tuple, given its bases first."""
    fields = {n.target.id: n for kind in classes for n in kind.body if isinstance(n, ast.AnnAssign)}
    fields = {name: n.value for name, n in fields.items() if "ClassVar" not in ast.unparse(n.annotation)}
    found = [_parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default) for name, default in fields.items()]
    return Signature(found, __validate_parameters__=False)  # With kw_only, defaults come in any order.


def _refusal(bind, count, keywords):
    try:
        bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def call_misfit(taken, call, ignoring=()):
    count = sum(not isinstance(argument, ast.Starred) for argument in call.args)
    names = [keyword.arg for keyword in call.keywords]
    unpacks, keywords = count < len(call.args) or None in names, set(names) - {None, *ignoring}
    return _refusal(taken.bind_partial, count, keywords) or (
        not unpacks and _refusal(taken.bind, count, keywords)
    )


def unknown_keywords(taken, call):
    return [k.arg for k in call.keywords if k.arg and _refusal(taken.bind_partial, 0, [k.arg])]


def override_misfit(ours, stock, may_rename=True):
    """Pass all of `stock`'s arguments by name, but with `may_rename` a required one by its place."""
    mine, theirs = ([p.name for p in s.parameters.values() if p.kind in _POSITIONAL] for s in (ours, stock))
    passed = {p.name: p.name for p in stock.parameters.values() if p.kind not in _VARIADIC}
    for name, stock_name in zip(mine, theirs, strict=False):
        required = stock.parameters[stock_name].default is Parameter.empty
        if name != stock_name and (name in passed or stock_name in mine or not (may_rename and required)):
            return f"has {name} in the place of {stock_name}"
        passed[stock_name] = name
    if lacking := [name for name in passed.values() if _refusal(ours.bind_partial, 0, [name])]:
        return f"lacks {', '.join(lacking)}"
    is_open = any(p.kind is p.VAR_KEYWORD for p in stock.parameters.values())
    return not is_open and _refusal(ours.bind, 0, passed.values())
