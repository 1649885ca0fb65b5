"""The plugin's environment variables. No other module reads the environment."""

import os
from collections.abc import Callable
from typing import Literal, get_args

import tenon

USE = "VLLM_USE_TENON"
DISABLE = "VLLM_TENON_DISABLE"

Family = Literal[
    "norm", "activation", "linear", "quant", "rope", "attention", "mla", "routing", "moe", "fusion"
]
FAMILIES: tuple[Family, ...] = get_args(Family)


def plugin_is_on() -> bool:
    value = os.environ.get(USE, "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{USE} is {value!r}, expected 0 or 1")
    return value.lower() in ("1", "true")


def disabled_families() -> list[str]:
    names = {name.strip() for name in os.environ.get(DISABLE, "").split(",")} - {""}
    if unknown := sorted(names.difference(FAMILIES)):
        raise ValueError(f"{DISABLE} names {unknown[0]!r}, expected some of {', '.join(FAMILIES)}")
    return sorted(names)


def declarations() -> dict[str, Callable[[], object]]:
    """Return entries for vLLM's table of variables, whose values key its cache of compiled models."""
    return {USE: lambda: tenon.__version__, DISABLE: disabled_families}
