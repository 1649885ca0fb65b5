"""Prints a model's results as tables that fit 100 columns."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tenon._console import new_table
from tenon.bench.serve.results import SIDES, Cell, Kernel, ModelResult
from tenon.bench.serve.workloads import Workload

_MOST_KERNELS = 16
_TENON = "gpu.", "hopper.", "tenon::"


def print_model(console: Console, model: ModelResult) -> None:
    weights = "seeded weights" if model.seeded else "its own weights"
    facts = filter(None, [model.description, weights, *model.variant()])
    console.print(Text.assemble("\n", (model.name, "bold"), f": {'; '.join(facts)}"), soft_wrap=True)
    console.print(Text(f"{model.card}; {_versions(model.versions)}"), soft_wrap=True)
    if model.plugin_table:
        console.print(Text(f"\n{model.plugin_table}"), soft_wrap=True)
    for cell in model.cells:
        for side, kernels in cell.census.items():
            console.print("", _census_table(f"{side}, {cell.name}", kernels))
    if any(cell.seconds for cell in model.cells):
        console.print("", _speed_table(model))
    if any(cell.census for cell in model.cells):
        console.print("", _kernel_time_table(model))
    if model.engines:
        console.print("", _engine_table(model))
    if model.logprobs:
        console.print("", _logprob_table(model))
    if notes := _notes(model):
        console.print(Text("\n".join(["", *notes])), soft_wrap=True)
    if model.error:
        console.print(Text(f"FAILED: {model.error}", "red"), soft_wrap=True)


def _versions(versions: dict[str, str]) -> str:
    names = {"vllm": "vLLM", "torch": "PyTorch", "tenon": "Tenon", "commit": "commit"}
    return ", ".join(f"{name} {versions[key]}" for key, name in names.items() if key in versions)


def _speed_table(model: ModelResult) -> Table:
    has_floors = any(cell.floor for cell in model.cells)
    table = new_table(
        ["workload"], ["stock", "Tenon", "ratio", *(("floor", "goal", "") if has_floors else ())]
    )
    for cell in model.cells:
        row = [
            _describe(cell, model.workload),
            _figure(cell.stock, cell.unit),
            _figure(cell.tenon, cell.unit),
        ]
        row.append(_number(cell.ratio, ".2f"))
        missed = cell.ratio is not None and cell.ratio < (cell.floor or 1)
        if has_floors:
            row += [_number(cell.floor, ".2f"), _number(cell.goal, ".2f"), "missed" if missed else ""]
        table.add_row(*map(Text, row), style="yellow" if missed else None)
    return table


def _kernel_time_table(model: ModelResult) -> Table:
    """For the rest of a step, the device waits for the host or for the next launch."""
    table = new_table(["time in kernels"], ["stock", "share", "Tenon", "share", "ratio"])
    for cell in (cell for cell in model.cells if cell.census):
        row, kernels = [_describe(cell, model.workload)], Cell(cell.name, "ms")
        for side in SIDES:
            kernels.set_figure(side, _sum("all", cell.census.get(side, [])).us / 1e3)
            busy, step = getattr(kernels, side), getattr(cell, side)
            row += [_figure(busy, "ms"), _number(busy / step if busy and step else None, ".0%")]
        table.add_row(*map(Text, [*row, _number(kernels.ratio, ".2f")]))
    return table


def _describe(cell: Cell, workload: Workload) -> str:
    match cell.name.split():
        case ["decode", batch]:
            return f"decode step, batch {batch}, after {workload.context:,}"
        case ["prefill"]:
            return "prefill, " + " x ".join(f"{size:,}" for size in workload.prefill)
        case _:
            return f"{cell.name}, {workload.requests:,} requests"


def _figure(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{value:,.{2 if value < 100 else 0}f} {unit}"


def _number(value: float | None, spec: str, divisor: int = 1) -> str:
    return "-" if value is None else format(value / divisor, spec)


def _engine_table(model: ModelResult) -> Table:
    table = new_table(["engine"], ["start-up s", "weights MiB", "peak MiB", "KV cache tokens"])
    for side in SIDES:
        if engine := model.engines.get(side):
            memory = (_number(size, ",.0f", 1 << 20) for size in (engine.weight_bytes, engine.peak_bytes))
            table.add_row(side, f"{engine.start_seconds:.0f}", *memory, _number(engine.cache_tokens, ",.0f"))
    return table


def _logprob_table(model: ModelResult) -> Table:
    table = new_table(["log-probabilities"], ["tokens", "mean difference", "largest", "same top token"])
    for step, gap in model.logprobs.items():
        numbers = f"{gap.tokens:,}", f"{gap.mean:.4f}", f"{gap.largest:.4f}", f"{gap.same_top_token:.1%}"
        table.add_row(Text(step), *numbers)
    return table


def _census_table(title: str, kernels: list[Kernel]) -> Table:
    table = new_table([f"kernels of {title}"], ["calls", "us", "share"])
    total = _sum("all", kernels)
    rest = kernels[_MOST_KERNELS:]
    ours = [kernel for kernel in kernels if kernel.name.startswith(_TENON)]
    sums = [
        _sum(name, some) for name, some in ((f"{len(rest)} more", rest), ("all of Tenon's", ours)) if some
    ]
    for kernel in [*kernels[:_MOST_KERNELS], *sums, total]:
        share = kernel.us / (total.us or 1)
        table.add_row(Text(kernel.name), f"{kernel.calls:,.0f}", f"{kernel.us:,.1f}", f"{share:.1%}")
    return table


def _sum(name: str, kernels: list[Kernel]) -> Kernel:
    return Kernel(name, sum(kernel.calls for kernel in kernels), sum(kernel.us for kernel in kernels))


def _notes(model: ModelResult) -> list[str]:
    notes = list(model.notes)
    among = max((engine.started_among for engine in model.engines.values()), default=1)
    if among > 1:
        notes.append(f"{among} engines started at once, with caches of a set size; see `--alone`.")
    elif len(model.engines) == len(SIDES):
        notes.append("The engines ran one after the other, so their rounds did not alternate.")
    for cell in model.cells:
        if any(cell.seconds.get(side) and getattr(cell, side) is None for side in SIDES):
            notes.append(f"No {cell.name}: it was lost in the noise; try more `--steps` or `--rounds`.")
    if not model.complete and not model.error:
        notes.append("The run was stopped before it had finished.")
    return notes
