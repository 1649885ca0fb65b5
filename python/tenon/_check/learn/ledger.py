"""What the readers of a trace share: each linear layer's plan, and what has been accounted for."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from tenon._check.layers import (
    Operation,
)
from tenon._check.learn.hollow import Flow, Step
from tenon._check.learn.kimi_k3 import MixingNorm, SparedLinear
from tenon._check.learn.names import StoredNames
from tenon._check.learn.ranks import Ranks
from tenon._check.learn.trace import (
    Event,
    GemmEvent,
    NormEvent,
    Trace,
)
from tenon._checkpoint.formats import PLAIN, Format, Kind, Quantization


@dataclasses.dataclass
class Linear:
    """One rank's share of a linear layer. Those with one input and one `part` are fused."""

    n: int
    k: int
    format: Format
    part: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    others: tuple[Operation, ...] = ()


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def leaf(path: str) -> str:
    return path.rpartition(".")[2]


def origins_of(flow: Flow) -> set[GemmEvent]:
    """Return the linear layers before a tensor, looking through norms."""
    norms = (origins_of(each.flow) for each in flow.sources if isinstance(each, NormEvent))
    return {each for each in flow.sources if isinstance(each, GemmEvent)}.union(*norms)


class Tally(set[int]):
    def __call__(self, weights: Iterable[Any]) -> int:
        """Return how many values these parameters have, leaving out any that another layer has counted."""
        new = {id(x): x.numel() for x in weights if isinstance(x, nn.Parameter) and id(x) not in self}
        self.update(new)
        return sum(new.values())


class Ledger:
    """`readers` has each tensor's linear layers, and `explained` the steps that some layer stands for."""

    def __init__(self, trace: Trace, quantization: Quantization, names: StoredNames, ranks: Ranks) -> None:
        self.trace, self.modules = trace, trace.modules
        self.quantization, self.names, self.ranks = quantization, names, ranks
        self.linears = {x: self._whole(x) for x in trace.events if isinstance(x, GemmEvent)}
        self.readers: dict[Flow, list[GemmEvent]] = defaultdict(list)
        for event in self.linears:
            self.readers[event.flow].append(event)
        tables = (x for name, x in trace.model.named_buffers() if name.endswith("inv_freq"))
        self.rope_widths = {2 * table.shape[-1] for table in tables}
        self.fused_norms: dict[Event, Operation] = {}
        self.explained: set[Step] = set()
        self.count = Tally()

    def _whole(self, event: GemmEvent) -> Linear:
        module, n, k = self.modules[event.path], event.out.shape[1], len(event.x)
        is_head = module is self.trace.model.get_output_embeddings()
        kind: Kind = "spared" if is_head or isinstance(module, SparedLinear) else "linear"
        format = self.quantization.format_of(self.names(event.path), kind)
        if is_head:  # A prefill too needs logits only for each sequence's last token.
            return Linear(self.ranks.vocabulary(n), k, format, "lm_head", {"only_in": "decode"})
        return Linear(n, k, format, ".".join(event.path.split(".")[-2:]))

    def reader_of(self, event: NormEvent) -> Format:
        """Return the format for which a norm quantises: that of all its readers."""
        if isinstance(self.modules[event.path], MixingNorm):
            return PLAIN
        readers = [self.linears[each] for each in self.readers[event.result]]
        formats = {x.format if x.options.get("comes_quantized", True) else PLAIN for x in readers}
        if len(formats) != 1 or event.norm is None or event.norm.centred or event.norm.rows != 1:
            return PLAIN
        return PLAIN if (format := formats.pop()).is_lacking else format
