"""Finds AMD's own AITER, the peer of `tenon bench --aiter`."""

import importlib
from typing import Any


def require_real() -> None:
    """Raise ImportError unless `import aiter` works, and gives another package than Tenon's facade."""
    try:
        package = importlib.import_module("aiter")
    except Exception as error:  # It probes the GPU and compiles as it is imported.
        raise ImportError(f"--aiter needs AMD's AITER, which cannot be imported: {error}") from error
    if not hasattr(package, "rms_norm"):  # An unrelated package has this name too.
        raise ImportError(f"--aiter needs AMD's AITER, but `import aiter` gives {package!r}")
    if getattr(package.rms_norm, "__module__", "").startswith("tenon."):
        raise ImportError("--aiter needs AMD's AITER, but `import aiter` gives Tenon's facade")


def aiter(submodule: str = "") -> Any:
    """Return AITER, or one of its modules."""
    return importlib.import_module(f"aiter.{submodule}" if submodule else "aiter")
