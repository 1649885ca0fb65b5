"""Kernels and their instructions, from the text that llvm-readelf and llvm-objdump print."""

import dataclasses
import re
from typing import NamedTuple

WAVE = 64
LDS_BYTES = {"gfx942": 64 * 1024, "gfx950": 160 * 1024}


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str = ""

    @property
    def is_mfma(self) -> bool:
        return self.opcode.startswith("v_mfma")

    @property
    def is_store(self) -> bool:
        """Whether it writes global memory."""
        return re.match(r"(global|flat|buffer)_(store|atomic)", self.opcode) is not None

    @property
    def writes_lds(self) -> bool:
        """Atomics count. The exchanges between lanes pass through LDS's crossbar, but touch no memory."""
        return re.match(r"ds_(?!read|b?permute|swizzle|nop)", self.opcode) is not None

    @property
    def awaits_lds(self) -> bool:
        return self.opcode == "s_waitcnt" and "lgkmcnt(0)" in self.operands

    @property
    def is_read_once(self) -> bool:
        """Whether it is marked as not worth caching, like the loads of streamed weights and keys."""
        return "nt" in self.operands.split()

    @property
    def load_bytes(self) -> int:
        """What each lane reads from global memory."""
        if not (match := re.match(r"(?:global|flat|buffer)_load_.*(byte|short|dword)x?(\d?)", self.opcode)):
            return 0
        return {"byte": 1, "short": 2, "dword": 4}[match[1]] * int(match[2] or 1)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`name` has no namespaces or parameters. `vector_registers` includes the accumulation registers."""

    name: str
    target: str
    threads: int = 256
    vector_registers: int = 0
    scalar_registers: int = 0
    vector_spills: int = 0
    scalar_spills: int = 0
    scratch_bytes: int = 0
    dynamic_stack: bool = False
    lds_bytes: int = 0
    disassembly: str = ""

    @property
    def family(self) -> str:
        return self.name.partition("<")[0]


def short_name(demangled: str) -> str:
    name = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", demangled)
    return re.sub(r"\((\w+)\)(?=\d)", r"\1 ", name).partition("(")[0].replace("_kernel", "")


def parse_notes(text: str, target: str) -> list[Kernel]:
    """Read `llvm-readelf --notes`. The names are still mangled."""
    kernels = []
    for entry in re.split(r"^  - (?=\.)", text, flags=re.MULTILINE)[1:]:
        fields = dict(re.findall(r"^(?: {4})?\.(\w+): +(\S+)$", entry, flags=re.MULTILINE))
        kernels.append(
            Kernel(
                name=fields["name"],
                target=target,
                threads=int(fields["max_flat_workgroup_size"]),
                vector_registers=int(fields["vgpr_count"]),
                scalar_registers=int(fields["sgpr_count"]),
                vector_spills=int(fields["vgpr_spill_count"]),
                scalar_spills=int(fields["sgpr_spill_count"]),
                scratch_bytes=int(fields["private_segment_fixed_size"]),
                dynamic_stack=fields["uses_dynamic_stack"] == "true",
                lds_bytes=int(fields["group_segment_fixed_size"]),
            )
        )
    return kernels


def split_functions(text: str) -> dict[str, str]:
    """Map each symbol of `llvm-objdump -d` to its lines."""
    parts = re.split(r"^[0-9a-f]{16} <(\S+)>:$", text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def parse_instructions(text: str) -> list[Instruction]:
    lines = re.findall(r"^\t(\w+) ?([^/\n]*)// ([0-9A-F]+):", text, flags=re.MULTILINE)
    return [Instruction(int(address, 16), opcode, operands.strip()) for opcode, operands, address in lines]
