"""The hot kernels of DeepSeek-V3, Kimi-K3 and a model with grouped-query attention."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .listing import Kernel


class Workload(NamedTuple):
    """`kernel` is a pattern for the name."""

    title: str
    kernel: str

    def find(self, kernels: Sequence[Kernel], target: str) -> Kernel:
        names = {kernel.name: kernel for kernel in kernels if kernel.target == target}
        found = [name for name in names if re.fullmatch(self.kernel, name)]
        if len(found) != 1:
            family = "; ".join(name for name in names if name.startswith(self.kernel.partition("<")[0]))
            raise LookupError(f"{self.kernel} matches {len(found)} kernels, expected one of: {family}")
        return names[found[0]]


DECODE = (
    Workload("MXFP4 SiTU experts", r"moe_stream<Fp4, Bf16, 16, true>"),
    Workload("block-fp8 experts, gate and up", r"moe_stream<Fp8, Fp8, 16, true>"),
    Workload("block-fp8 experts, down", r"moe_stream<Fp8, Bf16, 16, true>"),
    Workload("MLA on a bf16 cache", r"mla_stream<Bf16, true>"),
    Workload("MLA on an fp8 cache", r"mla_stream<Fp8, true>"),
    Workload("bf16 linear", r"linear_stream<Bf16, 1, 16, true>"),
    Workload("block-fp8 linear", r"linear_stream<Fp8, 1, 16, true>"),
    Workload("attention on a bf16 cache", r"attention_stream<Bf16, Bf16, Access 0, 256>"),
    Workload("attention on an fp8 cache", r"attention_stream<Bf16, Fp8, Access 0, 256>"),
)
_LARGE_TILE = r"TileShape<256, 256, .*>"
COMPUTE_BOUND = (
    Workload("Kimi: MLA under context parallelism, fp8 cache, 96 heads", r"mla_tiled<Fp8>"),
    Workload("DeepSeek: bf16 MLA, 128 heads", r"mla_tiled<Bf16>"),
    Workload("bf16 linear", rf"linear_tiled<Bf16, false, {_LARGE_TILE}>"),
    Workload("Block-fp8 linear", rf"linear_tiled<Fp8, true, {_LARGE_TILE}>"),
    Workload("Attention, heads of 128", r"attention_tiled<Bf16, Bf16, HeadShape<128, 128, Bf16>>"),
    Workload(
        "Attention, MLA's heads of 192 and 128", r"attention_tiled<Bf16, Bf16, HeadShape<192, 128, Bf16>>"
    ),
    Workload("MXFP4 experts", rf"moe_tiled<Fp4, false, {_LARGE_TILE}>"),
    Workload("Block-fp8 experts", rf"moe_tiled<Fp8, true, {_LARGE_TILE}>"),
)
