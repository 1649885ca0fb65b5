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


def real_text_ids(tokenizer: Any, tokens: int) -> Tensor:
    """Return [1, tokens] ids of the prose."""
    ids: Tensor = tokenizer(PROSE, return_tensors="pt", truncation=True, max_length=tokens).input_ids
    if ids.shape[1] < tokens:
        raise ValueError(f"the text has {ids.shape[1]} tokens, expected {tokens}")
    return ids


def text_for(model_name: str, tokens: int) -> Tensor:
    return real_text_ids(AutoTokenizer.from_pretrained(model_name), tokens)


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
