"""SmolLM2 with its real weights on the CPU: Tenon beside stock bf16 transformers.

  accuracy   KL divergence from the fp32 model, teacher-forced over 2,000 tokens of real text
  speed      prefill and decode through `generate`, the two models taking turns
  memory     peak resident memory of loading and generating, each in a process of its own (Linux)

Runs all three unless some are named, and exits with 1 if a target is missed.
"""

import argparse
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from measure import mean_kl, median_times, run_cpu_parts, time_generate, verdict

# Tenon is imported inside functions: the process that measures stock's memory must not load it.

MOST_KL_RATIO = 1.5
LEAST_SPEED_UP = 1.5
MOST_MEMORY_RATIO = 1.1


def load(name: str, *, on_tenon: bool = False, dtype: torch.dtype = torch.bfloat16) -> Any:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if on_tenon:
        from tenon.transformers import accelerate

        accelerate(model)
    return model


def report(
    what: str, ours: float, theirs: float, *, at_least: float = 0, at_most: float = float("inf")
) -> bool:
    passed = at_least <= ours / theirs <= at_most
    target = f"at least {at_least}" if at_least else f"at most {at_most}"
    figures = f"Tenon {ours:9.5g}  stock {theirs:9.5g}  {ours / theirs:.2f}x"
    print(f"{what:38} {figures} ({target}): {verdict(passed)}")
    return passed


def accuracy(args: argparse.Namespace) -> bool:
    from tenon._testing.text import forced_logits, text_for

    ids = text_for(args.model, 2000)
    exact = forced_logits(load(args.model, dtype=torch.float32), ids)
    ours, theirs = (
        mean_kl(exact, forced_logits(load(args.model, on_tenon=on_tenon), ids, decoded=100))
        for on_tenon in (True, False)
    )
    return report("KL from fp32, nats/token", ours, theirs, at_most=MOST_KL_RATIO)


def speed(args: argparse.Namespace) -> bool:
    from tenon._testing.text import text_for

    models = load(args.model, on_tenon=True), load(args.model)
    passed = True
    for tokens in args.prompt:
        ours, theirs = median_times(models, text_for(args.model, tokens), args)
        phases = (f"prefill of {tokens}", tokens), (f"decode after {tokens}", 1)
        for (what, count), *seconds in zip(phases, ours, theirs, strict=True):
            passed &= report(f"{what}, tokens/s", *(count / s for s in seconds), at_least=LEAST_SPEED_UP)
    return passed


def peak_mebibytes(name: str, on_tenon: bool, text: str, tokens: int, steps: int) -> float:
    """The peak counts the resident pages of the memory-mapped checkpoint too."""
    model, tokenizer = load(name, on_tenon=on_tenon), transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids
    if prompt.shape[1] < tokens:
        raise ValueError(f"the text has {prompt.shape[1]} tokens, expected {tokens}")
    time_generate(model, prompt, steps)
    if not on_tenon and "tenon" in sys.modules:
        raise RuntimeError("the stock model's process has loaded Tenon, which would count as its memory")
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def memory(args: argparse.Namespace) -> bool:
    from tenon._testing.text import PROSE

    passed = True
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for tokens in args.prompt:
            ours, theirs = (
                fresh.submit(peak_mebibytes, args.model, on_tenon, PROSE, tokens, args.steps).result()
                for on_tenon in (True, False)
            )
            passed &= report(f"peak memory, prompt of {tokens}, MiB", ours, theirs, at_most=MOST_MEMORY_RATIO)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prompt", type=int, nargs="+", default=[512, 2000], help="prompt lengths")
    # Memory comes first: pages that this process also had mapped could not be released by the others.
    return run_cpu_parts(parser, memory, accuracy, speed)


if __name__ == "__main__":
    sys.exit(main())
