"""Prints what programs may depend on, a line each: names, operator schemas and command-line options."""

import argparse
import enum
import importlib
import inspect
import pkgutil

import torch

import tenon.aiter
from tenon import cli

MODULES = ["tenon", *(f"tenon.{name}" for name in ("distributed", "fusion", "reference", "transformers"))]


def signature(function):
    """Annotations are left out: no call depends on them, and their text varies with PyTorch's version."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def describe(path, value):
    if isinstance(value, enum.EnumType):
        yield from (f"{path}.{member.name} = {member.value}" for member in value)
    elif inspect.isclass(value):
        yield f"{path}{signature(value)}"
        for name, member in vars(value).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                yield f"{path}.{name}{signature(member)}"
    elif callable(value):
        yield f"{path}{signature(value)}"
    else:
        yield path


def public_names(module):
    """Its `__all__`, or else the names that it defines, element types included."""
    if hasattr(module, "__all__"):
        return module.__all__
    declared = [name for name in getattr(module, "__annotations__", {}) if name not in vars(module)]
    return declared + [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (getattr(value, "__module__", None) == module.__name__ or isinstance(value, torch.dtype | dict))
    ]


def python_names():
    facade = [each.name for each in pkgutil.walk_packages(tenon.aiter.__path__, "tenon.aiter.")]
    for path in [*MODULES, "tenon.aiter", *(path for path in facade if "._" not in path)]:
        module = importlib.import_module(path)
        for name in public_names(module):
            yield from describe(f"{path}.{name}", getattr(module, name))


def schemas():
    tenon.backends()  # Loads the library.
    return [str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("tenon::")]


def options(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from options(command)
        elif not isinstance(action, argparse._HelpAction):
            facts = {key: getattr(action, key) for key in ("nargs", "default", "choices")}
            facts["required"] = True if action.option_strings and action.required else None
            told = [
                f"{key}={value}" for key, value in facts.items() if value not in (None, argparse.SUPPRESS)
            ]
            yield " ".join([parser.prog, *(action.option_strings or [action.dest]), *told])


def surface():
    return sorted({*python_names(), *schemas(), *options(cli._parser())})


if __name__ == "__main__":
    print(*surface(), sep="\n")
