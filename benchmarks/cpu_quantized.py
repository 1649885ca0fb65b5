"""SmolLM2 with its real weights on the CPU, quantised by Tenon.

  memory       the bytes of the weights under each scheme, beside bf16
  perplexity   on real text under each scheme, beside the same scheme simulated in fp32 PyTorch
  speed        int8 decode through `generate` beside Tenon's bf16, the two models taking turns

Runs all three unless some are named, and exits with 1 if a target is missed.
"""

import argparse
import math
import statistics
import sys
from typing import Any

import torch
import transformers
from measure import median_times, run_cpu_parts, verdict
from torch import Tensor, nn

from tenon._testing.simulate import SCHEMES, simulate
from tenon._testing.text import text_for
from tenon.transformers import load

WINDOW = 512
MOST_PERPLEXITY_GAP = 0.01
MOST_LAYER_MEMORY_RATIO = 0.51


def mebibytes(module: nn.Module) -> float:
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in module.parameters()}
    return sum(storages.values()) / 2**20


def memory(args: argparse.Namespace) -> bool:
    def sizes(scheme: Any) -> tuple[float, float]:
        model = load(args.model, quantize=scheme)
        return mebibytes(model), mebibytes(model.model.layers)

    whole_bf16, layers_bf16 = sizes(None)
    print(f"weights, MiB  {'bf16':10}  whole {whole_bf16:6.1f}          layers {layers_bf16:6.1f}")
    results = []
    for scheme in args.schemes:
        whole, layers = sizes(scheme)
        results.append(layers / layers_bf16 <= MOST_LAYER_MEMORY_RATIO)
        print(
            f"weights, MiB  {scheme:10}  whole {whole:6.1f} ({whole / whole_bf16:.2f}x)  "
            f"layers {layers:6.1f} ({layers / layers_bf16:.3f}x, at most {MOST_LAYER_MEMORY_RATIO}): "
            f"{verdict(results[-1])}"
        )
    return all(results)


@torch.no_grad()
def perplexity_of(model: Any, ids: Tensor) -> float:
    """Each window of the text is read by itself."""
    windows = [window for window in ids.split(WINDOW, 1) if window.shape[1] > 1]
    losses = [float(model(window, labels=window, use_cache=False).loss) for window in windows]
    return math.exp(statistics.fmean(losses, [window.shape[1] - 1 for window in windows]))


def perplexity(args: argparse.Namespace) -> bool:
    ids = text_for(args.model, args.tokens)
    unquantized = perplexity_of(load(args.model), ids)
    print(f"perplexity    {'bf16':10}  Tenon {unquantized:7.3f}  ({args.tokens} tokens)")
    results = []
    for scheme in args.schemes:
        ours = perplexity_of(load(args.model, quantize=scheme), ids)
        stock = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        simulated = perplexity_of(simulate(stock, scheme), ids)
        gap = ours / simulated - 1
        results.append(abs(gap) <= MOST_PERPLEXITY_GAP)
        print(
            f"perplexity    {scheme:10}  Tenon {ours:7.3f}  simulated {simulated:7.3f}  "
            f"{gap:+.2%} (within {MOST_PERPLEXITY_GAP:.0%}): {verdict(results[-1])}"
        )
    return all(results)


def speed(args: argparse.Namespace) -> bool:
    models = load(args.model, quantize="int8"), load(args.model)
    int8, bf16 = (1 / step for _, step in median_times(models, text_for(args.model, args.prompt), args))
    print(
        f"decode after {args.prompt}, tokens/s  int8 {int8:.1f}  bf16 {bf16:.1f}  "
        f"{int8 / bf16:.2f}x (above 1): {verdict(int8 > bf16)}"
    )
    return int8 > bf16


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--tokens", type=int, default=4096, help="the length of the text for perplexity")
    parser.add_argument("--prompt", type=int, default=128, help="the prompt's length for speed")
    return run_cpu_parts(parser, memory, perplexity, speed)


if __name__ == "__main__":
    sys.exit(main())
