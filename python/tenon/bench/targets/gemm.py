"""Linear layers in bf16."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon.bench._aiter import aiter
from tenon.bench.check import check_rows
from tenon.bench.target import Call, Peer, Setup, Target, Work, randn


class Product(NamedTuple):
    """x [m, k] times weight [n, k] transposed."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k}"

    def work(self) -> Work:
        m, n, k = self
        return Work(2 * (m + n) * k, 2 * m * n, 2 * m * n * k)

    def aligned(self) -> "Product":
        """Return the nearest shape whose M is a multiple of 16, and whose N and K are multiples of 128."""
        steps = (16, 128, 128)
        return Product(*(max(round(size / step), 1) * step for size, step in zip(self, steps, strict=True)))


def _draw(operator: Callable[[Tensor, Tensor], Tensor], shape: Product, device: torch.device) -> Call:
    x, weight = randn(device, shape.m, shape.k), randn(device, shape.n, shape.k)
    return Call(lambda: operator(x, weight), lambda out: check_rows("out", out, reference.linear(x, weight)))


def _aiter(x: Tensor, weight: Tensor) -> Tensor:
    out: Tensor = aiter("tuned_gemm").tgemm.mm(x, weight)
    return out


def _products(rows: list[int], weights: list[tuple[int, int]]) -> list[Product]:
    return [Product(m, n, k) for n, k in weights for m in rows]


def unaligned(m: int, n: int, k: int) -> list[Product]:
    """Move one size at a time: to an odd number, and to one whose rows are still aligned to 16 bytes."""
    return [
        *(Product(size, n, k) for size in (m - 3, m + 1)),
        *(Product(m, size, k) for size in (n - 1, n + 8)),
        *(Product(m, n, size) for size in (k - 1, k + 8)),
    ]


_TENON = functools.partial(_draw, tenon.linear)
_PYTORCH = functools.partial(_draw, torch.nn.functional.linear)
VENDOR_BLAS = "hipBLAS" if torch.version.hip else "cuBLAS"
_CUBLAS = Peer(VENDOR_BLAS, _PYTORCH)
EAGER = Peer("PyTorch eager", _PYTORCH)
_ALIGNED = Peer("Tenon, aligned shape", _TENON, shape=Product.aligned)

CLIFF_FLOOR = 0.8  # At most 25% slower
GPU_WEIGHTS = [(7168, 2048), (2112, 7168), (24576, 1536), (7168, 16384)]
CPU_WEIGHTS = [(7168, 2048), (2112, 7168)]

TARGETS = [
    Target(
        "linear-decode",
        "bf16 linear, M x N x K",
        _TENON,
        gpu=Setup(_products([1, 16], GPU_WEIGHTS), _CUBLAS),
        cpu=Setup(_products([1, 16], CPU_WEIGHTS), EAGER),
        floor=1.05,
        goal=1.2,
        aiter=functools.partial(_draw, _aiter),
    ),
    Target(
        "linear-prefill",
        "bf16 linear, M x N x K",
        _TENON,
        gpu=Setup(_products([4096], GPU_WEIGHTS), _CUBLAS),
        cpu=Setup(_products([256], [(1536, 576), (576, 1536)]), EAGER),
        floor=0.95,
        goal=1.05,
        aiter=functools.partial(_draw, _aiter),
    ),
    Target(
        "linear-cliffs",
        "unaligned M x N x K, per FLOP or byte",
        _TENON,
        gpu=Setup([*unaligned(16, 7168, 2048), *unaligned(4096, 7168, 2048)], _ALIGNED),
        cpu=Setup(unaligned(64, 1024, 512), _ALIGNED),
        floor=CLIFF_FLOOR,
        cliff=True,
    ),
]
