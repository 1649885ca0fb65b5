"""Gathers a model's layers into kinds, each with its share of the weights."""

import re
from collections.abc import Collection
from typing import NamedTuple

from tenon._check.layers import Model


class Kind(NamedTuple):
    """Layers that differ only in their number. `gap` is empty if Tenon covers them."""

    name: str
    kind: str
    gap: str
    failed: bool
    layers: int
    share: float


def kinds_of(model: Model, failed: Collection[int]) -> list[Kind]:
    """Return those that are covered first. `failed` has the indices of the layers with a wrong call."""
    total = sum(layer.weights for layer in model.layers) or 1
    groups: dict[tuple[str, str, str, bool], list[int]] = {}
    for index, layer in enumerate(model.layers):
        name = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", layer.name).removeprefix("model.")
        groups.setdefault((name, layer.kind, layer.gap, index in failed), []).append(layer.weights)
    kinds = [Kind(*key, len(weights), sum(weights) / total) for key, weights in groups.items()]
    return sorted(kinds, key=lambda kind: bool(kind.gap))


def share_text(share: float) -> str:
    """Never round a part to none or to the whole."""
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share if share >= 1 else min(share, 0.999):.1%}"
