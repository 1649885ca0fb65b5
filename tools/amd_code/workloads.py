"""The hot kernels, and their work on one of eight ranks of DeepSeek-V3 and Kimi-K3.

The sizes are those of tenon.bench.layers: at decode, 8 sequences of 8,192 tokens.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .listing import Kernel

_BATCH, _LENGTH = 8, 8192
_KEYS = _BATCH * _LENGTH


class Workload(NamedTuple):
    """`kernel` is a pattern for the name. `stream_bytes` are those of the weights or the cache, at decode."""

    title: str
    kernel: str
    stream_bytes: float = 0

    def find(self, kernels: Sequence[Kernel], target: str) -> Kernel:
        names = {kernel.name: kernel for kernel in kernels if kernel.target == target}
        found = [name for name in names if re.fullmatch(self.kernel, name)]
        if len(found) != 1:
            family = "; ".join(name for name in names if name.startswith(self.kernel.partition("<")[0]))
            raise LookupError(f"{self.kernel} matches {len(found)} kernels, expected one of: {family}")
        return names[found[0]]


def _active(experts: int, top_k: int) -> float:
    """The experts that a batch reaches on average, with uniform routing."""
    return experts * (1 - (1 - top_k / experts) ** _BATCH)


_KIMI_MATRIX = _active(896, 16) * 3584 * 384 / 2
_DEEPSEEK_MATRIX = _active(256, 8) * 7168 * 256

DECODE = (
    Workload("Kimi: MXFP4 SiTU experts", r"moe_stream<Fp4, Bf16, 16, true>", 3 * _KIMI_MATRIX),
    Workload("Kimi: MLA, bf16 query, fp8 cache, 12 heads", r"mla_stream<Fp8, true>", _KEYS * 576),
    Workload("Kimi: bf16 linear, 3584 x 7168", r"linear_stream<Bf16, 1, 16, true>", 3584 * 7168 * 2),
    Workload(
        "DeepSeek: block-fp8 experts, gate and up", r"moe_stream<Fp8, Fp8, 16, true>", 2 * _DEEPSEEK_MATRIX
    ),
    Workload("DeepSeek: block-fp8 experts, down", r"moe_stream<Fp8, Bf16, 16, true>", _DEEPSEEK_MATRIX),
    Workload("DeepSeek: bf16 MLA, 16 heads", r"mla_stream<Bf16, true>", _KEYS * 576 * 2),
    Workload("DeepSeek: block-fp8 linear, 2112 x 7168", r"linear_stream<Fp8, 1, 16, true>", 2112 * 7168),
    Workload("Attention, one KV head of 128, bf16", r"attention_stream<Bf16, Bf16, Access 0>", _KEYS * 512),
    Workload("Attention, one KV head of 128, fp8", r"attention_stream<Bf16, Fp8, Access 0>", _KEYS * 256),
)
_LARGE_TILE = r"TileShape<256, 256, .*>"
COMPUTE_BOUND = (
    Workload("Kimi: MLA under context parallelism, fp8 cache, 96 heads", r"mla_tiled<Fp8>"),
    Workload("DeepSeek: bf16 MLA, 128 heads", r"mla_tiled<Bf16>"),
    Workload("bf16 linear", rf"linear_tiled<Bf16, false, {_LARGE_TILE}>"),
    Workload("Block-fp8 linear", rf"linear_tiled<Fp8, true, {_LARGE_TILE}>"),
    Workload("Attention, heads of 128", r"attention_tiled<Bf16, Bf16, HeadShape<128, 128>>"),
    Workload("Attention, MLA's heads of 192 and 128", r"attention_tiled<Bf16, Bf16, HeadShape<192, 128>>"),
    Workload("MXFP4 experts", rf"moe_tiled<Fp4, false, {_LARGE_TILE}>"),
    Workload("Block-fp8 experts", rf"moe_tiled<Fp8, true, {_LARGE_TILE}>"),
)
