"""Draws the ratios of one or more runs. Only this module needs matplotlib."""

import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tenon.bench.serve.results import ModelResult, Report

_FASTER, _SLOWER = "#3f7fb5", "#d9622b"
_COLUMNS = 3


def draw(report: Report) -> Figure:
    """Draw a panel for each model, in which each bar grows from 1: to the right where Tenon is faster."""
    models = [model for model in report.models if any(cell.ratio for cell in model.cells)]
    if not models:
        raise ValueError("there is no ratio to draw")
    columns = min(len(models), _COLUMNS)
    rows = -(-len(models) // columns)
    height = 1.0 + 0.32 * max(len(model.cells) for model in models)
    figure = Figure(figsize=(max(6.5, 3.9 * columns), 1.1 + rows * height), layout="constrained")

    ratios = [1.0, *(cell.ratio for model in models for cell in model.cells if cell.ratio)]
    margin = 0.25 * max(max(ratios) - min(ratios), 0.2)
    settings = {_setting(model) for model in models}
    for index, model in enumerate(models, 1):
        axes = figure.add_subplot(rows, columns, index)
        _draw_model(axes, model)
        axes.set_xlim(min(ratios) - margin, max(ratios) + margin)
        axes.set_title(_title(model, len(settings) > 1), fontsize=9.5, loc="left", parse_math=False)

    where = f"\n{settings.pop()}" if len(settings) == 1 else ""
    figure.suptitle(f"vLLM's speed with Tenon, over its speed without{where}", parse_math=False)
    keys = [Patch(color=_FASTER, label="faster with Tenon"), Patch(color=_SLOWER, label="slower with Tenon")]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_model(axes: Axes, model: ModelResult) -> None:
    for row, cell in enumerate(model.cells):
        ratio = cell.ratio or 1.0
        bars = axes.barh(row, ratio - 1, left=1, height=0.62, color=_FASTER if ratio >= 1 else _SLOWER)
        axes.bar_label(bars, [f"{ratio:.2f}x" if cell.ratio else "no figure"], padding=3, fontsize=9)
    labels = [cell.name.replace("decode ", "decode, batch ") for cell in model.cells]
    axes.set_yticks(range(len(labels)), labels, fontsize=9, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.axvline(1, color="#444444", linewidth=1)
    axes.tick_params(left=False, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _setting(model: ModelResult) -> str:
    return f"{model.card}, vLLM {model.versions.get('vllm', 'unknown')}"


def _title(model: ModelResult, with_setting: bool) -> str:
    heading, *details = model.description.rsplit(", ", 1) if model.description else [model.name]
    lines = [heading, ", ".join([*details, *model.variant(), *(["seeded weights"] if model.seeded else [])])]
    if with_setting:
        lines.append(_setting(model))
    return "\n".join(textwrap.fill(line, 34) for line in lines if line)
