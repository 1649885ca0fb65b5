"""Time Tenon's operators beside their peers, and whole decoder layers by operator, after checking each result
against the reference. Without a GPU, smaller shapes run on the CPU beside PyTorch's operators. The exit
status is 1 if a result is wrong or a call does not run; a missed floor is only shown.
"""

import argparse
import dataclasses
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

import tenon
from tenon._control import build_commit
from tenon.bench import _aiter, table
from tenon.bench.ceilings import measure_ceilings
from tenon.bench.layers import LAYERS
from tenon.bench.layers.runner import run_layer
from tenon.bench.results import Report
from tenon.bench.runner import Machine, find_machine, run_target
from tenon.bench.targets import TARGETS
from tenon.cli._console import stdout_console
from tenon.cli._options import output_path

_NAMES = [*TARGETS, *LAYERS]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets", nargs="*", type=_target, metavar="TARGET", help=f"{', '.join(_NAMES)} (default: all)"
    )
    parser.add_argument("--json", type=output_path, metavar="FILE", help="write the results as JSON")
    parser.add_argument("--plot", type=_plot_path, metavar="FILE", help="draw the ratios (.png, .svg, .pdf)")
    parser.add_argument("--kernel", metavar="NAME", help="force this kernel, such as gpu.linear_tiled")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU if there is one")
    parser.add_argument(
        "--aiter",
        action="store_true",
        help="also time AMD's AITER, which must be installed, where it has the call",
    )


def run(args: argparse.Namespace) -> int:
    if args.json and args.plot and args.json.resolve() == args.plot.resolve():
        raise ValueError(f"--json and --plot both name {args.json}, expected two files")
    names = list(dict.fromkeys(args.targets or _NAMES))
    targets = [name for name in names if name in TARGETS]
    if args.plot and not targets:
        raise ValueError("--plot draws ratios to peers, and a layer has none; name another target too")
    if args.aiter:
        _aiter.require_real()
    machine = dataclasses.replace(find_machine(args.device), with_aiter=args.aiter)
    console = stdout_console()
    ceilings = measure_ceilings(machine.device)
    report = Report(build_commit(), machine.card, machine.backend, torch.__version__, args.kernel, ceilings)
    table.print_heading(console, report)
    if machine.device.type == "cpu":
        console.print("On the CPU the shapes are smaller, and the peers are PyTorch's CPU operators.")
    if not machine.has_floors:
        console.print("The floors are for Hopper GPUs, and do not apply here.")

    with tenon.force(kernel=args.kernel):
        _run_targets(targets, machine, report, console)
        for name in (name for name in names if name in LAYERS):
            report.layers[name] = run_layer(LAYERS[name], machine.device, ceilings)
            table.print_layer(console, name, report.layers[name])
    if targets:
        table.print_summary(console, report)

    if args.json:
        args.json.write_text(report.to_json())
    if args.plot:
        from tenon.bench import plot

        plot.save(report, args.plot)
    if failed := [name for name, result in (report.targets | report.layers).items() if result.failed()]:
        raise RuntimeError(f"{', '.join(failed)} failed")
    return 0


def _run_targets(names: list[str], machine: Machine, report: Report, console: Console) -> None:
    """Add each target to the report, and print it as soon as it is done."""
    stderr = Console(stderr=True)
    progress = Progress(
        *(TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), "shapes"),
        console=stderr,
        auto_refresh=False,  # A refreshing thread would disturb the timings.
        transient=True,
        disable=not stderr.is_interactive,
    )
    task = progress.add_task("", total=sum(len(machine.setup(TARGETS[name]).shapes) for name in names))
    for name in names:
        progress.update(task, description=name)
        with progress:
            report.targets[name] = run_target(
                TARGETS[name],
                machine,
                report.ceilings,
                lambda: progress.update(task, advance=1, refresh=True),
            )
        table.print_target(console, name, report.targets[name])


def _target(name: str) -> str:
    if name not in _NAMES:
        raise argparse.ArgumentTypeError(f"unknown target {name!r}, expected one of {', '.join(_NAMES)}")
    return name


def _plot_path(text: str) -> Path:
    path = output_path(text)
    try:
        from tenon.bench.plot import FORMATS
    except ImportError as error:
        raise argparse.ArgumentTypeError(f"{error}; install it with `pip install matplotlib`") from error
    if path.suffix.lower().removeprefix(".") not in FORMATS:
        raise argparse.ArgumentTypeError(f"{path} has no known suffix, expected one of {', '.join(FORMATS)}")
    return path
