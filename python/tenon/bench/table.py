"""Prints results as tables that fit 100 columns."""

from rich.console import Console
from rich.text import Text

from tenon._console import new_table
from tenon.bench.results import (
    MISSING,
    Comparison,
    LayerResult,
    Report,
    ShapeResult,
    SweepResult,
    TargetResult,
    WorstCase,
)


def print_heading(console: Console, report: Report) -> None:
    """Say what is being measured, and against which ceilings."""
    console.print(f"Tenon commit {report.commit}, PyTorch {report.torch}")
    console.print(f"{report.card}, back end {report.backend}")
    memory = _rate(report.ceilings.bytes_per_second / 1e12, "TB/s")
    matrix = _rate(report.ceilings.flops_per_second / 1e12, "TFLOP/s")
    console.print(f"Measured ceilings: memory {memory}, matrix product {matrix}")
    if report.forced_kernel:
        console.print(f"Forced kernel: {report.forced_kernel}")


def print_target(console: Console, name: str, target: TargetResult) -> None:
    """Print a row for each shape of a target, then its failures."""
    console.print(Text.assemble("\n", (name, "bold"), f": {target.description}; peer: {target.peer}"))
    if target.worst:
        _print_cases(console, target)
    else:
        _print_shapes(console, target.shapes)
        _print_aiter(console, target.shapes)
    _print_notes(console, "No figure for", "yellow", [(s.shape, s.unavailable) for s in target.shapes])
    _print_notes(console, "FAILED", "red", [(s.shape, s.errors) for s in target.shapes])


def _print_shapes(console: Console, shapes: list[ShapeResult]) -> None:
    extra = next((shape.extra for shape in shapes if shape.extra), None)
    table = new_table(["shape", "kernel"], ["time us", "rate", "ceiling", "peer us", "ratio"])
    if extra:
        table.add_column(extra.name, justify="right", overflow="fold")
    for shape in shapes:
        cells = [shape.shape, shape.kernel or "-", *_our_cells(shape), *_peer_cells(shape.peer)]
        if extra:
            cells.append("{} {:>5}".format(*_peer_cells(shape.extra)))
        table.add_row(*cells)
    console.print(table)
    if extra:
        console.print(f"{extra.name}: its time in us and the ratio to it")


def _print_cases(console: Console, grid: TargetResult) -> None:
    """Where a grid has several peers, a column names each case's fastest."""
    several = any(case.peer and case.peer.name != grid.peer for case in grid.shapes)
    table = new_table(["case", "kernel"], ["time us", "ceiling", "peer us", "ratio", *["peer"] * several])
    for case in grid.shapes:
        us, _, share = _our_cells(case)
        cells = [case.shape + " *" * case.drawn, case.kernel or "-", us, share, *_peer_cells(case.peer)]
        table.add_row(*cells, *[case.peer.name if case.peer else "-"] * several)
    console.print(table)
    console.print(f"* Drawn from the seed. {len(grid.shapes)} cases took {grid.seconds:.1f} s.")


def _print_notes(console: Console, title: str, style: str, notes: list[tuple[str, list[str]]]) -> None:
    """Print each note's first line once, however many shapes have it."""
    shapes: dict[str, list[str]] = {}
    for shape, texts in notes:
        for text in texts:
            shapes.setdefault(text.splitlines()[0], []).append(shape)
    for line, (first, *others) in shapes.items():
        where = f"{first} and {len(others)} more" if others else first
        console.print(f"{title} {where}: {line}", style=style, soft_wrap=True)


def _print_aiter(console: Console, shapes: list[ShapeResult]) -> None:
    if not any(shape.aiter for shape in shapes):
        return
    table = new_table(["shape"], ["Tenon us", "AITER us", "ratio"])
    for shape in shapes:
        ours = _number(shape.aiter.us / shape.aiter.ratio) if shape.aiter else "-"
        table.add_row(shape.shape, ours, *_peer_cells(shape.aiter))
    console.print("", table)


def print_sweep(console: Console, name: str, sweep: SweepResult) -> None:
    """Print a row for each case, with the best configuration if it was not chosen; then failures."""
    console.print(Text.assemble("\n", (name, "bold"), f": {sweep.description}"))
    table = new_table(["case", "chosen", "best"], ["of", "time us", "ratio"])
    for case in sweep.cases:
        if case.ratio is not None and (chosen := case.trials[0]).us is not None:
            best = str(case.trials[case.best]).removeprefix(f"{chosen.kernel} ") if case.best else ""
            numbers = str(len(case.trials)), _number(chosen.us), _ratio(case.ratio)
            table.add_row(case.shape, str(chosen), best, *numbers)
    console.print(table)
    _print_notes(console, "FAILED", "red", [(case.shape, case.errors) for case in sweep.cases])


