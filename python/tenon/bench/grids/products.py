"""Linear layers in bf16, fp8, int8 and block fp8. The 8-bit contenders start from quantised inputs."""

import functools
import itertools
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import Quantized, reference
from tenon.bench import peers
from tenon.bench.grids.grid import (
    Cases,
    Check,
    Grid,
    Ratios,
    Rival,
    Run,
    Sample,
    check_samples,
    log_uniform,
    sampled_rows,
    sliced,
)
from tenon.bench.target import randn
from tenon.bench.targets.gemm import VENDOR_BLAS, Product
from tenon.bench.targets.scaled_gemm import Format, ScaledProduct, bind_deep_gemm, draw_codes

_ROWS = [1, 4, 16, 32, 64, 128, 256, 512, 2048, 8192]
_WEIGHTS = [  # N x K
    *[(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)],  # Qwen3-8B: qkv, o, gate and up, down
    *[(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)],  # Llama-70B at TP8: the same
    *[
        (2112, 7168),
        (3072, 1536),
        (4096, 512),
        (7168, 2048),
    ],  # DeepSeek-V3 at TP8: q_a and kv_a, q_b, kv_b, o
    *[(5120, 2048), (2048, 4096)],  # Qwen3-30B: qkv, o
]
_GPU_SIZES = [(m, n, k) for (n, k), m in itertools.product(_WEIGHTS, _ROWS)]
_CPU_SIZES = [(m, n, k) for n, k in [(768, 512), (320, 1024)] for m in (1, 48)]


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor

    def bind(self) -> Run:
        return functools.partial(tenon.linear, self.x, self.weight)

    def judge(self) -> Check:
        rows = sampled_rows(len(self.x))
        return check_samples([Sample("out", rows, reference.linear(self.x[rows], self.weight))])


class ScaledOperands(NamedTuple):
    x: Quantized
    weight: Quantized

    def bind(self) -> Run:
        return functools.partial(tenon.scaled_linear, self.x, self.weight)

    def judge(self) -> Check:
        rows = sampled_rows(len(self.x.codes))
        x = Quantized(self.x.codes[rows], self.x.scales[rows])
        return check_samples([Sample("out", rows, reference.scaled_linear(x, self.weight))])


def _draw(shape: Product, count: int, device: torch.device) -> list[Operands]:
    normal = functools.partial(randn, device)
    return list(map(Operands, *(sliced(normal, count, rows, shape.k) for rows in (shape.m, shape.n))))


def _draw_scaled(shape: ScaledProduct, count: int, device: torch.device) -> list[ScaledOperands]:
    def scales(*sizes: int) -> Tensor:
        return torch.empty(sizes, device=device).uniform_(0.005, 0.02)

    codes = functools.partial(draw_codes, shape.format, device)
    (m, blocks), weight_sizes = shape.scale_shapes()
    if shape.format == "block":  # By column, each aligned to 16 bytes, which DeepGEMM need not convert
        x_scales = tuple(columns.T[:m] for columns in sliced(scales, count, blocks, m + -m % 4))
    else:
        x_scales = sliced(scales, count, m, 1)
    xs = map(Quantized, sliced(codes, count, m, shape.k), x_scales)
    weights = map(Quantized, sliced(codes, count, shape.n, shape.k), sliced(scales, count, *weight_sizes))
    return list(map(ScaledOperands, xs, weights))


def _pytorch(inputs: Operands) -> Run:
    return functools.partial(torch.nn.functional.linear, *inputs)


def _dequantized(inputs: ScaledOperands) -> Run:
    return _pytorch(Operands(*(reference.dequantize(operand).bfloat16() for operand in inputs)))


def _cutlass(inputs: ScaledOperands) -> Run:
    x, weight = inputs
    arguments = x.codes, weight.codes.T, x.scales, weight.scales, torch.bfloat16
    return functools.partial(peers.vllm_ops().cutlass_scaled_mm, *arguments)


def _gpu_sizes(random: Random) -> tuple[int, int, int]:
    return log_uniform(random, 1, 4096), 128 * random.randint(8, 128), 128 * random.randint(8, 128)


def _cpu_sizes(random: Random) -> tuple[int, int, int]:
    return log_uniform(random, 1, 64), 128 * random.randint(1, 8), 128 * random.randint(1, 8)


def _cases(
    shape: Callable[[int, int, int], Any],
    fixed: list[tuple[int, int, int]],
    draw_sizes: Callable[[Random], tuple[int, int, int]],
    peer: Rival[Any],
) -> Cases[Any, Any]:
    return Cases([shape(*sizes) for sizes in fixed], lambda random: shape(*draw_sizes(random)), [peer])


def _scaled(
    format: Format, description: str, peer: Rival[ScaledOperands], floor: Ratios, goal: Ratios
) -> Grid[ScaledProduct, ScaledOperands]:
    shape = functools.partial(ScaledProduct, format=format)
    fixed = [*_GPU_SIZES, (4096, 3072, 1536)] if format == "block" else _GPU_SIZES
    return Grid(
        f"{format}-grid",
        f"{description}, M x N x K",
        _draw_scaled,
        gpu=_cases(shape, fixed, _gpu_sizes, peer),
        cpu=_cases(shape, _CPU_SIZES, _cpu_sizes, Rival("PyTorch eager, bf16", _dequantized)),
        floor=floor,
        goal=goal,
    )


# In fp8 it sums all of K in the matrix instruction's accumulators, which keep about 14 bits.
_CUTLASS_FP8 = Rival("vLLM's CUTLASS", _cutlass, peers.vllm_ops, slack=4)
_CUTLASS_INT8 = Rival("vLLM's CUTLASS", _cutlass, peers.vllm_ops)
_DEEP_GEMM = Rival[ScaledOperands](
    "DeepGEMM", lambda inputs: bind_deep_gemm(*inputs), peers.deep_gemm, compiles=True
)

GRIDS: list[Grid[Any, Any]] = [
    Grid(
        "bf16-grid",
        "bf16 linear, M x N x K",
        _draw,
        # PyTorch lets it add the parts of a split K in bf16.
        gpu=_cases(Product, _GPU_SIZES, _gpu_sizes, Rival(VENDOR_BLAS, _pytorch, slack=2)),
        cpu=_cases(Product, _CPU_SIZES, _cpu_sizes, Rival("PyTorch eager", _pytorch)),
        floor=Ratios(1.05, 0.92),
        goal=Ratios(1.2, 1.0),
    ),
    _scaled("fp8", "fp8, token x channel scales", _CUTLASS_FP8, Ratios(1.15, 0.88), Ratios(1.3, 1.0)),
    _scaled("int8", "int8, token x channel scales", _CUTLASS_INT8, Ratios(1.25, 0.93), Ratios(1.4, 1.0)),
    _scaled("block", "fp8, block scales", _DEEP_GEMM, Ratios(1.05, 0.9), Ratios(1.25, 1.0)),
]
