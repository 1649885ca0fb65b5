"""Hand-picked cases for `pytest.mark.parametrize`: keyword arguments of a builder, named after them."""

import pytest

from tenon._testing.memory import BF16, FP16, FP32

_SHORT_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}


def _label(value):
    if isinstance(value, dict):
        return f"({_name(value)})"
    if isinstance(value, list | tuple):
        return ".".join(map(_label, value)) if len(value) <= 6 else f"{len(value)}x"
    return _SHORT_NAMES.get(value) or str(value).removeprefix("torch.")


def _name(settings):
    return ",".join(key if value is True else f"{key}:{_label(value)}" for key, value in settings.items())


def case(**settings):
    return pytest.param(settings, id=_name(settings) or "defaults")


def large(**settings):
    """A full-size case, which only a GPU runs."""
    return pytest.param(settings, id=_name(settings), marks=pytest.mark.large)


def in_types(cases, dtypes=(BF16, FP16)):
    """Repeat each case in every type, unless it names its own."""
    result = []
    for param in cases:
        [settings] = param.values
        variants = [settings] if "dtype" in settings else [settings | {"dtype": dtype} for dtype in dtypes]
        result += [pytest.param(variant, id=_name(variant), marks=param.marks) for variant in variants]
    return result
