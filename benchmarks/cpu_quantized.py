"""SmolLM2 with its real weights on the CPU, quantised by Tenon.

  memory       the bytes of the weights under each scheme, beside bf16
  perplexity   on real text under each scheme, beside the same scheme simulated in fp32 PyTorch
  speed        int8 and int4 decode through `generate` beside Tenon's bf16, the models taking turns

Runs all three unless one is named, and exits with 1 if a target is missed.
"""

import math
import statistics
from functools import partial
from typing import Any

import cpu_model
import torch
from measure import Args, Verdicts, judge_ratio, main, median_rates, time_generate
from torch import Tensor, nn

from tenon._testing.simulate import SCHEMES, simulate
from tenon._testing.text import SMOLLM2, text_for
from tenon.transformers import load

WINDOW = 512
DENSE_SCHEMES = *SCHEMES, "int4"


def mebibytes(module: nn.Module) -> float:
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in module.parameters()}
    return sum(storages.values()) / 2**20


def memory(args: Args) -> Verdicts:
    bf16 = load(args.model)
    for scheme in DENSE_SCHEMES:
        model = load(args.model, quantize=scheme)
        print(f"whole model, MiB: {scheme} {mebibytes(model):.1f}, bf16 {mebibytes(bf16):.1f}")
        layers = {scheme: mebibytes(model.model.layers), "bf16": mebibytes(bf16.model.layers)}
        yield judge_ratio("decoder layers, MiB", layers, at_most=0.27 if scheme == "int4" else 0.51)


def perplexity_of(model: Any, ids: Tensor) -> float:
    """Each window of the text is read by itself."""
    windows = [window for window in ids.split(WINDOW, 1) if window.shape[1] > 1]
    losses = [float(model(window, labels=window, use_cache=False).loss) for window in windows]
    return math.exp(statistics.fmean(losses, [window.shape[1] - 1 for window in windows]))


def perplexity(args: Args) -> Verdicts:
    ids = text_for(args.model, args.tokens)
    print(f"perplexity, bf16: {perplexity_of(load(args.model), ids):.3f}")
    for scheme in DENSE_SCHEMES:
        ours = perplexity_of(load(args.model, quantize=scheme), ids)
        simulated = perplexity_of(
            simulate(cpu_model.load(args.model, dtype=torch.bfloat16), scheme).float(), ids
        )
        yield judge_ratio(f"perplexity, {scheme}", {"Tenon": ours, "simulated": simulated}, 0.99, 1.01)


def speed(args: Args) -> Verdicts:
    models = [load(args.model, quantize=scheme) for scheme in ("int8", "int4", None)]
    prompt, what = text_for(args.model, args.prompt), f"decode after {args.prompt}, tokens/s"
    runs = [partial(time_generate, model, prompt, args.steps) for model in models]
    _, (int8, int4, bf16) = median_rates(runs, prompt, args.rounds)
    yield judge_ratio(what, {"int8": int8, "bf16": bf16}, at_least=1)
    yield judge_ratio(what, {"int4": int4, "bf16": bf16}, at_least=1.4)


if __name__ == "__main__":
    main(__doc__, [memory, perplexity, speed], model=SMOLLM2, tokens=4096, prompt=128, steps=64, rounds=5)
