"""Registers, LDS and occupancy."""

from collections.abc import Sequence

from . import markdown
from .listing import LDS_BYTES, WAVE, Kernel
from .workloads import COMPUTE_BOUND, DECODE

SIMDS = 4
_MOST_WAVES = 8
_REGISTERS = 512
_GRANULE = 8


def waves_per_unit(kernel: Kernel) -> int:
    """The waves that a compute unit holds at once, in whole blocks."""
    registers = max(-(-kernel.vector_registers // _GRANULE), 1) * _GRANULE
    waves = -(-kernel.threads // WAVE)
    blocks = SIMDS * min(_REGISTERS // registers, _MOST_WAVES) // waves
    return waves * min(blocks, LDS_BYTES[kernel.target] // max(kernel.lds_bytes, 1))


def resource_table(kernels: Sequence[Kernel], everything: bool = False) -> str:
    """Each cell gives the targets' values in turn."""
    targets = sorted({kernel.target for kernel in kernels})
    by_name = {(kernel.name, kernel.target): kernel for kernel in kernels}
    chosen = kernels if everything else [each.find(kernels, targets[0]) for each in (*DECODE, *COMPUTE_BOUND)]

    def row(name: str) -> list[str]:
        values = [
            (k.vector_registers, k.scalar_registers, k.scalar_spills, k.lds_bytes / 1024, waves_per_unit(k))
            for k in (by_name[name, target] for target in targets)
        ]
        return [
            f"`{name}`",
            *(" / ".join(f"{x:.3g}" for x in column) for column in zip(*values, strict=True)),
        ]

    header = ["Vector registers", "Scalar registers", "Scalars parked in lanes", "LDS (KiB)", "Waves on a CU"]
    return markdown.table(
        [f"Kernel ({' / '.join(targets)})", *header], map(row, sorted({k.name for k in chosen}))
    )
