"""Draws a run as a chart. Only this module needs matplotlib."""

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from tenon.bench.results import Report, TargetResult, WorstCase

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())

_BLUE, _ORANGE, _NAVY, _RED, _GREEN = "#7fb2dc", "#f0b36b", "#1d3f5e", "#c0392b", "#2e8b57"


def draw(report: Report) -> Figure:
    """Draw a bar for each target's ratio, with a dot for each shape and marks at the floor and goal.

    A grid's worst case is named, and has its own floor and goal below the bar.
    """
    figure = Figure(figsize=(9, 1.9 + 0.6 * len(report.targets)), layout="constrained")
    axes = figure.subplots()
    for row, target in enumerate(report.targets.values()):
        _draw_target(axes, row, target)
    axes.axvline(1, color="grey", linewidth=1, linestyle="--", label="as fast as the peer")
    labels = [f"{name}\nvs {target.peer}" for name, target in report.targets.items()]
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    axes.set_xlabel("Peer's time / Tenon's time (higher is better)")
    axes.spines[["top", "right"]].set_visible(False)
    forced = f", forced to {report.forced_kernel}" if report.forced_kernel else ""
    figure.suptitle(f"Tenon on {report.card}{forced}")
    handles = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _draw_target(axes: Axes, row: int, target: TargetResult) -> None:
    missing = "failed" if target.failed() else "no peer"
    value = missing if target.ratio is None else f"{target.ratio:.2f}x"
    if target.ratio is not None and target.failed():
        value += ", some failed"
    axes.text(1.01, row, value, transform=axes.get_yaxis_transform(), va="center", fontweight="bold")
    if target.ratio is not None:
        color, label = (
            (_ORANGE, "below its floor") if target.floor_met is False else (_BLUE, "target's ratio")
        )
        axes.barh(row, target.ratio, height=0.6, color=color, label=label)
    ratios = [shape.peer.ratio for shape in target.shapes if shape.peer]
    size, alpha = (3, 0.4) if target.worst else (4, 1.0)
    axes.plot(ratios, [row] * len(ratios), "o", color=_NAVY, markersize=size, alpha=alpha, label="one shape")
    for x, color, label in ((target.floor, _RED, "floor"), (target.goal, _GREEN, "goal")):
        if x is not None:
            axes.plot([x, x], [row - 0.33, row + 0.33], color=color, linewidth=2, label=label)
    if target.worst:
        _draw_worst(axes, row, target.worst)


def _draw_worst(axes: Axes, row: int, worst: WorstCase) -> None:
    if worst.ratio is not None:
        axes.plot(worst.ratio, row, "D", color="black", markersize=5, label="worst case")
        text = f"worst {worst.ratio:.2f}x at\n{worst.shape}"
        axes.text(1.01, row + 0.14, text, transform=axes.get_yaxis_transform(), va="top", fontsize=6.5)
    for x, color, label in ((worst.floor, _RED, "floor"), (worst.goal, _GREEN, "goal")):
        if x is not None:
            axes.plot(x, row + 0.4, "^", color=color, markersize=5, label=f"worst case's {label}")
