"""Gathers the `CASES` of every tests/ops/FAMILY/cases.py for the tests that all operators share."""

import functools
import importlib
from pathlib import Path

import tenon

_AT_LOAD = ("pack_weight", "quantize_weight", "section_axes")  # Plain PyTorch, with no kernel
OPERATORS = [
    name
    for name in tenon.__all__
    if getattr(tenon, name).__module__.startswith("tenon.ops") and name.islower() and name not in _AT_LOAD
]

CASES = {
    cases.name: cases
    for path in sorted(Path(__file__).parents[1].glob("ops/*/cases.py"))
    for cases in importlib.import_module(f"tests.ops.{path.parent.name}.cases").CASES
}

# Each takes `Target.fp8_type`, and returns a call.
SAMPLES = {name: functools.partial(cases.call, **cases.sample) for name, cases in CASES.items()}


def labelled(field):
    """Like `SAMPLES`, for the calls in one of the mappings of `Cases`."""
    return {
        f"{name}, {label}": functools.partial(cases.call, **settings)
        for name, cases in CASES.items()
        for label, settings in getattr(cases, field).items()
    }


def listed(field):
    """The rows in one of the lists of `Cases`, each after its operator's name."""
    return [(name, *row) for name, cases in CASES.items() for row in getattr(cases, field)]


def cases_of(call):
    return CASES[call.operator.__name__]


def core_name(call):
    return cases_of(call).core_name
