"""Loads the compiled binding, which registers `torch.ops.tenon`."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import torch

from tenon._autograd import tracked

DIRECTORY = Path(os.environ.get("TENON_LIBRARY_DIR") or Path(__file__).parent / "lib").resolve()
_PATH = DIRECTORY / "libtenon_torch.so"
if not _PATH.is_file():
    raise ImportError(
        f"Tenon's compiled library is not in {DIRECTORY}. Install the package with `pip install .`, "
        "or run `make build` and set TENON_LIBRARY_DIR to build/lib."
    )

# The functions of src/torch/control.cpp, which steer calls and are not operators themselves.
control = ctypes.CDLL(str(_PATH))
for _function in (
    "backends",
    "commit",
    "kernels",
    "last_plan",
    "last_refusal",
    "load_backend",
    "register",
    "take_counts",
):
    getattr(control, f"tenon_{_function}").restype = ctypes.c_char_p

ops = torch.ops.tenon


def raise_refusal(error: RuntimeError) -> None:
    """Raise ValueError if the error is for a bad argument. Some releases of PyTorch lose that type."""
    refusal = control.tenon_last_refusal().decode()
    if refusal and str(error).startswith(refusal):
        raise ValueError(refusal) from None


def call(operator: Any, *args: object) -> None:
    """Run an operator. A bad argument raises ValueError."""
    try:
        operator(*args)
    except RuntimeError as error:
        raise_refusal(error)
        raise


def _trace(operator: str, *args: object) -> None:
    """Stand in for an operator on tensors that have no data. It returns nothing, so this computes nothing.

    A single meta tensor among real ones also leads here, and must not pass for a call that ran.
    """
    schema = getattr(ops, operator).default._schema
    names = (argument.name for argument in schema.arguments)
    devices = {name: arg.device for name, arg in zip(names, args, strict=False) if torch.is_tensor(arg)}
    real = [device for device in devices.values() if device.type != "meta"]
    for name, device in devices.items():
        if real and device != real[0]:
            raise ValueError(f"{operator}: {name} is on {device}, expected {real[0]}")


_registered = control.tenon_register().decode()
if _registered.startswith("!"):
    raise ImportError(_registered[1:])
OPERATORS = _registered.split()
for _operator in OPERATORS:
    torch.library.register_fake(f"tenon::{_operator}", functools.partial(_trace, _operator))
    _packet = getattr(ops, _operator)
    for _entry in (_packet.default, _packet):
        _entry._op = tracked(_operator, _entry._op)
