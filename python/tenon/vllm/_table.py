"""The start-up table: which layers went to Tenon, which stayed with vLLM, and why."""

import logging
import re
from collections import defaultdict
from typing import Literal, NamedTuple

from tenon.vllm._switches import FAMILIES, Family

logger = logging.getLogger("vllm.tenon")  # vLLM shows only the loggers under its own name.

ALL = "all"  # Stands for the layers of a family that could not even look for them.
_MOST_NAMES = 6


class Placement(NamedTuple):
    """`detail` is the operators that run the layer, or the reason why Tenon does not."""

    family: Family
    layer: str
    owner: Literal["Tenon", "vLLM", "either"]
    detail: str


def render(placements: list[Placement]) -> str:
    """Return a table with a row for each family and outcome."""
    groups = defaultdict(list)
    for family, layer, owner, detail in sorted(placements, key=lambda p: FAMILIES.index(p.family)):
        groups[family, owner, detail].append(layer)
    rows = [("Family", "Runs on", "Count", "How, or why not", "Layers")]
    rows += [
        (family, owner, "-" if layers == [ALL] else str(len(layers)), detail, _summarise(layers))
        for (family, owner, detail), layers in groups.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _summarise(layers: list[str]) -> str:
    """Name the layers by the last part of their paths that is not a number."""
    names = list(dict.fromkeys(re.sub(r"(\.\d+)+$", "", layer).rpartition(".")[2] for layer in layers))
    return ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
