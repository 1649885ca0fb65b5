"""Run each operator that a model would use, at the model's shapes and on random inputs, against the float64
reference. Only the model's config.json is read. The exit status is 1 if a result is wrong or a call does not
run.
"""

import argparse
import math
from typing import NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from tenon._check.cases import Case, list_cases, steps
from tenon._check.config import read_config
from tenon._check.judge import Error
from tenon._check.model import Model, read_model
from tenon._check.probe import Probe, Step
from tenon.bench.runner import find_machine
from tenon.cli._console import stdout_console
from tenon.cli._options import add_model, positive

_WIDTH = 130


class _Row(NamedTuple):
    """`error` is that of the output nearest to its limit. `failure` is empty if the case passed."""

    case: Case
    operator: str
    kernel: str
    error: Error | None
    failure: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--tp", type=positive, default=1, metavar="N", help="check one of N tensor-parallel ranks (default 1)"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU if there is one")


def run(args: argparse.Namespace) -> int:
    machine = find_machine(args.device)
    try:
        model = read_model(read_config(args.model), args.tp)
        work = {step: list_cases(model, step, machine.device) for step in steps(machine.device)}
    except ValueError as error:
        raise ValueError(f"--model {args.model}: {error}") from error

    console, stderr = stdout_console(), Console(stderr=True)
    if not console.is_terminal:
        console.width = _WIDTH
    dtype = "fp16" if model.dtype == torch.float16 else "bf16"
    share = f", one rank of {model.tp}" if model.tp > 1 else ""
    console.print(f"{args.model}: {model.kind} in {dtype}{share}", soft_wrap=True)
    console.print(f"{machine.card}, back end {machine.backend}")
    rows: list[_Row] = []
    for step, cases in work.items():
        shown = track(cases, step.name, console=stderr, transient=True, disable=not stderr.is_interactive)
        done = [_run_case(case, Probe(machine.device, model.dtype)) for case in shown]
        _print_step(console, step, done)
        rows += done

    console.print()
    for note in _notes(model, rows):
        console.print(note, soft_wrap=True)
    if failed := sum(bool(row.failure) for row in rows):
        raise RuntimeError(f"{failed} of {len(rows)} calls failed")
    console.print(f"All {len(rows)} calls match the reference.")
    return 0


def _run_case(case: Case, probe: Probe) -> _Row:
    try:
        worst = max(case.check(probe), key=lambda error: error.size / error.limit)
    except (MemoryError, RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return _Row(case, probe.operator, probe.kernel, None, reason)
    failure = ""
    if worst.size > worst.limit:
        distance = f"is off by {worst.size:.2%}" if math.isfinite(worst.size) else "is wrong"
        failure = f"{worst.output} {distance}, expected an error of at most {worst.limit:.1%}"
    return _Row(case, probe.operator, probe.kernel, worst, failure)


def _print_step(console: Console, step: Step, rows: list[_Row]) -> None:
    console.print(f"\n{step.name}: {step.tokens} tokens of {len(step.queries)} sequences", style="bold")
    table = Table(
        *(Column(header, overflow="fold") for header in ("part", "operator", "shape", "kernel")),
        *(Column(header, justify="right", no_wrap=True) for header in ("error", "limit")),
        Column("result", no_wrap=True),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for case, operator, kernel, error, failure in rows:
        numbers = (f"{error.size:.3%}", f"{error.limit:.1%}") if error else ("-", "-")
        cells = case.part, operator or "-", case.shape, kernel or "-", *numbers, "FAILED" if failure else "ok"
        table.add_row(*cells, style="red" if failure else None)
    console.print(table)
    for row in rows:
        if row.failure:
            console.print(f"FAILED {row.case.part}: {row.failure}", style="red", soft_wrap=True)


def _notes(model: Model, rows: list[_Row]) -> list[str]:
    notes = list(dict.fromkeys(row.case.note for row in rows if row.case.note))
    if model.kind == "kimi_linear":
        notes.append("Tenon has no linear attention, so the layers that use it are not checked.")
    return notes
