"""Linear layers in int8 and fp8. Every contender starts from inputs that are already quantised."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import Quantized, reference
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import check_rows
from tenon.bench.target import Call, Peer, Setup, Target, Work, fp8_type, randn
from tenon.bench.targets import gemm

Format = Literal["int8", "fp8", "block"]
"""Scales for each token and each channel, or with "block" for 1 x 128 of x and 128 x 128 of the weight."""


class ScaledProduct(NamedTuple):
    """x [m, k] times weight [n, k] transposed, into bf16."""

    m: int
    n: int
    k: int
    format: Format

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k}"

    def scale_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        if self.format != "block":
            return (self.m, 1), (self.n, 1)
        blocks = -(-self.k // 128)
        return (self.m, blocks), (-(-self.n // 128), blocks)

    def work(self) -> Work:
        m, n, k, _ = self
        scales = sum(rows * columns for rows, columns in self.scale_shapes())
        return Work((m + n) * k + 4 * scales, 2 * m * n, 2 * m * n * k)

    def aligned(self) -> "ScaledProduct":
        return ScaledProduct(*gemm.Product(self.m, self.n, self.k).aligned(), self.format)


def draw_codes(format: Format, device: torch.device, *sizes: int) -> Tensor:
    """Draw normal values that span the format, as a quantiser's do."""
    fp8 = fp8_type(device)
    dtype, largest = (torch.int8, 127.0) if format == "int8" else (fp8, torch.finfo(fp8).max)
    return randn(device, *sizes).mul_(largest / 4).clamp_(-largest, largest).to(dtype)


def _operands(shape: ScaledProduct, device: torch.device) -> tuple[Quantized, Quantized]:
    (m, blocks), weight_shape = shape.scale_shapes()
    # The block scales of x are in the layout that DeepGEMM need not convert: columns aligned to 16 bytes.
    x_scales = (
        torch.empty(blocks, m + -m % 4, device=device).T[:m]
        if blocks > 1
        else torch.empty(m, 1, device=device)
    )
    weight_scales = torch.empty(weight_shape, device=device)
    return (
        Quantized(draw_codes(shape.format, device, shape.m, shape.k), x_scales.uniform_(0.005, 0.02)),
        Quantized(draw_codes(shape.format, device, shape.n, shape.k), weight_scales.uniform_(0.005, 0.02)),
    )


def _check(out: Tensor, x: Quantized, weight: Quantized) -> None:
    check_rows("out", out, reference.scaled_linear(x, weight))


def _tenon(shape: ScaledProduct, device: torch.device) -> Call:
    x, weight = _operands(shape, device)
    return Call(lambda: tenon.scaled_linear(x, weight), lambda out: _check(out, x, weight))


def _scaled_mm(shape: ScaledProduct, device: torch.device) -> Call:
    x, weight = _operands(shape, device)
    arguments = x.codes, weight.codes.T, x.scales, weight.scales.view(1, shape.n)
    return Call(
        lambda: torch._scaled_mm(*arguments, out_dtype=torch.bfloat16), lambda out: _check(out, x, weight)
    )


def _int_mm(shape: ScaledProduct, device: torch.device) -> Call:
    one = torch.ones(1, device=device)
    x, weight = (
        Quantized(draw_codes(shape.format, device, rows, shape.k), one) for rows in (shape.m, shape.n)
    )
    return Call(lambda: torch._int_mm(x.codes, weight.codes.T), lambda out: _check(out, x, weight))


def bind_deep_gemm(x: Quantized, weight: Quantized) -> Callable[[], Tensor]:
    product = peers.deep_gemm().product

    def run() -> Tensor:
        out = x.codes.new_empty((len(x.codes), len(weight.codes)), dtype=torch.bfloat16)
        product(tuple(x), tuple(weight), out)
        return out

    return run


def _deep_gemm(shape: ScaledProduct, device: torch.device) -> Call:
    x, weight = _operands(shape, device)
    return Call(bind_deep_gemm(x, weight), lambda out: _check(out, x, weight))


def _cublas_block(shape: ScaledProduct, device: torch.device) -> Call:
    """cuBLASLt wants M in fours, N in whole blocks, and both scales by column."""
    shape = shape._replace(m=shape.m + -shape.m % 4, n=shape.n + -shape.n % 128)
    x, weight = _operands(shape, device)
    arguments = x.codes, weight.codes.T, x.scales, weight.scales.T
    return Call(
        lambda: torch._scaled_mm(*arguments, out_dtype=torch.bfloat16), lambda out: _check(out, x, weight)
    )


