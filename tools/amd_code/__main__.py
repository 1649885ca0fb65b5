"""Reads the machine code of the AMD back end."""

import argparse
import re
import sys
from pathlib import Path

from . import check
from .estimate import estimate_tables
from .library import UnreadableError, read_kernels
from .listing import Kernel
from .path import usual_path
from .resources import resource_table


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python3 -m tools.amd_code", description=__doc__)
    parser.add_argument(
        "--library",
        type=Path,
        default=Path("build/amd/lib/libtenon_hip.so"),
        help="the library, or one object file (default: %(default)s)",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="fail on unsafe code, spills, too much LDS, or a poor main loop")
    table = commands.add_parser("table", help="print registers, LDS and occupancy")
    table.add_argument("--all", action="store_true", help="list every kernel, not just the hot ones")
    commands.add_parser("estimate", help="print what bounds each hot kernel on an MI300X, on paper")
    path = commands.add_parser("path", help="print the usual path through a main loop")
    path.add_argument("pattern", help="a regular expression to find in 'TARGET KERNEL'")
    return parser


def _check(kernels: list[Kernel]) -> None:
    if faults := list(check.faults(kernels)):
        sys.exit("\n".join(faults))
    for target in sorted({kernel.target for kernel in kernels}):
        own = [kernel for kernel in kernels if kernel.target == target]
        matrix = sum(map(check.is_matrix_kernel, own))
        print(f"{target}: {len(own)} kernels pass, {matrix} of them matrix kernels")


def _print_paths(kernels: list[Kernel], pattern: str) -> None:
    chosen = [kernel for kernel in kernels if re.search(pattern, f"{kernel.target} {kernel.name}")]
    if not chosen:
        raise LookupError(f"no kernel matches {pattern}")
    for kernel in chosen:
        print(f"{kernel.target} {kernel.name}")
        print(*(f"  {i.address:x}  {i.opcode} {i.operands}" for i in usual_path(kernel)), sep="\n")


def _run(arguments: argparse.Namespace) -> None:
    kernels = read_kernels(arguments.library)
    match arguments.command:
        case "check":
            _check(kernels)
        case "table":
            print(resource_table(kernels, arguments.all))
        case "estimate":
            print(estimate_tables(kernels))
        case "path":
            _print_paths(kernels, arguments.pattern)


if __name__ == "__main__":
    try:
        _run(_parser().parse_args())
    except (UnreadableError, LookupError, OSError, re.error) as error:
        sys.exit(f"amd_code: {error}")
