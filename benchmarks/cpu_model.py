"""SmolLM2 with its real weights on the CPU: Tenon beside stock bf16 transformers.

  memory     peak resident memory of loading and generating, each in a process of its own (Linux)
  accuracy   KL divergence from the fp32 model, teacher-forced over 2,000 tokens of real text
  speed      prefill and decode through `generate`, the two models taking turns

Runs all three unless one is named, and exits with 1 if a target is missed.
"""

import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from measure import Args, Verdicts, judge_ratio, main, mean_kl, median_rates, time_generate

SIDES = ("Tenon", "stock")


def load(name: str, side: str = "stock", dtype: torch.dtype = torch.bfloat16) -> Any:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if side == "Tenon":
        from tenon.transformers import accelerate

        accelerate(model)
    return model


def peak_mebibytes(name: str, side: str, ids: list[list[int]], steps: int) -> float:
    """The peak counts the resident pages of the memory-mapped checkpoint too."""
    time_generate(load(name, side), torch.tensor(ids), steps)
    if side == "stock" and "tenon" in sys.modules:
        raise RuntimeError("the stock model's process has loaded Tenon, which would count as its memory")
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def memory(args: Args) -> Verdicts:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for tokens in args.prompt:
            ids = text_for(args.model, tokens).tolist()
            peaks = {
                side: fresh.submit(peak_mebibytes, args.model, side, ids, args.steps).result()
                for side in SIDES
            }
            yield judge_ratio(f"peak memory, prompt of {tokens}, MiB", peaks, at_most=1.1)


def accuracy(args: Args) -> Verdicts:
    ids = text_for(args.model, 2000)
    exact = forced_logits(load(args.model, dtype=torch.float32), ids)
    kl = {side: mean_kl(exact, forced_logits(load(args.model, side), ids, decoded=100)) for side in SIDES}
    yield judge_ratio("KL from fp32, nats/token", kl, at_most=1.5)


def speed(args: Args) -> Verdicts:
    models = [load(args.model, side) for side in SIDES]
    for tokens in args.prompt:
        prompt = text_for(args.model, tokens)
        runs = [partial(time_generate, model, prompt, args.steps) for model in models]
        for phase, rates in zip(
            ("prefill of", "decode after"), median_rates(runs, prompt, args.rounds), strict=True
        ):
            yield judge_ratio(
                f"{phase} {tokens}, tokens/s", dict(zip(SIDES, rates, strict=True)), at_least=1.5
            )


if __name__ == "__main__":
    # The process that measures stock's memory imports this file too, and must not load Tenon.
    from tenon._testing.text import SMOLLM2, forced_logits, text_for

    # Memory comes first: pages that this process also had mapped could not be released by the others.
    main(__doc__, [memory, accuracy, speed], model=SMOLLM2, prompt=[512, 2000], steps=64, rounds=5)
