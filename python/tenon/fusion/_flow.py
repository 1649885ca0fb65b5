"""Follows values through views and through the successive versions of a buffer."""

import dataclasses
import operator
from typing import NamedTuple

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tenon.fusion._call import Call
from tenon.fusion._graph import aten, fake, is_view, rebased, region, root, source
from tenon.fusion._region import Region


class Link(NamedTuple):
    """The one reader of an intermediate. `scatters` only copy the intermediate into a larger buffer."""

    consumer: Call
    argument: str
    scatters: list[Node]


def only_reader(producer: Call, output: str) -> Link | None:
    """Return the call that reads exactly what `producer` writes to `output`, if nothing else sees any of it.

    The graph's results count as readers, and so does the final copy into an input that was written.
    """
    search = _Search()
    for version, base in producer.versions().items():
        if base is producer[output].base:
            search.follow(version, producer[output].region)
    if search.escapes or len(search.readers) != 1:
        return None
    return Link(*search.readers[0], search.scatters)


def buffer(node: Node) -> Node:
    """Return the first version of the memory that the node looks at."""
    while update := _update(node := root(node)):
        node = update.previous
    return node


def as_before(call: Call, view: Node, before: Node) -> Node:
    """Return the view as taken from its buffer's version before `call`, if no write since then touched it."""
    version = root(view)
    while version > call.node and (update := _update(version)):
        if not all(region(view).avoids(part) for part in update.written):
            break
        version = update.previous
    return view if version is root(view) else rebased(before, view, version)


class _Update(NamedTuple):
    """How a version of a buffer came from the one before it."""

    previous: Node
    written: list[Region]


def _update(version: Node) -> _Update | None:
    if part := _scattered_part(version):
        return _Update(source(version), [part])
    if version.target is operator.getitem and (call := Call.parse(source(version))):
        base = call.versions()[version]
        return _Update(base, [output.region for output in call.outputs(base).values()])
    return None


def _scattered_part(node: Node) -> Region | None:
    """Return the part of its result that a `slice_scatter` replaces."""
    if node.target is not aten.slice_scatter.default or node.kwargs:
        return None
    given = dict(zip(("whole", "part", "dim", "start", "end", "step"), fake(node.args), strict=False))
    dim, start = given.get("dim", 0), 0 if given.get("start") is None else given["start"]
    if given.get("step", 1) != 1 or not statically_known_true(start >= 0):
        return None
    if not region(node).matches(Region.of(given["whole"])):
        return None
    return region(node).sliced(dim, start, given["part"].shape[dim])


@dataclasses.dataclass
class _Search:
    """Collects the calls that read a whole value. It `escapes` if anything else may see a part of it."""

    readers: list[tuple[Call, str]] = dataclasses.field(default_factory=list)
    scatters: list[Node] = dataclasses.field(default_factory=list)
    escapes: bool = False

    def follow(self, node: Node, value: Region) -> None:
        """Visit the users of a node whose buffer holds the value."""
        for user in node.users:
            if is_view(user):
                self.follow(user, value)
            elif user.target is aten.sym_size.int:
                continue
            elif isinstance(fake(node), list | tuple):
                self.escapes = True
            elif region(node).avoids(value):
                continue
            elif call := Call.parse(user):
                self._enter_call(call, node, value)
            elif part := _scattered_part(user):
                self._enter_scatter(user, part, node, value)
            else:
                self.escapes = True

    def _enter_call(self, call: Call, node: Node, value: Region) -> None:
        for key, argument in call.arguments.items():
            if argument is node:
                self.readers.append((call, key))
                self.escapes |= not region(node).matches(value)
        touching = {key: out for key, out in call.outputs(node).items() if not out.region.avoids(value)}
        if touching:
            # RoPE in place ends the value's life. Other outputs may keep some of their rows.
            (key, out), *others = touching.items()
            is_whole = key == "q_out" or (call.name, key) == ("rope", "k_out")
            self.escapes |= bool(others) or not (is_whole and out.region.matches(value))
            return
        for version, base in call.versions().items():
            if base is node:
                self.follow(version, value)

    def _enter_scatter(self, scatter: Node, part: Region, node: Node, value: Region) -> None:
        if scatter.args[1] is node:
            self.escapes |= not region(node).matches(value)
            self.scatters.append(scatter)
            self.follow(scatter, part)
        if scatter.args[0] is node and not part.matches(value):
            self.escapes |= not part.avoids(value)
            self.follow(scatter, value)
