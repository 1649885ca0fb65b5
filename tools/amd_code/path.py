"""The usual path through one pass of a loop.

Of the paths that a wave can take if its lanes all agree, it is the one with the most MFMAs, then the most
bytes of operands loaded, then the fewest vector instructions. That leaves out masks, rescaling and the slow
forms of a step. An inner loop runs once.

The compiler turns `if ... else` into two branches that a lane mask joins, so a path through both arms, or
through neither, looks possible. To rule those out, the search follows which masks are full and which empty.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .flow import Block, main_loop, postorder
from .listing import Instruction, Kernel

Masks = dict[str, bool]
"""The register pairs that are known to be all ones or all zeros."""

_WIDEST_SEARCH = 256
_CONSTANTS = {"0": False, "-1": True}
_LOGIC: dict[str, Callable[..., bool]] = {
    "mov": lambda a: a,
    "not": lambda a: not a,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "xor": lambda a, b: a != b,
    "andn2": lambda a, b: a and not b,
    "orn2": lambda a, b: a or not b,
}
_MASK_INSTRUCTION = re.compile(rf"s_({'|'.join(_LOGIC)})(_saveexec)?_b64")
_MASK_BRANCH = re.compile(r"s_cbranch_(exec|vcc)(n?z)")


class _Path(NamedTuple):
    merit: tuple[int, int, int]
    instructions: tuple[Instruction, ...]


@functools.cache
def _overwritten(opcode: str, operands: str) -> frozenset[str]:
    """The masks that an instruction changes."""
    if opcode.startswith(("s_cmp", "s_bitcmp")):
        return frozenset()
    outputs = operands.split(", ")[: 2 if re.match(r"v_.*(_co_|mad_[iu]64|div_scale)", opcode) else 1]
    pairs = {output.partition("_")[0] for output in outputs if output.startswith(("vcc", "exec"))}
    for match in filter(None, (re.match(r"s\[?(\d+)(?::(\d+))?", output) for output in outputs)):
        pairs |= {f"s[{n}:{n + 1}]" for n in range(int(match[1]) // 2 * 2, int(match[2] or match[1]) + 1, 2)}
    return frozenset(pairs)


def _read(instruction: Instruction) -> list[str]:
    """The masks that an instruction combines or branches on."""
    if match := _MASK_INSTRUCTION.fullmatch(instruction.opcode):
        return instruction.operands.split(", ")[1:] + (["exec"] if match[2] else [])
    return [match[1]] if (match := _MASK_BRANCH.fullmatch(instruction.opcode)) else []


def _outcomes(instruction: Instruction, masks: Masks) -> Iterator[Masks]:
    """What is known after an instruction. Each mask that it reads is tried both ways unless it is known."""
    sources, changed = _read(instruction), _overwritten(instruction.opcode, instruction.operands)
    match = _MASK_INSTRUCTION.fullmatch(instruction.opcode)
    unknown = [name for name in dict.fromkeys(sources) if name not in masks and name not in _CONSTANTS]
    for guess in itertools.product((True, False), repeat=len(unknown)):
        known = masks | dict(zip(unknown, guess, strict=True))
        after = {name: value for name, value in known.items() if name not in changed}
        if match:
            result = _LOGIC[match[1]](*((known | _CONSTANTS)[name] for name in sources))
            output = instruction.operands.partition(",")[0]
            after |= {output: known["exec"], "exec": result} if match[2] else {output: result}
        yield after


def _exits(block: Block, masks: Masks) -> list[Block]:
    if not (match := _MASK_BRANCH.fullmatch(block.instructions[-1].opcode)):
        return block.successors
    chosen = block.taken if masks[match[1]] == (match[2] == "nz") else block.following
    return [chosen] if chosen else []


def _needed(order: list[Block]) -> dict[Instruction, set[str]]:
    """The masks that may still be read after each instruction. Forgetting the rest lets paths merge."""
    at_start: dict[Block, set[str]] = {}
    after = {}
    for block in reversed(order):
        live = {"exec"}.union(*(at_start.get(successor, set()) for successor in block.successors))
        live |= set(_read(block.instructions[-1]))
        for instruction in reversed(block.instructions):
            after[instruction] = live
            live = live - _overwritten(instruction.opcode, instruction.operands) | {
                "exec",
                *_read(instruction),
            }
        at_start[block] = live
    return after


def _extend(path: _Path, run: list[Instruction], active: bool, scales: bool) -> _Path:
    """With no lane active, vector instructions still take their time, but move no data."""
    if not active:
        run = [instruction for instruction in run if instruction.opcode.startswith(("s_", "v_"))]
    mfmas, loaded, thrift = path.merit
    merit = (
        mfmas + sum(instruction.is_mfma for instruction in run),
        loaded + sum(i.load_bytes for i in run if scales or i.load_bytes == 16 or i.is_read_once),
        thrift - sum(instruction.opcode.startswith("v_") for instruction in run),
    )
    return _Path(merit, (*path.instructions, *run))


_States = dict[frozenset[tuple[str, bool]], _Path]


def _offer(states: _States, masks: Masks, path: _Path) -> None:
    key = frozenset(masks.items())
    if key not in states or path.merit > states[key].merit:
        states[key] = path


def _through(block: Block, states: _States, needed: dict[Instruction, set[str]], scales: bool) -> _States:
    run: list[Instruction] = []
    for instruction in block.instructions:
        run.append(instruction)
        touches_masks = _read(instruction) or _overwritten(instruction.opcode, instruction.operands)
        if not touches_masks and instruction is not block.instructions[-1]:
            continue
        best = sorted(states.items(), key=lambda state: state[1].merit, reverse=True)[:_WIDEST_SEARCH]
        states = {}
        for key, path in best:
            longer = _extend(path, run, dict(key).get("exec", True), scales)
            for masks in _outcomes(instruction, dict(key)):
                _offer(states, {name: masks[name] for name in masks if name in needed[instruction]}, longer)
        run = []
    return states


def usual_path(kernel: Kernel) -> tuple[Instruction, ...]:
    if (loop := main_loop(kernel)) is None:
        raise LookupError(f"{kernel.name} has no main loop")
    # A product's narrow loads are its block scales. Those of attention serve masks and other options.
    scales = not kernel.family.startswith(("attention", "mla"))
    order = postorder([loop.header], loop.blocks)[::-1]
    needed = _needed(order)
    waiting: dict[Block, _States] = {block: {} for block in order}
    waiting[loop.header] = {frozenset({("exec", True)}): _Path((0, 0, 0), ())}
    finished = []
    for block in order:
        for key, path in _through(block, waiting.pop(block), needed, scales).items():
            for successor in _exits(block, dict(key)):
                if successor is loop.header:
                    finished.append(path)
                elif successor in waiting:
                    _offer(waiting[successor], dict(key), path)
    return max(finished, key=lambda path: path.merit).instructions
