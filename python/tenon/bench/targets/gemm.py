"""Linear layers in bf16, fp8, int8, block fp8 and int4. The 8-bit contenders start from quantised inputs."""

import dataclasses
import functools
from random import Random
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import PackedWeight, Quantized, reference
from tenon._testing.call import Call
from tenon._testing.gemm import linear_call, scaled_linear_call
from tenon._testing.memory import normal
from tenon._testing.models import DEEPSEEK_V3, LLAMA_70B, QWEN3_8B, QWEN3_30B
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, judge_rows
from tenon.bench.draw import allocating, log_uniform, own_fp8
from tenon.bench.target import Cases, Grid, Peer, Ratios, Run, Setup, Target, Work, calling

Format = Literal["bf16", "int8", "fp8", "block", "w4"]
"""Codes have a scale for each token and channel, or in "block" for 1 x 128 of x and 128 x 128 of weight.

In "w4" x is bf16, and the weight symmetric int4 with a scale for each 128 of a row.
"""

_W4_GROUP = 128


class Product(NamedTuple):
    """x [m, k] times weight [n, k] transposed, into bf16. Unless it is `scaled`, all scales are 1."""

    m: int
    n: int
    k: int
    format: Format = "bf16"
    scaled: bool = True

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k}"

    def work(self) -> Work:
        m, n, k = self[:3]
        if self.format == "bf16":
            return Work(2 * (m + n) * k, 2 * m * n, 2 * m * n * k)
        if self.format == "w4":
            return Work(2 * m * k + n * (k // 2 + 2 * -(-k // _W4_GROUP)), 2 * m * n, 2 * m * n * k)
        rows, blocks = (-(-n // 128), -(-k // 128)) if self.format == "block" else (n, 1)
        return Work((m + n) * k + 4 * (m + rows) * blocks, 2 * m * n, 2 * m * n * k)

    def aligned(self) -> "Product":
        """Return the nearest shape whose M is a multiple of 16, and whose N and K are multiples of 128."""
        m, n, k = (max(round(x / step), 1) * step for x, step in ((self.m, 16), (self.n, 128), (self.k, 128)))
        return self._replace(m=m, n=n, k=k)

    def build(self) -> Call:
        m, n, k, format, scaled = self
        if format == "bf16":
            return allocating(linear_call(m, n, k))
        if format == "w4":
            return Call(tenon.packed_linear, normal((m, k)), _int4_weight(n, k))
        codes, scales = (
            torch.int8 if format == "int8" else own_fp8(),
            "block" if format == "block" else "rows",
        )
        call = allocating(scaled_linear_call(own_fp8, m, n, k, codes, scales))
        for name in () if scaled else ("x", "weight"):
            call[name].scales.fill_(1)
        if format != "block":
            return call
        # x's scales go by column, each aligned to 16 bytes, which DeepGEMM need not convert.
        columns = torch.empty(-(-k // 128), m + -m % 4).T[:m]
        return call.with_field("x.scales", columns.copy_(call["x"].scales))

    def judge(self, call: Call, thorough: bool) -> Check:
        return judge_rows(
            call, thorough, *(["x"] if self.format in ("bf16", "w4") else ["x.codes", "x.scales"])
        )


def _int4_weight(n: int, k: int) -> PackedWeight:
    scales = torch.empty(n, -(-k // _W4_GROUP)).uniform_(0.1, 0.4) * k**-0.5
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    return tenon.pack_weight(codes, scales.bfloat16(), format="int4", group=_W4_GROUP)


def _in_bf16(x: Tensor | Quantized | PackedWeight) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return (reference.dequantize(x) if isinstance(x, Quantized) else reference.unpack_weight(x)).bfloat16()


def _linear(call: Call) -> Run:
    """Quantised operands are widened to bf16 beforehand."""
    return functools.partial(torch.nn.functional.linear, _in_bf16(call["x"]), _in_bf16(call["weight"]))


def _as_gptq(weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Return int32 words [K/8, N] and scales [K/128, N], from which vLLM's kernels make their own layouts."""
    assert weight.scales is not None
    unscaled = reference.unpack_weight(weight._replace(scales=torch.ones_like(weight.scales)))
    codes = unscaled.add_(8).to(torch.uint8)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return words.T, weight.scales.transpose(0, 1).flatten(1)[:, : weight.n].contiguous()


def _marlin(call: Call) -> Run:
    x, weight, marlin = call["x"], call["weight"], peers.marlin()
    (words, scales), sizes = _as_gptq(weight), {"size_k": weight.k, "size_n": weight.n}
    return functools.partial(
        marlin.utils.apply_gptq_marlin_linear,
        input=x,
        weight=peers.vllm_ops().gptq_marlin_repack(words.contiguous(), **sizes, num_bits=4),
        weight_scale=marlin.utils.marlin_permute_scales(scales, **sizes, group_size=weight.group),
        weight_zp=words.new_empty(0),
        workspace=marlin.utils.marlin_make_workspace_new(x.device),
        wtype=marlin.types.uint4b8,
        output_size_per_partition=weight.n,
        input_size_per_partition=weight.k,
    )


def _machete(call: Call) -> Run:
    x, weight, ops, kind = call["x"], call["weight"], peers.vllm_ops(), peers.marlin().types.uint4b8
    words, scales = _as_gptq(weight)
    codes = ops.machete_prepack_B(words, x.dtype, kind, scales.dtype)
    return functools.partial(ops.machete_mm, x, codes, kind, b_group_scales=scales, b_group_size=weight.group)


def _cutlass(x: Quantized, weight: Quantized) -> Any:
    product = peers.vllm_ops().cutlass_scaled_mm
    return product(x.codes, weight.codes.T, x.scales, weight.scales, torch.bfloat16)


def _scaled_mm(x: Quantized, weight: Quantized) -> Tensor:
    scales = weight.scales.view(1, -1)
    return torch._scaled_mm(x.codes, weight.codes.T, x.scales, scales, out_dtype=torch.bfloat16)


def _cublas_block(x: Quantized, weight: Quantized) -> Tensor:
    return torch._scaled_mm(x.codes, weight.codes.T, x.scales, weight.scales.T, out_dtype=torch.bfloat16)


def _padded(shape: Product) -> Product:
    """For block scales, cuBLASLt wants M in fours and N in whole blocks."""
    return shape._replace(m=shape.m + -shape.m % 4, n=shape.n + -shape.n % 128)


def _deep_gemm(x: Quantized, weight: Quantized) -> Tensor:
    out = x.codes.new_empty((len(x.codes), len(weight.codes)), dtype=torch.bfloat16)
    peers.deep_gemm().product(tuple(x), tuple(weight), out)
    return out


def _aiter(format: Format, call: Call) -> Run:
    """fp8 with a scale for each channel is shuffled beforehand, as vLLM does it."""
    x, weight = call["x"], call["weight"]
    if format == "bf16":
        return functools.partial(aiter("tuned_gemm").tgemm.mm, x, weight)
    codes, product = weight.codes, aiter().gemm_a8w8_blockscale if format == "block" else aiter().gemm_a8w8
    if format == "fp8":
        codes, product = aiter("ops.shuffle").shuffle_weight(codes), aiter().gemm_a8w8_bpreshuffle
    scales = x.scales.contiguous(), weight.scales
    return functools.partial(product, x.codes, codes, *scales, dtype=torch.bfloat16)


_VENDOR = Peer("hipBLAS" if torch.version.hip else "cuBLAS", _linear)
_EAGER = Peer("PyTorch eager", _linear)
# On the CPU, PyTorch has no fp8 product with these scales.
_IN_BF16 = Peer("PyTorch eager, bf16", _linear, shape=lambda shape: shape._replace(format="bf16"))
_SCALED_MM = Peer("torch._scaled_mm", calling(_scaled_mm))
_CUBLAS_BLOCK = Peer("cuBLASLt, padded", calling(_cublas_block), shape=_padded)
_INT_MM = Peer(
    "torch._int_mm, unscaled",
    calling(lambda x, weight: torch._int_mm(x.codes, weight.codes.T)),
    shape=lambda shape: shape._replace(scaled=False),
)
_DEEP_GEMM = Peer("DeepGEMM", calling(_deep_gemm), peers.deep_gemm, compiles=True)
_CUTLASS = Peer("vLLM's CUTLASS", calling(_cutlass), peers.vllm_ops)
_MARLIN = Peer("Marlin", _marlin, peers.marlin)
_MACHETE = Peer("Machete", _machete, peers.marlin, takes=lambda shape: shape.n % 128 == 0)

_DESCRIPTIONS: dict[Format, str] = {
    "bf16": "bf16 linear, M x N x K",
    "int8": "int8, token x channel scales, M x N x K",
    "fp8": "fp8, token x channel scales, M x N x K",
    "block": "fp8, block scales, M x N x K",
    "w4": "int4 weights in groups of 128, M x N x K",
}
_WHOLE, _ONE_RANK = DEEPSEEK_V3.attention_weights(), DEEPSEEK_V3.rank(8).attention_weights()
_TARGET_WEIGHTS = [_ONE_RANK["o"], _WHOLE["qkv_a"], _WHOLE["q_b"], _WHOLE["o"]]
_GRID_WEIGHTS = [
    *QWEN3_8B.weights().values(),
    *LLAMA_70B.rank(8).weights().values(),
    *_ONE_RANK.values(),
    *QWEN3_30B.attention_weights().values(),
]


def _products(format: Format, rows: list[int], weights: list[tuple[int, int]]) -> list[Product]:
    return [Product(m, n, k, format) for n, k in weights for m in rows]


def _unaligned(format: Format, m: int, n: int, k: int) -> list[Product]:
    """Move one size at a time: to an odd number, and to one whose rows are still aligned to 16 bytes."""
    return [
        *(Product(size, n, k, format) for size in (m - 3, m + 1)),
        *(Product(m, size, k, format) for size in (n - 1, n + 8)),
        *(Product(m, n, size, format) for size in (k - 1, k + (8 if format == "bf16" else 16))),
    ]


def _target(format: Format, step: str, peer: Peer, floor: float, goal: float) -> Target:
    plain, extra = format == "bf16", _CUBLAS_BLOCK if format == "block" else None
    if step == "decode":
        rows, cpu = [1, 16], _products(format, [1, 16], _TARGET_WEIGHTS[: 2 if plain else 1])
    else:
        m, k = (256, 576) if plain else (128, 640)
        rows, cpu = [4096], _products(format, [m], [(1536, k), (k, 1536)])
    return Target(
        f"{'linear' if plain else format}-{step}",
        _DESCRIPTIONS[format] + ", bf16's ceiling" * (step == "prefill" and not plain),
        gpu=Setup(_products(format, rows, _TARGET_WEIGHTS), peer, extra),
        cpu=Setup(cpu, _EAGER if plain else peer if format == "int8" else _IN_BF16),
        floor=floor,
        goal=goal,
        aiter=Peer("AITER", functools.partial(_aiter, format)),
    )


def _cliffs(name: str, description: str, cpu: Product, unusual: list[Product]) -> Target:
    aligned = Peer("Tenon, aligned shape", shape=Product.aligned)
    gpu = [shape for m in (16, 4096) for shape in _unaligned(cpu.format, m, *_ONE_RANK["o"])]
    return Target(
        name,
        f"{description} M x N x K, per FLOP or byte",
        gpu=Setup(gpu + unusual, aligned),
        cpu=Setup(_unaligned(cpu.format, *cpu[:3]), aligned),
        floor=0.8,  # At most 25% slower
        cliff=True,
    )


def _grid(format: Format, gpu_peers: list[Peer], floor: Ratios, goal: Ratios) -> Grid:
    def draw_shape(rows: int, least: int, most: int, random: Random) -> Product:
        m = log_uniform(random, 1, rows)
        return Product(m, 128 * random.randint(least, most), 128 * random.randint(least, most), format)

    gpu = _products(format, [1, 4, 16, 32, 64, 128, 256, 512, 2048, 8192], _GRID_WEIGHTS)
    if format == "block":
        gpu.append(Product(4096, *_ONE_RANK["q_b"], format))
    cpu = _products(format, [1, 48], [(768, 512), (384 if format == "w4" else 320, 1024)])
    eager = _EAGER if format == "bf16" else Peer("PyTorch eager, bf16", _linear)
    return Grid(
        f"{format}-grid",
        _DESCRIPTIONS[format],
        gpu=Cases(gpu, functools.partial(draw_shape, 4096, 8, 128), gpu_peers),
        cpu=Cases(cpu, functools.partial(draw_shape, 64, 1, 8), [eager]),
        floor=floor,
        goal=goal,
    )


_UNUSUAL = _products("block", [1, 17, 383, 600, 4097], [(7168, 5120), (5120, 17408)])

TARGETS = [
    _target("bf16", "decode", _VENDOR, floor=1.05, goal=1.2),
    _target("bf16", "prefill", _VENDOR, floor=0.95, goal=1.05),
    _cliffs("linear-cliffs", "unaligned", Product(64, 1024, 512), []),
    _target("fp8", "decode", _SCALED_MM, floor=1.4, goal=1.7),
    _target("fp8", "prefill", _SCALED_MM, floor=0.97, goal=1.1),
    _target("int8", "prefill", _INT_MM, floor=1.5, goal=2.0),
    _target("block", "decode", _DEEP_GEMM, floor=1.1, goal=1.3),
    _target("block", "prefill", _DEEP_GEMM, floor=0.88, goal=1.05),
    _cliffs("block-cliffs", "unaligned and unusual", Product(32, 512, 512, "block"), _UNUSUAL),
]

GRIDS = [
    # PyTorch lets the vendor's library add the parts of a split K in bf16.
    _grid("bf16", [dataclasses.replace(_VENDOR, slack=2)], Ratios(1.05, 0.92), Ratios(1.2, 1.0)),
    # In fp8, CUTLASS sums all of K in the matrix instruction's accumulators, which keep about 14 bits.
    _grid("fp8", [dataclasses.replace(_CUTLASS, slack=4)], Ratios(1.15, 0.88), Ratios(1.3, 1.0)),
    _grid("int8", [_CUTLASS], Ratios(1.25, 0.93), Ratios(1.4, 1.0)),
    _grid("block", [_DEEP_GEMM], Ratios(1.05, 0.9), Ratios(1.25, 1.0)),
    _grid("w4", [_MARLIN, _MACHETE], Ratios(1.25, 0.93), Ratios(1.6, 1.1)),
]