def print_sweep_summary(console: Console, report: Report) -> None:
    table = new_table(["target", "worst case"], ["worst", "mean", "best chosen", "seconds", ""])
    for name, sweep in report.sweeps.items():
        chosen = f"{sum(case.best == 0 for case in sweep.cases)} of {len(sweep.cases)}"
        numbers = _ratio(sweep.worst), _ratio(sweep.mean), chosen, f"{sweep.seconds:.1f}"
        table.add_row(name, sweep.worst_shape or "-", *numbers, Text("FAILED" * sweep.failed(), "bold red"))
    console.print("", table)
    console.print("A configuration is a kernel and its tile, cluster (c), stages (s) and splits (/).")
    console.print("A ratio is the chosen one's time over the best's, and the means are geometric.")


def print_layer(console: Console, name: str, layer: LayerResult) -> None:
    """Print a row for each operator of a layer, their sum and the whole layer; or its failure."""
    heading = f": {layer.description}; decode at {layer.shape}"
    console.print(Text.assemble("\n", (name, "bold"), heading))
    for error in layer.errors:
        console.print(f"FAILED {error.splitlines()[0]}", style="red", soft_wrap=True)
    if layer.total is None:
        return
    alone = sum(operator.us for operator in layer.operators)
    table = new_table(["operator", "kernel"], ["time us", "of sum", "MB", "rate", "ceiling"])
    for part in (*layer.operators, layer.total):
        if part is layer.total:
            table.add_row("sum, each timed alone", "", _number(alone))
        table.add_row(
            *(part.name, part.kernel or "", _number(part.us), f"{part.us / alone:.0%}"),
            *(_number(part.bytes / 1e6), _rate(part.bytes / part.us / 1e6, "TB/s"), f"{part.share:.0%}"),
            style="bold" if part is layer.total else None,
        )
    console.print(table)


def print_summary(console: Console, report: Report) -> None:
    """Print a row for each named target, and one for each grid."""
    named = new_table(["target", "peer", "ratio over shapes"], ["ratio", "floor", "goal", "result"])
    grids = new_table(["grid", "worst case"], ["worst", "floor", "goal", "mean", "floor", "goal", "result"])
    for name, target in report.targets.items():
        if worst := target.worst:
            cells = [*_grid_cells(worst), *_grid_cells(target)]
            grids.add_row(name, worst.shape or "-", *cells, _verdict(target))
        else:
            numbers = [_ratio(number) for number in (target.ratio, target.floor, target.goal)]
            named.add_row(name, target.peer, target.summary, *numbers, _verdict(target))
    for table in (named, grids):
        if table.rows:
            console.print("", table)
    for name, target in report.targets.items():
        if target.worst and target.ratio is not None and not all(case.peer for case in target.shapes):
            console.print(f"{name} has only the {target.summary}.", style="yellow")
    if grids.rows:
        console.print(f"The means are geometric, and the seed is {report.seed}.")
    if report.vllm:
        console.print(f"vLLM is release {report.vllm}.")
    console.print("A ratio is the peer's time over Tenon's: above 1, Tenon is faster.")


def _grid_cells(figure: TargetResult | WorstCase) -> list[str]:
    return [_ratio(figure.ratio), *("-" if x is None else f"{x:.2f}" for x in (figure.floor, figure.goal))]


def _our_cells(shape: ShapeResult) -> list[str]:
    if shape.us is None or shape.rate is None or shape.unit is None or shape.share is None:
        return ["-"] * 3
    return [_number(shape.us), _rate(shape.rate, shape.unit), f"{shape.share:.0%}"]


def _peer_cells(peer: Comparison | None) -> list[str]:
    return [_number(peer.us), _ratio(peer.ratio)] if peer else ["-"] * 2


def _number(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _rate(rate: float, unit: str) -> str:
    """Format a rate in TB/s or TFLOP/s, or a low one in GB/s or GFLOP/s."""
    if rate < 1:
        rate, unit = rate * 1e3, unit.replace("T", "G")
    return f"{_number(rate)} {unit}"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.3f}"


def _verdict(target: TargetResult) -> Text:
    if target.failed():
        return Text("FAILED", "bold red")
    if notes := [note for shape in target.shapes if not shape.peer for note in shape.unavailable]:
        return Text("peer missing" if all(MISSING in note for note in notes) else "peer cannot run", "yellow")
    if target.floor is None:
        return Text("no floor here")
    return Text("floor met", "green") if target.floor_met else Text("BELOW FLOOR", "yellow")