def _aiter(shape: ScaledProduct, device: torch.device) -> Call:
    """fp8 with a scale for each channel is shuffled beforehand, as vLLM does it."""
    x, weight = _operands(shape, device)
    codes, product = (
        weight.codes,
        aiter().gemm_a8w8_blockscale if shape.format == "block" else aiter().gemm_a8w8,
    )
    if shape.format == "fp8":
        codes, product = aiter("ops.shuffle").shuffle_weight(codes), aiter().gemm_a8w8_bpreshuffle
    arguments = x.codes, codes, x.scales.contiguous(), weight.scales
    return Call(lambda: product(*arguments, dtype=torch.bfloat16), lambda out: _check(out, x, weight))


def _bf16(shape: ScaledProduct, device: torch.device) -> Call:
    return gemm.EAGER.draw(gemm.Product(shape.m, shape.n, shape.k), device)


def _products(format: Format, rows: list[int], weights: list[tuple[int, int]]) -> list[ScaledProduct]:
    return [ScaledProduct(m, n, k, format) for n, k in weights for m in rows]


_DEEP_GEMM = Peer("DeepGEMM", _deep_gemm, library=peers.deep_gemm, compiles=True)
_SCALED_MM = Peer("torch._scaled_mm", _scaled_mm)
_EXTRAS = {"block": Peer("cuBLASLt, padded", _cublas_block)}
_INT_MM = Peer("torch._int_mm, unscaled", _int_mm)
_BF16 = Peer("PyTorch eager, bf16", _bf16)  # On the CPU, PyTorch has no fp8 product with these scales.

_DESCRIPTIONS: dict[Format, str] = {
    "int8": "int8, token x channel scales",
    "fp8": "fp8, token x channel scales",
    "block": "fp8, block scales",
}


def _decode(format: Format, peer: Peer[ScaledProduct], floor: float, goal: float) -> Target[ScaledProduct]:
    return Target(
        f"{format}-decode",
        f"{_DESCRIPTIONS[format]}, M x N x K",
        _tenon,
        gpu=Setup(_products(format, [1, 16], gemm.GPU_WEIGHTS), peer, _EXTRAS.get(format)),
        cpu=Setup(_products(format, [1, 16], gemm.CPU_WEIGHTS[:1]), _BF16),
        floor=floor,
        goal=goal,
        aiter=_aiter,
    )


def _prefill(format: Format, peer: Peer[ScaledProduct], floor: float, goal: float) -> Target[ScaledProduct]:
    return Target(
        f"{format}-prefill",
        f"{_DESCRIPTIONS[format]}, M x N x K, bf16's ceiling",
        _tenon,
        gpu=Setup(_products(format, [4096], gemm.GPU_WEIGHTS), peer, _EXTRAS.get(format)),
        cpu=Setup(_products(format, [128], [(1536, 640), (640, 1536)]), peer if format == "int8" else _BF16),
        floor=floor,
        goal=goal,
        aiter=_aiter,
    )


def _unaligned(m: int, n: int, k: int) -> list[ScaledProduct]:
    """Like the 16-bit shapes, but a row of bytes needs 16 more columns to stay aligned."""
    shapes = gemm.unaligned(m, n, k)
    return [ScaledProduct(m, n, size + 8 * (size == k + 8), "block") for m, n, size in shapes]


_ALIGNED = Peer("Tenon, aligned shape", _tenon, shape=ScaledProduct.aligned)
_UNUSUAL = _products("block", [1, 17, 383, 600, 4097], [(7168, 5120), (5120, 17408)])

TARGETS = [
    _decode("fp8", _SCALED_MM, floor=1.4, goal=1.7),
    _prefill("fp8", _SCALED_MM, floor=0.97, goal=1.1),
    _prefill("int8", _INT_MM, floor=1.5, goal=2.0),
    _decode("block", _DEEP_GEMM, floor=1.1, goal=1.3),
    _prefill("block", _DEEP_GEMM, floor=0.88, goal=1.05),
    Target(
        "block-cliffs",
        "unaligned and unusual M x N x K, per FLOP or byte",
        _tenon,
        gpu=Setup([*_unaligned(16, 7168, 2048), *_unaligned(4096, 7168, 2048), *_UNUSUAL], _ALIGNED),
        cpu=Setup(_unaligned(32, 512, 512), _ALIGNED),
        floor=gemm.CLIFF_FLOOR,
        cliff=True,
    ),
]
