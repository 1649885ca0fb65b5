"""What the model benchmarks share: the timing of `generate`, its census, and verdicts.

Importing this does not load Tenon, so that it adds nothing to the memory of a stock model's process.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from rich.console import Console
from torch import Tensor
from transformers import LogitsProcessor

MOST_ERROR_RATIO = 1.5


def random_ids(model: Any, batch: int, tokens: int) -> Tensor:
    generator = torch.Generator().manual_seed(batch)
    return torch.randint(model.config.vocab_size, (batch, tokens), generator=generator).to(model.device)


class _Clock(LogitsProcessor):
    """Reads the time when the logits of chosen steps are ready. Step 0 is the prefill."""

    def __init__(self, steps: tuple[int, ...]) -> None:
        self._steps, self._step = steps, 0
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        if self._step in self._steps:
            if scores.is_cuda:
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())
        self._step += 1
        return scores


def time_generate(
    model: Any, prompt: Tensor, steps: int, skip: int = 0, **options: Any
) -> tuple[float, float]:
    """Return the seconds to the first token, and for each of `steps` greedy steps after the first `skip`.

    A step is a whole turn of `generate`'s loop.
    """
    clock = _Clock((0, skip, skip + steps))
    mask = torch.ones_like(prompt)
    start = time.perf_counter()
    model.generate(
        prompt,
        attention_mask=mask,
        do_sample=False,
        eos_token_id=None,
        max_new_tokens=1 + skip + steps,
        logits_processor=[clock],
        **options,
    )
    return clock.times[0] - start, (clock.times[-1] - clock.times[-2]) / steps


def median_times(models: Sequence[Any], prompt: Tensor, args: argparse.Namespace) -> list[list[float]]:
    """Return each model's seconds to prefill and for a step. They take turns, after a round to warm up."""
    rounds = [[time_generate(model, prompt, args.steps) for model in models] for _ in range(1 + args.rounds)]
    return torch.tensor(rounds[1:], dtype=torch.float64).quantile(0.5, 0).tolist()


def show_census(step: Callable[[], object], steps: int, device: torch.device) -> dict[str, tuple[int, float]]:
    """Take one step to warm up. Then print and return the kernels of some more."""
    from tenon.cli.census import census_table, take_census

    step()
    with take_census(device) as census:
        for _ in range(steps):
            step()
    print(f"census of {steps} steps:")
    Console(width=110).print(census_table(census))
    return census


def begin(subject: str) -> None:
    """Say what runs, and show each later line as it comes."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    transformers.logging.disable_progress_bar()
    print(f"{subject}, torch {torch.__version__}, transformers {transformers.__version__}")


def card(device: str) -> str:
    return "CPU" if device == "cpu" else torch.cuda.get_device_name(device)


def verdict(passed: bool) -> str:
    return "ok" if passed else "MISSED"


def token_errors(logits: Tensor, exact: Tensor) -> Tensor:
    return (logits - exact).norm(dim=-1) / exact.norm(dim=-1)


def mean_kl(exact: Tensor, logits: Tensor) -> float:
    from tenon._accuracy.divergence import kl_divergence

    return float(kl_divergence(exact, logits).mean())


def judge_logits(title: str, exact: Tensor, ours: Tensor, stock: Tensor) -> bool:
    """Print both errors from `exact`, and judge Tenon's by stock's: the mean, and the worst token."""
    errors = [token_errors(logits, exact) for logits in (ours, stock)]
    means, worst = [float(e.mean()) for e in errors], [float(e.max()) for e in errors]
    kl = [mean_kl(exact, logits) for logits in (ours, stock)]
    matches = all(tenon <= MOST_ERROR_RATIO * peer for tenon, peer in (means, worst))
    pairs = {"relative error": means, "worst token": worst, "KL": kl}
    figures = ", ".join(f"{name} {a:.2e} / {b:.2e}" for name, (a, b) in pairs.items())
    print(f"{title} Tenon / stock: {figures}: {verdict(matches)}")
    return matches


def run_cpu_parts(parser: argparse.ArgumentParser, *parts: Callable[[argparse.Namespace], bool]) -> int:
    """Run the parts that the command line names, or all, in the order given here. Return the exit status."""
    from tenon._testing.text import SMOLLM2

    names = [part.__name__ for part in parts]
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--model", default=SMOLLM2, metavar="NAME_OR_FOLDER")
    parser.add_argument("--steps", type=int, default=64, help="decode steps in each round")
    parser.add_argument("--rounds", type=int, default=5, help="the median is reported")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(names):
        parser.error(f"unknown part {unknown.pop()}, expected {' or '.join(names)}")
    begin(f"{args.model}, {torch.get_num_threads()} threads")
    results = [part(args) for part in parts if part.__name__ in (args.parts or names)]
    return 0 if all(results) else 1
