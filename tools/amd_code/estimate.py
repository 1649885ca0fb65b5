"""What bounds each hot kernel on an MI300X, on paper.

All four SIMDs of every compute unit are taken to run the main loop, and each gets an equal share of what they
share. So every cost is in cycles of one SIMD, for one pass of one wave.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from . import markdown
from .listing import WAVE, Instruction, Kernel
from .path import usual_path
from .resources import SIMDS
from .workloads import COMPUTE_BOUND, DECODE, Workload

TARGET = "gfx942"
_BANDWIDTH = 5.3e12
_SIMD_CYCLES = 304 * SIMDS * 2.1e9  # Of the whole card, in a second
_VECTOR_CYCLES = 4
_MFMA_OPERATIONS = 512  # In a cycle, on 16-bit elements; twice as many on 8-bit ones
_LDS_BYTES = 128 / SIMDS  # In a cycle
_L1_BYTES = 64 / SIMDS


class Pass(NamedTuple):
    """One wave's work in one pass. `streamed` is the part of `loaded` that is marked as read only once."""

    loaded: int
    streamed: int
    operations: int
    mfma_cycles: int
    vector_instructions: int
    lds_bytes: int
    full_waits: int
    flat_loads: int

    def cycles(self) -> dict[str, float]:
        return {
            "memory": self.streamed * _SIMD_CYCLES / _BANDWIDTH,
            "MFMA": self.mfma_cycles,
            "vector": self.vector_instructions * _VECTOR_CYCLES,
            "LDS": self.lds_bytes / _LDS_BYTES,
            "L1": self.loaded / _L1_BYTES,
        }


def _mfma_operations(instruction: Instruction) -> int:
    m, n, k = map(int, re.findall(r"_(\d+)x(\d+)x(\d+)", instruction.opcode)[0])
    return 2 * m * n * k


def _mfma_cycles(instruction: Instruction) -> int:
    return _mfma_operations(instruction) // (
        _MFMA_OPERATIONS * (2 if instruction.opcode.endswith("8") else 1)
    )


def _lds_bytes(instruction: Instruction) -> int:
    """For one lane. A permutation passes through the same crossbar."""
    if not (match := re.match(r"ds_(?:(read2|write2)|\w).*?_[biuf](\d+)", instruction.opcode)):
        return 0
    return int(match[2]) // 8 * (2 if match[1] else 1)


def count_pass(kernel: Kernel) -> Pass:
    path = usual_path(kernel)
    mfmas = [i for i in path if i.is_mfma]
    return Pass(
        loaded=WAVE * sum(i.load_bytes for i in path),
        streamed=WAVE * sum(i.load_bytes for i in path if i.is_read_once),
        operations=sum(map(_mfma_operations, mfmas)),
        mfma_cycles=sum(map(_mfma_cycles, mfmas)),
        vector_instructions=sum(i.opcode.startswith("v_") for i in path),
        lds_bytes=WAVE * sum(map(_lds_bytes, path)),
        full_waits=sum(i.opcode == "s_waitcnt" and "vmcnt(0)" in i.operands for i in path),
        flat_loads=sum(i.opcode.startswith("flat_load") for i in path),
    )


def rival_of_memory(workload: Workload, work: Pass) -> tuple[float, str]:
    """The busiest resource but memory, after its cycles as a share of memory's."""
    cycles = work.cycles()
    if not (memory := cycles.pop("memory")):
        raise LookupError(f"{workload.kernel} has no load marked nt to tell its stream from the rest")
    return max((count / memory, resource) for resource, count in cycles.items())


def _compute_row(workload: Workload, work: Pass) -> list[object]:
    cycles = work.cycles()
    del cycles["memory"]  # How much of it the caches serve depends on the shape.
    bound = max(cycles, key=cycles.__getitem__)
    return [
        workload.title,
        work.loaded,
        work.vector_instructions,
        work.lds_bytes,
        work.full_waits,
        *(round(cycles[unit]) for unit in ("MFMA", "vector", "LDS", "L1")),
        bound,
        round(work.operations / cycles[bound] * _SIMD_CYCLES / 1e12),
    ]


def estimate_tables(kernels: Sequence[Kernel]) -> str:
    work = {each: count_pass(each.find(kernels, TARGET)) for each in (*DECODE, *COMPUTE_BOUND)}
    (share, resource), title = max((rival_of_memory(each, work[each]), each.title) for each in DECODE)
    header = ["Many rows", "Bytes loaded", "Vector instructions", "LDS bytes", "Full waits"]
    header += ["MFMA cycles", "Vector cycles", "LDS cycles", "L1 cycles", "Bound", "Most TFLOP/s"]
    parts = [
        f"At decode, no other resource takes over {share:.0%} of memory's cycles ({resource}, in {title}).",
        markdown.table(header, (_compute_row(each, work[each]) for each in COMPUTE_BOUND)),
    ]
    if flat := [each.title for each in work if work[each].flat_loads]:
        parts.append(f"These have flat loads, which every wait for LDS also waits for: {'; '.join(flat)}.")
    return "\n\n".join(parts)
