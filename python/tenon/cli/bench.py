"""Time Tenon's operators beside their peers, and whole decoder layers by operator, after checking each result
against the reference. Without a GPU, smaller shapes run on the CPU beside PyTorch's operators. The exit
status is 1 if a result is wrong or a call does not run; a missed floor or a missing peer is only shown.
"""

import argparse
import contextlib
import dataclasses
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

import tenon
from tenon._console import stdout_console
from tenon._control import build_commit
from tenon.bench import _aiter, table
from tenon.bench.ceilings import measure_ceilings
from tenon.bench.layers import LAYERS
from tenon.bench.layers.runner import run_layer
from tenon.bench.precompile import precompile
from tenon.bench.results import Report, SweepResult
from tenon.bench.runner import find_machine
from tenon.bench.suite import Suite, find
from tenon.bench.targets import GRIDS, TARGETS
from tenon.cli._options import output_path, plot_path, positive, require_two_files

_DEFAULT = [*TARGETS, *LAYERS]
_NAMES = [*_DEFAULT, *GRIDS, "grids"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="*",
        type=_target,
        metavar="TARGET",
        help=f"{', '.join(_NAMES)}, which is all of those (default: all but the grids)",
    )
    parser.add_argument("--json", type=output_path, metavar="FILE", help="write the results as JSON")
    parser.add_argument("--plot", type=plot_path, metavar="FILE", help="draw the ratios (.png, .svg, .pdf)")
    parser.add_argument("--seed", type=_seed, default=0, metavar="N", help="for the grids' drawn cases")
    parser.add_argument(
        "--jobs", type=positive, metavar="N", help="first let the peers compile their kernels, in N processes"
    )
    parser.add_argument("--kernel", metavar="NAME", help="force this kernel, such as gpu.linear_tiled")
    parser.add_argument(
        "--sweep", action="store_true", help="time all of Tenon's configurations for each case, and no peer"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU if there is one")
    parser.add_argument(
        "--aiter",
        action="store_true",
        help="also time AMD's AITER, which must be installed, where it has the call",
    )


def run(args: argparse.Namespace) -> int:
    require_two_files(args)
    names = _expand(args.targets or (list(TARGETS) if args.sweep else _DEFAULT))
    targets = [name for name in names if name not in LAYERS]
    if args.sweep and targets != names:
        raise ValueError("--sweep varies one operator's call, and a layer makes many; name targets or grids")
    if args.sweep and (args.plot or args.jobs or args.aiter):
        raise ValueError("--sweep times no peer, so it cannot go with --plot, --jobs or --aiter")
    if args.plot and not targets:
        raise ValueError("--plot draws ratios to peers, and a layer has none; name another target too")
    if args.aiter:
        _aiter.require_real()
    machine = dataclasses.replace(find_machine(args.device), with_aiter=args.aiter)
    console = stdout_console()
    if args.jobs:
        for problem in precompile(targets, machine, args.seed, args.jobs):
            console.print(f"Not compiled ahead: {problem}", style="yellow", soft_wrap=True)
    ceilings = measure_ceilings(machine.device)
    report = Report(
        build_commit(), machine.card, machine.backend, torch.__version__, args.kernel, ceilings, args.seed
    )
    table.print_heading(console, report)
    if machine.device.type == "cpu" and not args.sweep:
        console.print("On the CPU the shapes are smaller, and the peers are PyTorch's CPU operators.")
    if not machine.has_floors and not args.sweep:
        console.print("The floors are for Hopper GPUs, and do not apply here.")

    with contextlib.closing(Suite(machine, report, args.sweep)) as suite:
        _run_targets(targets, suite, console, args.json)
    with tenon.force(kernel=args.kernel):
        for name in (name for name in names if name in LAYERS):
            report.layers[name] = run_layer(LAYERS[name], machine.device, ceilings)
            _save(report, args.json)
            table.print_layer(console, name, report.layers[name])
    if args.sweep:
        table.print_sweep_summary(console, report)
    elif targets:
        table.print_summary(console, report)

    if args.plot:
        from tenon.bench import plot

        plot.draw(report).savefig(args.plot, dpi=150)
    results = report.targets | report.layers | report.sweeps
    if failed := [name for name, result in results.items() if result.failed()]:
        raise RuntimeError(f"{', '.join(failed)} failed")
    return 0


def _expand(names: list[str]) -> list[str]:
    return list(dict.fromkeys(each for name in names for each in (GRIDS if name == "grids" else [name])))


def _run_targets(names: list[str], suite: Suite, console: Console, json: Path | None) -> None:
    """Save and print each target as soon as it is done, so that a run that is killed leaves its results."""
    stderr = Console(stderr=True)
    progress = Progress(
        *(TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), "shapes"),
        console=stderr,
        auto_refresh=False,  # A refreshing thread would disturb the timings.
        transient=True,
        disable=not stderr.is_interactive,
    )
    total = sum(len(find(name).on(suite.machine.device).shapes(suite.report.seed)) for name in names)
    task = progress.add_task("", total=total)
    for name in names:
        progress.update(task, description=name)
        with progress:
            result = suite.run(name, lambda: progress.update(task, advance=1, refresh=True))
        _save(suite.report, json)
        if isinstance(result, SweepResult):
            table.print_sweep(console, name, result)
        else:
            table.print_target(console, name, result)


def _save(report: Report, path: Path | None) -> None:
    if path:
        path.write_text(report.to_json())


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"is {text!r}, expected a whole number from 0 up")
    return int(text)


def _target(name: str) -> str:
    if name not in _NAMES:
        raise argparse.ArgumentTypeError(f"unknown target {name!r}, expected one of {', '.join(_NAMES)}")
    return name
