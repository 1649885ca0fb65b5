"""The plugin's environment variables. No other module reads the environment."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, get_args

from tenon import _library

USE = "VLLM_USE_TENON"
DISABLE = "VLLM_TENON_DISABLE"
ENABLE = "VLLM_TENON_ENABLE"

Family = Literal[
    "norm",
    "activation",
    "linear",
    "quant",
    "rope",
    "attention",
    "mla",
    "sparse",
    "delta",
    "residual",
    "routing",
    "moe",
    "fusion",
]
FAMILIES: tuple[Family, ...] = get_args(Family)


def plugin_is_on() -> bool:
    value = os.environ.get(USE, "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{USE} is {value!r}, expected 0 or 1")
    return value.lower() in ("1", "true")


def families(variable: str) -> list[str]:
    """Return the families that DISABLE or ENABLE names."""
    names = {name.strip() for name in os.environ.get(variable, "").split(",")} - {""}
    if unknown := sorted(names.difference(FAMILIES)):
        raise ValueError(f"{variable} names {unknown[0]!r}, expected some of {', '.join(FAMILIES)}")
    return sorted(names)


def declarations() -> dict[str, Callable[[], object]]:
    """Return entries for vLLM's table of variables, whose values key its cache of compiled models."""
    return {USE: _build_digest} | {name: functools.partial(families, name) for name in (DISABLE, ENABLE)}


@functools.cache
def _build_digest() -> str:
    """Hash what a compiled model holds of Tenon: its Python, and the binding's schemas."""
    files = [*sorted(Path(__file__).parents[1].rglob("*.py")), _library.DIRECTORY / "libtenon_torch.so"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
