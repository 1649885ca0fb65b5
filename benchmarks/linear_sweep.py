"""Time against M, from 1 to 4096, of each kind of linear layer beside its peer.

measure FILE.json            needs a GPU
plot FILE.json FILE.svg      needs matplotlib
"""

import dataclasses
import json
import sys
from pathlib import Path

from tenon.bench.ceilings import measure_ceilings
from tenon.bench.results import ShapeResult
from tenon.bench.runner import find_machine, run_target
from tenon.bench.targets import TARGETS

N, K = 7168, 5120
ROWS = [1, 2, 4, 8, 16, 17, 32, 48, 64, 96, 128, 129, 192, 256, 383, 512, 600, 768, 1024, 1536, 2048, 4096]
KINDS = {"bf16": "linear-prefill", "int8": "int8-prefill", "fp8": "fp8-prefill", "block fp8": "block-prefill"}


def times_of(result: ShapeResult) -> dict[str, float]:
    """Return each contender's microseconds. A peer that is missing, or refuses the shape, is left out."""
    if result.us is None:
        raise RuntimeError(f"{result.shape}: {result.errors[0]}")
    return {"Tenon": result.us} | {peer.name: peer.us for peer in (result.peer, result.extra) if peer}


def measure(path: Path) -> None:
    machine, times = find_machine("cuda"), {}
    ceilings = measure_ceilings(machine.device)
    for kind, name in KINDS.items():
        setup = TARGETS[name].gpu
        setup = dataclasses.replace(setup, fixed=[setup.fixed[0]._replace(m=m, n=N, k=K) for m in ROWS])
        result = run_target(dataclasses.replace(TARGETS[name], gpu=setup), machine, ceilings)
        times[kind] = [times_of(shape) for shape in result.shapes]
    path.write_text(json.dumps({"card": machine.card, "rows": ROWS, "us": times}))


def plot(path: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    results = json.loads(path.read_text())
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    panels = figure.subplots(1, len(results["us"]), sharey=True)
    for axes, (kind, times) in zip(panels, results["us"].items(), strict=True):
        for name in dict.fromkeys(name for at in times for name in at):
            points = [(m, at[name]) for m, at in zip(results["rows"], times, strict=True) if name in at]
            axes.loglog(*zip(*points, strict=True), marker=".", label=name)
        axes.set(title=kind, xlabel="M")
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    panels[0].set_ylabel("Microseconds (lower is better)")
    figure.suptitle(f"M x {N} x {K} on {results['card']}")
    figure.savefig(picture)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", path]:
            measure(Path(path))
        case ["plot", path, picture]:
            plot(Path(path), Path(picture))
        case _:
            sys.exit(__doc__)
