"""Replaces two nodes by one call, where that is safe. The call takes the place of the later node."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg

from tenon.fusion._call import Call, Output, written_by
from tenon.fusion._flow import buffer
from tenon.fusion._graph import is_view, region, replace

# The only overlaps that the fused operators accept: an output that is the very same view as this input.
_IN_PLACE = {("q_out", "q"), ("k_out", "k"), ("residual_out", "x"), ("residual_out", "residual")}


@dataclasses.dataclass(frozen=True)
class Merge:
    """A proposed call of `target`, with the arguments `early` from `producer` and `late` from `consumer`.

    `results` maps each node that holds a result of the producer to the base that it stands for. If the fused
    call does not write that base, the result was the intermediate, and is dropped along with its `scatters`.
    """

    target: OpOverload
    producer: Node
    consumer: Call
    early: Mapping[str, Any]
    late: Mapping[str, Any]
    results: Mapping[Node, Node]
    scatters: Sequence[Node] = ()

    def apply(self) -> bool:
        """Rewrite the graph and return True, or leave it as it is."""
        delayed, overtaking = self._split_between()
        if self._overlaps() or self._needs(delayed) or self._reorders_a_write(delayed, overtaking):
            return False
        place = self.consumer.node
        fused = Call.add(place, self.target, {**self.early, **self.late})
        for key in ("stack_trace", "custom"):
            if key in place.meta:
                fused.node.meta[key] = place.meta[key]
        versions = {base: fused.add_version(place, base) for base in fused.bases if base is not None}
        for node in delayed:
            place.prepend(node)
        for old, base in self.consumer.versions().items():
            replace(old, versions[base])
        self._erase(place)
        for scatter in self.scatters:
            replace(scatter, scatter.all_input_nodes[0])
        for old, base in self.results.items():
            replace(old, versions[base] if base in self._kept_bases() else base)
        if self.producer not in self.results:
            self._erase(self.producer)
        return True

    @staticmethod
    def _erase(call: Node) -> None:
        for item in list(call.users):
            call.graph.erase_node(item)
        call.graph.erase_node(call)

    def _kept_bases(self) -> set[Node]:
        return {value.base for value in self.early.values() if isinstance(value, Output)}

    def _split_between(self) -> tuple[list[Node], list[Node]]:
        """Split the nodes between the two into those that must now wait for the fused call, and the rest."""
        waiting = {node for node, base in self.results.items() if base in self._kept_bases()}
        delayed, overtaking = [], []
        node = self.producer.next
        while node is not self.consumer.node:
            if node in waiting or waiting.intersection(node.all_input_nodes):
                waiting.add(node)
                delayed.append(node)
            elif node not in self.scatters:
                overtaking.append(node)
            node = node.next
        return delayed, overtaking

    def _needs(self, delayed: list[Node]) -> bool:
        """Say whether an argument of the fused call is computed from one of its own results."""
        needed: list[Node] = []
        for value in (*self.early.values(), *self.late.values()):
            map_arg((value.base, dict(value.view)) if isinstance(value, Output) else value, needed.append)
        return not {self.producer, *delayed}.isdisjoint(needed)

    def _reorders_a_write(self, delayed: list[Node], overtaking: list[Node]) -> bool:
        """Say whether a read would move behind a write to its buffer, which Inductor would have to copy."""
        if any(
            isinstance(n.target, OpOverload) and n.target._schema.is_mutable for n in delayed + overtaking
        ):
            return True
        written = {buffer(tensor) for node in overtaking for tensor in written_by(node)}
        if written.intersection(map(buffer, self.producer.all_input_nodes)):
            return True
        written.update(map(buffer, written_by(self.consumer.node)))
        read = (tensor for node in delayed if not is_view(node) for tensor in node.all_input_nodes)
        return not written.isdisjoint(map(buffer, read))

    def _overlaps(self) -> bool:
        """Say whether an output of one half shares memory with an argument of the other."""
        return any(
            _clash(name, output, other_name, other)
            for ours, theirs in ((self.early, self.late), (self.late, self.early))
            for name, output in ours.items()
            if isinstance(output, Output)
            for other_name, other in theirs.items()
            if isinstance(other, Node | Output)
        )


def _clash(name: str, output: Output, other_name: str, other: Node | Output) -> bool:
    if buffer(output.base) is not buffer(other.base if isinstance(other, Output) else other):
        return False
    theirs = other.region if isinstance(other, Output) else region(other)
    if (name, other_name) in _IN_PLACE and output.region.matches(theirs):
        return False
    return not output.region.avoids(theirs)
