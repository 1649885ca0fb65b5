"""Compares the log-probabilities that the two sides give to the same text."""

import math
import statistics
from typing import NamedTuple

from tenon.bench.serve.results import Difference


class Score(NamedTuple):
    """The log-probability of the text's token at one position, and the token that the model prefers there."""

    logprob: float
    top_token: int


class Scores(NamedTuple):
    """`steps` has the scores from "prefill" and from "decode". `weights` has a fingerprint of each seeded
    parameter; it is empty for a checkpoint, and None where vLLM drew the weights.
    """

    steps: dict[str, list[Score]]
    weights: dict[str, str] | None


def compare(stock: Scores, tenon: Scores) -> dict[str, Difference]:
    """Raise ValueError if the weights differ, and ArithmeticError if a side has overflowed."""
    if stock.weights is None or tenon.weights is None:
        raise ValueError("weights that are quantised as they load cannot be seeded alike")
    if unequal := sorted({name for name, _ in stock.weights.items() ^ tenon.weights.items()}):
        raise ValueError(f"the sides' seeded weights differ in {len(unequal)} tensors, such as {unequal[0]}")
    for side, scores in (("stock vLLM", stock), ("Tenon", tenon)):
        if not all(math.isfinite(score.logprob) for step in scores.steps.values() for score in step):
            raise ArithmeticError(f"{side} gave log-probabilities that are not finite")
    return {step: _difference(stock.steps[step], tenon.steps[step]) for step in stock.steps}


def _difference(stock: list[Score], tenon: list[Score]) -> Difference:
    pairs = list(zip(stock, tenon, strict=True))
    gaps = [abs(theirs.logprob - ours.logprob) for theirs, ours in pairs]
    agreement = statistics.fmean(theirs.top_token == ours.top_token for theirs, ours in pairs)
    return Difference(len(pairs), statistics.fmean(gaps), max(gaps), agreement)
