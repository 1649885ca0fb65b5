"""A small real model, real text, and the logits that a model gives it."""

from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from tenon.transformers._forward import CACHE_FIELD

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())
"""Chapters of the language reference that ships with Python."""


def text_for(model_name: str, tokens: int) -> Tensor:
    """Return [1, tokens] ids of the prose."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    ids: Tensor = tokenizer(PROSE, return_tensors="pt", truncation=True, max_length=tokens).input_ids
    if ids.shape[1] < tokens:
        raise ValueError(f"the text has {ids.shape[1]} tokens, expected {tokens}")
    return ids


@torch.no_grad()
def forced_logits(model: Any, ids: Tensor, decoded: int = 0, prefills: int = 1, cache: Any = None) -> Tensor:
    """Return the logits of every token of `ids`: the last `decoded` one at a time, after equal `prefills`."""
    steps, logits = [(ids.shape[1] - decoded) // prefills] * prefills + [1] * decoded, []
    for part in ids.split(steps, 1):
        output = model(part, use_cache=len(steps) > 1, **{CACHE_FIELD: cache})
        cache = output.get(CACHE_FIELD)
        logits.append(output.logits)
    return torch.cat(logits, 1)
