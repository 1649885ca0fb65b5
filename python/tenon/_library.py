"""Loads the compiled binding, which registers `torch.ops.tenon`."""

import ctypes
import os
from pathlib import Path

import torch

DIRECTORY = Path(os.environ.get("TENON_LIBRARY_DIR") or Path(__file__).parent / "lib").resolve()
_PATH = DIRECTORY / "libtenon_torch.so"
if not _PATH.is_file():
    raise ImportError(
        f"Tenon's compiled library is not in {DIRECTORY}. Install the package with `pip install .`, "
        "or run `make build` and set TENON_LIBRARY_DIR to build/lib."
    )

# The functions of src/torch/control.cpp, which steer calls and are not operators themselves.
control = ctypes.CDLL(str(_PATH))
for _function in ("backends", "commit", "last_plan", "load_backend", "register", "take_counts"):
    getattr(control, f"tenon_{_function}").restype = ctypes.c_char_p

ops = torch.ops.tenon


def _no_result(*_args: object, **_kwargs: object) -> None:
    """Every operator writes into tensors that it is given, so tracing one has nothing to compute."""


_registered = control.tenon_register().decode()
if _registered.startswith("!"):
    raise ImportError(_registered[1:])
for _operator in _registered.split():
    torch.library.register_fake(f"tenon::{_operator}", _no_result)
