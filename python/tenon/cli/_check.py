"""Run each operator that a model would use, at the model's shapes and on random inputs, against the float64
reference, and list each kind of layer as checked or not covered. No weights are read. The exit status is 1 if
a result is wrong, a call does not run, or Tenon lacks the model's quantisation format.
"""

import argparse

import torch
from rich.console import Console
from rich.progress import track

from tenon._check.cases import Step, list_cases, steps
from tenon._check.coverage import Kind, kinds_of, share_text
from tenon._check.layers import Model
from tenon._check.outcome import Outcome, run_case
from tenon._console import new_table, stdout_console
from tenon.bench.runner import find_machine
from tenon.cli._options import add_model, positive, require

_WIDTH = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--tp", type=positive, default=1, metavar="N", help="check one of N tensor-parallel ranks (default 1)"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU if there is one")


def run(args: argparse.Namespace) -> int:
    require("transformers", "transformers")
    from tenon._check.learn.model import read_model

    machine = find_machine(args.device)
    try:
        model = read_model(args.model, args.tp)
    except ValueError as error:
        raise ValueError(f"--model {args.model}: {error}") from error

    console, stderr = stdout_console(), Console(stderr=True)
    if not console.is_terminal:
        console.width = _WIDTH
    dtype = "fp16" if model.dtype == torch.float16 else "bf16"
    share = f", one rank of {args.tp}" if args.tp > 1 else ""
    console.print(f"{args.model}: {model.kind} in {dtype}{share}, built as {model.source}", soft_wrap=True)
    console.print(f"{machine.card}, back end {machine.backend}")
    rows: list[Outcome] = []
    for step in steps(machine.device):
        cases = list_cases(model, step, machine.device)
        shown = track(cases, step.name, console=stderr, transient=True, disable=not stderr.is_interactive)
        done = [run_case(case, machine.device) for case in shown]
        _print_step(console, step, done)
        rows += done
    _conclude(console, model, rows)
    return 0


def _conclude(console: Console, model: Model, rows: list[Outcome]) -> None:
    """Print the layers and the verdict. Raise RuntimeError if the model does not pass."""
    kinds = kinds_of(model, {index for row in rows if row.failure for index in row.case.layers})
    _print_layers(console, kinds)
    console.print()
    for note in dict.fromkeys(row.case.note for row in rows if row.case.note):
        console.print(note, soft_wrap=True)
    if failed := sum(bool(row.failure) for row in rows):
        raise RuntimeError(f"{failed} of {len(rows)} calls failed")
    gaps = [kind for kind in kinds if kind.gap]
    covered = share_text(1 - sum(kind.share for kind in gaps))
    console.print(f"The {len(rows)} calls match the reference, and cover {covered} of the weights.")
    console.print(f"Of {len(kinds)} kinds of layer, Tenon does not cover {len(gaps)}.")
    if lacking := dict.fromkeys(str(layer.lacking) for layer in model.layers if layer.lacking):
        raise RuntimeError(f"Tenon has no kernel for {' or '.join(lacking)}, which this model uses")
    if not rows:
        raise RuntimeError("Tenon covers none of this model's layers")


def _print_step(console: Console, step: Step, rows: list[Outcome]) -> None:
    console.print(f"\n{step.name}: {step.tokens} tokens of {len(step.queries)} sequences", style="bold")
    table = new_table(("part", "operator", "shape", "kernel"), ("error", "limit"))
    table.add_column("result", no_wrap=True)
    for case, operator, kernel, error, failure in rows:
        numbers = (f"{error.size:.3%}", f"{error.limit:.1%}") if error else ("-", "-")
        cells = case.part, operator or "-", case.shape, kernel or "-", *numbers, "FAILED" if failure else "ok"
        table.add_row(*cells, style="red" if failure else None)
    console.print(table)
    for row in rows:
        if row.failure:
            console.print(f"FAILED {row.case.part}: {row.failure}", style="red", soft_wrap=True)


def _print_layers(console: Console, kinds: list[Kind]) -> None:
    console.print("\nlayers", style="bold")
    table = new_table(("layer", "kind"), ("count", "weights"))
    table.add_column("result", no_wrap=True)
    for kind in kinds:
        result = "not covered" if kind.gap else "FAILED" if kind.failed else "checked"
        cells = kind.name, kind.kind, str(kind.layers), share_text(kind.share) if kind.share else "-", result
        table.add_row(*cells, style="yellow" if kind.gap else "red" if kind.failed else None)
    console.print(table)
    reasons: dict[str, list[str]] = {}
    for kind in kinds:
        if kind.gap:
            reasons.setdefault(kind.gap, []).append(kind.name)
    for reason, names in reasons.items():
        console.print(f"Not covered: {', '.join(dict.fromkeys(names))}: {reason}.", soft_wrap=True)
