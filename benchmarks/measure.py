"""What the model benchmarks share: the command line, the timing of `generate`, its census, and verdicts.

Importing this does not load Tenon, so that it adds nothing to the memory of a stock model's process.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

MOST_ERROR_RATIO = 1.5

Args = argparse.Namespace
Verdicts = Iterator[bool]
Part = Callable[[Args], Iterable[bool]]
"""Prints what it measures, and yields whether each of its targets is met."""


def main(doc: str | None, parts: Sequence[Part], on_folder: Sequence[Part] = (), **defaults: Any) -> None:
    """Run the part that the command line names, or all `parts` in order. Each default becomes an option."""
    from tenon.cli._options import positive

    named = {part.__name__.replace("_", "-"): part for part in (*parts, *on_folder)}
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=named)
    if on_folder:
        parser.add_argument("folder", nargs="?", type=Path)
    counts = {"type": positive}
    forms: dict[type, Any] = {
        bool: {"action": "store_true"},
        int: counts,
        list: counts | {"nargs": "+"},
        str: {},
    }
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default, help=f"default: {default}", **forms[type(default)])
    args = parser.parse_args()
    if named.get(args.part) in on_folder and not args.folder:
        parser.error(f"{args.part} needs a folder")

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    on_gpu = getattr(args, "device", "cpu") != "cpu" and torch.cuda.is_available()
    card = torch.cuda.get_device_name(args.device) if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    versions = (
        f"{name} {sys.modules[name].__version__}" for name in ("torch", "transformers") if name in sys.modules
    )
    print(card, *versions, *(f"--{name} {getattr(args, name)}" for name in defaults), sep=", ")
    with torch.no_grad():
        verdicts = [met for part in ([named[args.part]] if args.part else parts) for met in part(args)]
    sys.exit(0 if all(verdicts) else 1)


def verdict(finding: str, met: bool) -> bool:
    print(f"{finding}: {'ok' if met else 'MISSED'}")
    return met


def judge_ratio(what: str, figures: dict[str, float], at_least: float = 0, at_most: float = math.inf) -> bool:
    """Judge the first of two figures by the second."""
    ours, theirs = figures.values()
    both = "  ".join(f"{name} {figure:9.5g}" for name, figure in figures.items())
    target = f"{at_least} to {at_most}".replace("to inf", "or more")
    return verdict(f"{what:38} {both}  {ours / theirs:.4f}x ({target})", at_least <= ours / theirs <= at_most)


def random_ids(model: Any, batch: int, tokens: int) -> Tensor:
    generator = torch.Generator().manual_seed(batch)
    return torch.randint(model.config.vocab_size, (batch, tokens), generator=generator).to(model.device)


def time_generate(
    model: Any, prompt: Tensor, steps: int, skip: int = 0, **options: Any
) -> tuple[float, float]:
    """Return the seconds to the first token, and for each of `steps` greedy steps after the first `skip`.

    A step is a whole turn of `generate`'s loop.
    """
    times = []

    def clock(ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[1] - prompt.shape[1] in (0, skip, skip + steps):
            torch.get_device_module(scores.device).synchronize()
            times.append(time.perf_counter())
        return scores

    options |= {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
    start = time.perf_counter()
    model.generate(prompt, max_new_tokens=1 + skip + steps, logits_processor=[clock], **options)
    return times[0] - start, (times[-1] - times[-2]) / steps


def median_rates(runs: Sequence[Callable[[], tuple[float, float]]], prompt: Tensor, rounds: int) -> Any:
    """Return each run's tokens/s in prefill, then each one's in decode. They take turns, after a warm-up."""
    seconds = torch.tensor([[run() for run in runs] for _ in range(1 + rounds)][1:], dtype=torch.float64)
    return (torch.tensor([prompt.numel(), len(prompt)]) / seconds.quantile(0.5, 0)).T.tolist()


def show_census(
    title: str, step: Callable[[], object], steps: int, device: torch.device
) -> dict[str, tuple[int, float]]:
    """Take one step to warm up. Then print and return the kernels of some more."""
    from tenon._census import take_census
    from tenon._console import census_table

    step()
    with take_census(device) as census:
        for _ in range(steps):
            step()
    print(f"{title}, census of {steps} steps:")
    Console(width=110).print(census_table(census))
    return census


def token_errors(logits: Tensor, exact: Tensor) -> Tensor:
    return (logits.float() - exact).norm(dim=-1) / exact.norm(dim=-1)


def mean_kl(exact: Tensor, logits: Tensor) -> float:
    from tenon._accuracy.divergence import kl_divergence

    return float(kl_divergence(exact, logits).mean())


def judge_logits(phases: dict[str, slice], exact: Tensor, ours: Tensor, stock: Tensor) -> Verdicts:
    """Judge Tenon's error from the fp32 model by stock's in each phase: the mean, and the worst token."""
    for phase, columns in phases.items():
        truth, sides = exact[:, columns], (ours[:, columns].float(), stock[:, columns].float())
        errors = [token_errors(logits, truth) for logits in sides]
        means, worst = [float(e.mean()) for e in errors], [float(e.max()) for e in errors]
        pairs = {"relative error": means, "worst token": worst, "KL": [mean_kl(truth, x) for x in sides]}
        figures = ", ".join(f"{name} {a:.2e} / {b:.2e}" for name, (a, b) in pairs.items())
        matches = all(tenon <= MOST_ERROR_RATIO * peer for tenon, peer in (means, worst))
        yield verdict(f"batch {len(exact):3} {phase:9} Tenon / stock: {figures}", matches)
