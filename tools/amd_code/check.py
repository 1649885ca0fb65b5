"""What every build must meet."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .flow import early_barriers, main_loop
from .listing import LDS_BYTES, Instruction, Kernel

MATRIX_FAMILIES = (
    "linear_stream",
    "linear_tiled",
    "batched_linear",
    "attention_stream",
    "attention_tiled",
    "mla_stream",
    "mla_tiled",
    "moe_tiled",
    "moe_stream",
    "packed_linear_stream",
    "packed_moe_stream",
)


class Exemption(NamedTuple):
    """Kernels whose widest load may have only `load_bytes`."""

    kernels: str
    load_bytes: int
    reason: str


NARROW_LOADS = (
    Exemption(
        r"attention_stream<.*Access 2, 512>", 1, "It takes a cache of any layout, an element at a time."
    ),
    Exemption(r"mla_stream<\w+, false>", 1, "It takes rows of any width and alignment."),
    Exemption(r"moe_stream<.*false>", 1, "It takes rows of any length and alignment."),
    Exemption(
        r"attention_(stream|tiled)<\w+, Fp8,.*", 8, "A lane's share of an operand is eight fp8 elements."
    ),
)

# Kernels, and an instruction of gfx950 that their main loop must have
GFX950_CONVERSIONS = (
    (r"(attention_(stream|tiled)<Bf16, Bf16|mla_(stream|tiled)<Bf16)\b.*", "v_cvt_pk_bf16_f32"),
    (r"moe_(stream|tiled)<Fp4\b.*", "v_cvt_scalef32_pk_bf16_fp4"),
)
_WIDE_MFMA = re.compile(r"v_mfma_\w+_16x16x(32_(bf16|f16)|64_i8|128_f8f6f4)")


def is_matrix_kernel(kernel: Kernel) -> bool:
    return kernel.family in MATRIX_FAMILIES or kernel.family.endswith(("_stream", "_tiled"))


def _resource_faults(kernel: Kernel) -> Iterator[str]:
    if kernel.vector_spills:
        yield f"spills {kernel.vector_spills} vector registers"
    if kernel.scratch_bytes:
        yield f"uses {kernel.scratch_bytes} bytes of scratch"
    if kernel.dynamic_stack:
        yield "uses scratch for a stack of unknown size"
    if kernel.lds_bytes > LDS_BYTES[kernel.target]:
        yield f"needs {kernel.lds_bytes} bytes of LDS, and there are {LDS_BYTES[kernel.target]}"


def _wrong_code_faults(kernel: Kernel) -> Iterator[str]:
    """What some compiler makes of correct source, and can give wrong results."""
    if scaled := re.search(r"v_mfma_(ld_)?scale\w*", kernel.disassembly):
        yield f"uses {scaled[0]}, whose constant scales some compilers misplace"
    if re.search(r"v_cvt_scalef32_pk_\w+_fp4 .*op_sel:\[(0,1|1,0)", kernel.disassembly):
        yield "converts fp4 from a middle byte, and some compilers exchange the two"
    if "s_barrier" in kernel.disassembly:
        for address in early_barriers(kernel):
            yield f"can reach the barrier at {address:x} with a write to LDS unfinished"


def _gfx950_faults(kernel: Kernel, loop: list[Instruction]) -> Iterator[str]:
    for opcode in sorted({i.opcode for i in loop if i.is_mfma and not _WIDE_MFMA.fullmatch(i.opcode)}):
        yield f"uses {opcode}, which has a wider form"
    for kernels, opcode in GFX950_CONVERSIONS:
        if re.fullmatch(kernels, kernel.name) and not any(i.opcode.startswith(opcode) for i in loop):
            yield f"has no {opcode} in its main loop"


def kernel_faults(kernel: Kernel) -> Iterator[str]:
    yield from _resource_faults(kernel)
    yield from _wrong_code_faults(kernel)
    if not is_matrix_kernel(kernel):
        return
    if (loop := main_loop(kernel)) is None:
        yield "has no main loop with an MFMA"
        return
    widest = max(instruction.load_bytes for instruction in loop.instructions)
    needed = min((e.load_bytes for e in NARROW_LOADS if re.fullmatch(e.kernels, kernel.name)), default=16)
    if widest < needed:
        yield f"loads at most {widest} bytes at a time in its main loop, expected {needed}"
    if kernel.target == "gfx950":
        yield from _gfx950_faults(kernel, loop.instructions)


def faults(kernels: Sequence[Kernel]) -> Iterator[str]:
    """A rule that finds no kernel is a fault too, or a new name would switch it off."""
    for target in sorted({kernel.target for kernel in kernels}):
        names = [kernel.name for kernel in kernels if kernel.target == target]
        expected = [f"{family}<.*" for family in MATRIX_FAMILIES]
        expected += [pattern for pattern, _ in GFX950_CONVERSIONS if target == "gfx950"]
        for pattern in expected:
            if not any(re.fullmatch(pattern, name) for name in names):
                yield f"{target}: no kernel matches {pattern}"
    for kernel in kernels:
        yield from (f"{kernel.target} {kernel.name}: {fault}" for fault in kernel_faults(kernel))
