"""Time against M, from 1 to 4096, of each kind of linear layer beside its peer.

measure FILE.json            needs a GPU
plot FILE.json FILE.svg      needs matplotlib
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from tenon.bench.targets import TARGETS
from tenon.bench.timing import measure, set_count

N, K = 7168, 5120
ROWS = [1, 2, 4, 8, 16, 17, 32, 48, 64, 96, 128, 129, 192, 256, 383, 512, 600, 768, 1024, 1536, 2048, 4096]
KINDS = {"bf16": "linear-prefill", "int8": "int8-prefill", "fp8": "fp8-prefill", "block fp8": "block-prefill"}


def times_at(target: Any, m: int, device: torch.device) -> dict[str, float]:
    """Return each contender's microseconds. A peer that is missing, or refuses the shape, is left out."""
    shape = target.gpu.shapes[0]._replace(m=m, n=N, k=K)
    contenders = {}
    for peer in filter(None, (target, target.gpu.peer, target.gpu.extra)):
        calls = []
        try:
            calls = [peer.draw(shape, device) for _ in range(set_count(shape.work().read_bytes, device))]
            result = calls[0].run()
        except (ImportError, RuntimeError):
            if peer is target:
                raise
            continue
        calls[0].check(result)
        contenders["Tenon" if peer is target else peer.name] = [call.run for call in calls]
    return {name: seconds * 1e6 for name, seconds in measure(contenders, device).items()}


def run(args: argparse.Namespace) -> None:
    device = torch.device("cuda")
    times = {kind: [times_at(TARGETS[name], m, device) for m in ROWS] for kind, name in KINDS.items()}
    args.json.write_text(json.dumps({"card": torch.cuda.get_device_name(), "rows": ROWS, "us": times}))


def plot(args: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    results = json.loads(args.json.read_text())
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
    figure.savefig(args.figure)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = parser.add_subparsers(required=True)
    for name, part, files in (("measure", run, ["json"]), ("plot", plot, ["json", "figure"])):
        options = parts.add_parser(name)
        options.set_defaults(part=part)
        for file in files:
            options.add_argument(file, type=Path)
    args = parser.parse_args()
    args.part(args)


if __name__ == "__main__":
    main()
