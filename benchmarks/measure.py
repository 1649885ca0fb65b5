"""What the model benchmarks share: real text, teacher forcing, and the timing of `generate`."""

import time
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from tenon._accuracy.divergence import kl_divergence as kl_divergence
from tenon.transformers._forward import CACHE_FIELD

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_text_ids(tokenizer: Any, tokens: int) -> Tensor:
    """Return [1, tokens] ids of English prose: chapters of the language reference that ships with Python."""
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())
    ids: Tensor = tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids
    if ids.shape[1] < tokens:
        raise ValueError(f"the text has {ids.shape[1]} tokens, expected {tokens}")
    return ids


@torch.no_grad()
def forced_logits(model: Any, ids: Tensor, decoded: int = 0) -> Tensor:
    """Return the logits of every token of `ids`, with the last `decoded` fed one at a time."""
    prefilled = ids.shape[1] - decoded
    output = model(ids[:, :prefilled], use_cache=decoded > 0)
    logits = [output.logits]
    for column in range(prefilled, ids.shape[1]):
        output = model(ids[:, column : column + 1], use_cache=True, **{CACHE_FIELD: output[CACHE_FIELD]})
        logits.append(output.logits)
    return torch.cat(logits, 1)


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


def verdict(passed: bool) -> str:
    return "ok" if passed else "MISSED"
