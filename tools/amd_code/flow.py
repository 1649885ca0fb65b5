"""Basic blocks and loops."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

from .listing import Instruction, Kernel, parse_instructions


@dataclasses.dataclass(eq=False, repr=False)
class Block:
    instructions: list[Instruction]
    taken: "Block | None" = None
    following: "Block | None" = None

    @property
    def address(self) -> int:
        return self.instructions[0].address

    @property
    def successors(self) -> list["Block"]:
        return [block for block in (self.following, self.taken) if block is not None]


@dataclasses.dataclass(frozen=True)
class Loop:
    """`blocks` include those of inner loops."""

    header: Block
    blocks: frozenset[Block]

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        return [instruction for block in self.blocks for instruction in block.instructions]


def _signed(number: int, bits: int) -> int:
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _destination(code: list[Instruction], index: int) -> int | None:
    address, opcode, operands = code[index]
    if opcode.startswith(("s_branch", "s_cbranch")):
        return address + 4 + 4 * _signed(int(operands), 16)
    if opcode == "s_setpc_b64" and index >= 3 and code[index - 3].opcode == "s_getpc_b64":
        addition = code[index - 2]  # A far branch adds to the address that follows s_getpc.
        return addition.address + _signed(int(addition.operands.rpartition(" ")[2], 0), 32)
    return None


def split_blocks(code: list[Instruction]) -> list[Block]:
    destinations = {
        code[i].address: to for i in range(len(code)) if (to := _destination(code, i)) is not None
    }
    starts = {code[0].address, *destinations.values()}
    starts |= {
        b.address for a, b in itertools.pairwise(code) if a.address in destinations or a.opcode == "s_endpgm"
    }
    blocks: list[Block] = []
    for instruction in code:
        if instruction.address in starts:
            blocks.append(Block([]))
        blocks[-1].instructions.append(instruction)
    at = {block.address: block for block in blocks}
    for block, following in itertools.zip_longest(blocks, blocks[1:]):
        last = block.instructions[-1]
        if last.address in destinations:
            block.taken = at[destinations[last.address]]
        if last.opcode not in ("s_branch", "s_setpc_b64", "s_endpgm"):
            block.following = following
    return blocks


def postorder(roots: Iterable[Block], within: frozenset[Block]) -> list[Block]:
    """The blocks that a walk from the roots finds, each after all that it leads to, except by a back edge."""
    order, seen = [], set()
    stack: list[tuple[Block | None, Iterator[Block]]] = [(None, iter(roots))]
    while stack:
        block, rest = stack[-1]
        if child := next((each for each in rest if each in within and each not in seen), None):
            seen.add(child)
            stack.append((child, iter(child.successors)))
        else:
            stack.pop()
            order += [block] if block else []
    return order


def early_barriers(kernel: Kernel) -> list[int]:
    """The addresses of the barriers that some path reaches with no wait since a write to LDS."""
    first = split_blocks(parse_instructions(kernel.disassembly))[0]
    states, early = [(first, False)], set()
    seen = set(states)
    while states:
        block, writing = states.pop()
        for instruction in block.instructions:
            writing = instruction.writes_lds or (writing and not instruction.awaits_lds)
            if writing and instruction.opcode == "s_barrier":
                early.add(instruction.address)
        fresh = {(successor, writing) for successor in block.successors} - seen
        seen |= fresh
        states += fresh
    return sorted(early)


def _loops(roots: list[Block], within: frozenset[Block]) -> Iterator[Loop]:
    """A loop is a strongly connected set of blocks. Inner loops are those that remain without its header."""
    order = postorder(roots, within)
    predecessors: dict[Block, list[Block]] = {block: [] for block in order}
    for block in order:
        for successor in within.intersection(block.successors):
            predecessors[successor].append(block)
    left = set(order)
    for header in reversed(order):
        if header not in left:
            continue
        left.remove(header)
        members = [header]
        for member in members:
            found = left.intersection(predecessors[member])
            left -= found
            members += found
        if len(members) > 1 or header in header.successors:
            yield Loop(header, frozenset(members))
            yield from _loops(header.successors, frozenset(members[1:]))


def main_loop(kernel: Kernel) -> Loop | None:
    """Of the loops that write no result, the one with the most MFMAs, and of several such the smallest."""
    blocks = split_blocks(parse_instructions(kernel.disassembly))
    loops = [
        loop
        for loop in _loops(blocks[:1], frozenset(blocks))
        if any(i.is_mfma for i in loop.instructions) and not any(i.is_store for i in loop.instructions)
    ]
    return max(
        loops,
        key=lambda loop: (sum(i.is_mfma for i in loop.instructions), -len(loop.instructions)),
        default=None,
    )
