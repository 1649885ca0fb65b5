"""Draws a run as a chart. Only this module needs matplotlib."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from tenon.bench.results import Report, TargetResult

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())

_BLUE, _ORANGE = "#7fb2dc", "#f0b36b"


def draw(report: Report) -> Figure:
    """Draw a bar for each target's ratio, with a dot for each shape and a mark at the floor."""
    figure = Figure(figsize=(9, 1.7 + 0.5 * len(report.targets)), layout="constrained")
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
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def save(report: Report, path: Path) -> None:
    """Write the chart in the format that the path's suffix names."""
    draw(report).savefig(path, dpi=150)


def _draw_target(axes: Axes, row: int, target: TargetResult) -> None:
    missing = "failed" if target.failed() else "no peer"
    value = missing if target.ratio is None else f"{target.ratio:.2f}x"
    axes.text(1.01, row, value, transform=axes.get_yaxis_transform(), va="center", fontweight="bold")
    if target.ratio is not None:
        color, label = (
            (_ORANGE, "below its floor") if target.floor_met is False else (_BLUE, "target's ratio")
        )
        axes.barh(row, target.ratio, height=0.6, color=color, label=label)
    ratios = [shape.peer.ratio for shape in target.shapes if shape.peer]
    axes.plot(ratios, [row] * len(ratios), "o", color="#1d3f5e", markersize=4, label="one shape")
    if target.floor is not None:
        axes.plot([target.floor] * 2, [row - 0.4, row + 0.4], color="#c0392b", linewidth=2, label="floor")
