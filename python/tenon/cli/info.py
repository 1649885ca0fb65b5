"""Show the build, its back ends and their devices, and why a back end cannot run."""

import argparse
import platform

import torch

import tenon
from tenon._console import new_table, stdout_console
from tenon._control import build_commit
from tenon._library import DIRECTORY


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments."""


def run(args: argparse.Namespace) -> int:
    console = stdout_console()
    console.print(f"Tenon {tenon.__version__}, built from commit {build_commit()}")
    console.print(f"Library: {DIRECTORY}", soft_wrap=True)
    console.print(f"Python {platform.python_version()}, PyTorch {torch.__version__}\n")

    table = new_table(["back end", "device type", "fp8", "status", "devices, or why it cannot run"])
    served: set[str] = set()
    for backend in tenon.backends():
        status, detail = "cannot run", backend.problem
        if backend.devices:
            status = "available" if backend.device_type in served else "default"
            detail = "\n".join(backend.devices)
            served.add(backend.device_type)
        fp8 = str(backend.fp8).removeprefix("torch.float8_")
        table.add_row(backend.name, backend.device_type, fp8, status, detail)
    console.print(table)

    if torch.cuda.is_available() and "cuda" not in served:
        console.print("\nPyTorch sees a GPU, but no back end of this build can run on it.")
    elif "cuda" in served and not torch.cuda.is_available():
        console.print("\nTenon sees a GPU, but this build of PyTorch cannot use it.")
    return 0
