"""The whole expert layer after routing: sorting, quantising, both products and the weighted sum."""

import functools
import operator
import types
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import Experts, PackedWeight, Quantized, reference
from tenon._testing.call import Call
from tenon._testing.gemm import scaled_linear_call
from tenon._testing.models import (
    DEEPSEEK_V3,
    GPT_OSS_20B,
    KIMI_K3,
    MIXTRAL,
    QWEN3_5_35B,
    QWEN3_30B,
    Model,
    Moe,
)
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, check_rows, sample
from tenon.bench.draw import log_uniform, own_fp8
from tenon.bench.target import Cases, Grid, Peer, Ratios, Reading, Run, Setup, Target, Work
from tenon.bench.targets.moe_inputs import Routed, Scheme

_DEEPSEEK, _KIMI = DEEPSEEK_V3.rank(8), KIMI_K3.rank(8)
_PADDED_GPT_OSS = GPT_OSS_20B._replace(moe=GPT_OSS_20B.moe._replace(hidden=3072, inner=3072))
_SMALL = Model("top 4 of 32, 1024 x 256", moe=Moe(32, 4, 1024, 256))
_TINY = Model("top 2 of 8", moe=Moe(8, 2, 256, 128))

_FORMATS = {"none": "bf16", "block": "block fp8", "mxfp4-packed": "MXFP4"}
_MARLIN_BLOCKS_PER_SM = 4

_Stage = tuple[Quantized, Quantized, Tensor]
"""The rows, the weights and the output of a masked product."""


class Masked(NamedTuple):
    """DeepGEMM's share of a layer: two masked products, on rows already gathered and quantised."""

    layer: Routed

    def work(self) -> Work:
        return self.layer.work()

    def build(self) -> Call:
        _, _, ids, w1, w2 = _operands(self.layer.build())
        counts = ids.flatten().bincount(minlength=len(w1.weight)).int()
        stages = [_stage(w, -(-int(counts.max()) // 128) * 128) for w in (w1, w2)]
        return Call(_masked_products, stages, counts, -(-ids.numel() // len(counts)))

    def judge(self, call: Call, thorough: bool) -> Check:
        def check(outputs: list[Tensor], slack: float) -> None:
            active = call["counts"].nonzero().flatten().tolist()
            for (rows, weight, _), out in zip(call["stages"], outputs, strict=True):
                for e in (active[i] for i in sample(len(active))):
                    live = slice(int(call["counts"][e]))
                    x = Quantized(rows.codes[e, live], rows.scales[e, live])
                    expected = reference.scaled_linear(x, Quantized(weight.codes[e], weight.scales[e]))
                    check_rows(f"expert {e}", out[e, live], expected)

        return check


def _stage(matrices: Experts, capacity: int) -> _Stage:
    """Each expert has `capacity` rows, with their scales by column."""
    weight, scales, _ = matrices
    assert scales is not None
    experts, n, k = weight.shape
    codes = scaled_linear_call(own_fp8, 1, experts * capacity, k)["weight"].codes.view(experts, capacity, k)
    rows = Quantized(codes, torch.empty(experts, k // 128, capacity).uniform_(0.5, 2).mT)
    return rows, Quantized(weight, scales), torch.empty(experts, capacity, n, dtype=torch.bfloat16)


def _masked_products(stages: list[_Stage], counts: Tensor, typical: int) -> list[Tensor]:
    for rows, weight, out in stages:
        peers.deep_gemm().masked_product(tuple(rows), tuple(weight), out, counts, typical)
    return [out for _, _, out in stages]


def _operands(call: Call) -> tuple[Tensor, Tensor, Tensor, Experts, Experts]:
    return call["x"], call["weights"], call["ids"], call["w1"], call["w2"]


def _grouped_mm(call: Call) -> Run:
    """On Hopper the grouped product takes bf16 and int32 ends of groups, and never waits for the host."""
    (x, weights, ids), w1, w2 = _operands(call)[:3], _in_bf16(call["w1"]), _in_bf16(call["w2"])
    experts = torch.arange(len(w1.weight), dtype=ids.dtype, device=x.device)
    pairs = torch.arange(ids.numel(), device=x.device)

    def run() -> Tensor:
        sorted_ids, order = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
        rows = x.index_select(0, order // ids.shape[1])
        gate, up = torch._grouped_mm(rows, w1.weight.mT, ends).chunk(2, -1)
        y = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w2.weight.mT, ends)
        places = torch.empty_like(order).scatter_(0, order, pairs)
        by_token = y.index_select(0, places).unflatten(0, ids.shape)
        return torch.bmm(weights.to(y.dtype).unsqueeze(1), by_token).squeeze(1)

    return run


def _in_bf16(matrices: Experts | PackedWeight) -> Experts:
    if isinstance(matrices, PackedWeight):
        return Experts(reference.unpack_weight(matrices).bfloat16())
    codes, scales, _ = matrices
    if scales is None:
        return matrices
    return Experts(reference.dequantize(Quantized(codes, scales)).bfloat16())


def _triton(call: Call) -> Run:
    x, weights, ids, w1, w2 = _operands(call)
    layer = functools.partial(peers.triton_experts(), x, w1.weight, w2.weight, weights, ids)
    if call["scheme"] == "none":
        return layer
    return functools.partial(
        layer, use_fp8_w8a8=True, w1_scale=w1.scales, w2_scale=w2.scales, block_shape=[128, 128]
    )


def _marlin(call: Call) -> Run:
    """The sum over a token's experts is vLLM's own kernel, as in its engine."""
    x, weights, ids, *matrices = _operands(call)
    marlin, moe_sum = peers.marlin(), peers.vllm_ops().moe_sum
    w1, w2, scales1, scales2, _, _ = _repacked(*matrices)

    def add_up(parts: Tensor, out: Tensor, *_: object) -> Tensor:
        moe_sum(parts, out)
        return out

    return functools.partial(
        marlin.experts,
        *(x, w1, w2, None, None, scales1, scales2, weights, ids, marlin.types.float4_e2m1f.id),
        moe_sum=add_up,
        workspace=marlin.utils.marlin_make_workspace_new(x.device, _MARLIN_BLOCKS_PER_SM),
    )


@functools.lru_cache(maxsize=1)
def _repacked(*matrices: PackedWeight) -> Any:
    (w1, scales1), (w2, scales2) = map(_as_stored, matrices)
    layer = types.SimpleNamespace(params_dtype=torch.bfloat16)
    return peers.marlin().repack_experts(layer, w1, w2, scales1, scales2, None, None)


def _as_stored(weight: PackedWeight) -> list[Tensor]:
    """Return MXFP4 codes and scales as a checkpoint has them. Quantising again changes no value."""
    scheme = tenon.Scheme(torch.float4_e2m1fn_x2, weight.group, "even")
    each = (weight.map(operator.itemgetter(e)) for e in range(len(weight.codes)))
    experts = [tenon.quantize(reference.unpack_weight(matrix).bfloat16(), scheme) for matrix in each]
    return [torch.stack([x.view(torch.uint8) for x in parts]) for parts in zip(*experts, strict=True)]


def _aiter(call: Call) -> Run:
    x, weights, ids, w1, w2 = _operands(call)
    return functools.partial(
        aiter("fused_moe").fused_moe,
        *(x, *_shuffled_for_aiter(w1, w2), weights, ids),
        quant_type=aiter().QuantType.per_1x128 if call["scheme"] == "block" else aiter().QuantType.No,
        w1_scale=w1.scales,
        w2_scale=w2.scales,
    )


@functools.lru_cache(maxsize=1)
def _shuffled_for_aiter(*matrices: Experts) -> list[Tensor]:
    return [aiter("ops.shuffle").shuffle_weight(w.weight) for w in matrices]


def _shapes(scheme: Scheme, models: list[Model], counts: list[int], skewed: bool = False) -> list[Routed]:
    return [Routed(model, tokens, scheme, skewed) for model in models for tokens in counts]


def _cases(schemes: list[Scheme], models: list[Model], tokens: list[int], peer: Peer) -> Cases:
    def draw_shape(random: Random) -> Routed:
        return Routed(random.choice(models), log_uniform(random, 1, max(tokens)), random.choice(schemes))

    fixed = [shape for scheme in schemes for shape in _shapes(scheme, models, tokens)]
    return Cases(fixed, draw_shape, [peer])


def _label(shape: Routed) -> str:
    return f"{shape.model.name}, {_FORMATS[shape.scheme]}, {shape.tokens}"


_DEEP_GEMM = Peer("DeepGEMM, 2 GEMMs", library=peers.deep_gemm, shape=Masked, compiles=True)
_GROUPED_MM = Peer("torch._grouped_mm", _grouped_mm, shape=lambda shape: shape._replace(scheme="none"))
_ACTIVE_WEIGHTS = Reading("reading the weights", Routed.weight_bytes)
_UNIFORM = Peer("Tenon, uniform routing", shape=lambda shape: shape._replace(skewed=False))
_AITER = Peer("AITER", _aiter)

TARGETS = [
    Target(
        "moe-bf16",
        "the whole layer in bf16, by model and tokens",
        gpu=Setup(_shapes("none", [QWEN3_30B, _DEEPSEEK, MIXTRAL.rank(2)], [8, 128, 4096]), _GROUPED_MM),
        cpu=Setup(_shapes("none", [_SMALL], [4, 64]), _GROUPED_MM),
        floor=1.35,
        goal=1.8,
        aiter=_AITER,
    ),
    Target(
        "moe-block-decode",
        "the whole layer in block fp8, by model and tokens",
        gpu=Setup(_shapes("block", [QWEN3_30B, _DEEPSEEK], [8, 128]), _DEEP_GEMM),
        cpu=Setup(_shapes("block", [_SMALL], [4]), _GROUPED_MM),
        floor=1.0,
        goal=1.35,
        aiter=_AITER,
    ),
    Target(
        "moe-block-prefill",
        "block fp8, by model and tokens, bf16's ceiling",
        gpu=Setup(_shapes("block", [QWEN3_30B, _DEEPSEEK], [4096]), _DEEP_GEMM),
        cpu=Setup(_shapes("block", [_SMALL], [128]), _GROUPED_MM),
        floor=0.65,
        goal=1.0,
        aiter=_AITER,
    ),
    Target(
        "moe-skewed",
        "block fp8, the nth expert as popular as n ** -1.5",
        gpu=Setup(_shapes("block", [QWEN3_30B, _DEEPSEEK], [128, 4096], skewed=True), _UNIFORM),
        cpu=Setup(_shapes("block", [_SMALL], [64], skewed=True), _UNIFORM),
        floor=None,
        aiter=_AITER,
    ),
    Target(
        "moe-mxfp4",
        "shuffled MXFP4 weights and SiTU, by model and tokens",
        gpu=Setup(_shapes("mxfp4", [_KIMI], [8, 32]), _ACTIVE_WEIGHTS),
        cpu=Setup(_shapes("mxfp4", [_SMALL], [4]), _ACTIVE_WEIGHTS),
        floor=0.65,
        goal=0.9,
    ),
]

_TOKENS = [1, 8, 32, 128, 512, 4096]
# In block fp8 it may quantise x and h with powers of two for scales. Every code then rounds afresh, for 7%.
_TRITON = Peer("vLLM's Triton", _triton, peers.triton_experts, compiles=True, slack=3)
_MARLIN = Peer("Marlin", _marlin, peers.marlin, compiles=True, slack=2)
_DEQUANTIZED = Peer("torch._grouped_mm, bf16", _grouped_mm, slack=3)  # It does not quantise x and h.
_grid = functools.partial(
    Grid, description="the whole layer, by model, format and tokens", label=_label, copies=False
)

GRIDS = [
    _grid(
        "moe-grid",
        gpu=_cases(["none", "block"], [QWEN3_30B, QWEN3_5_35B, _DEEPSEEK], _TOKENS, _TRITON),
        cpu=_cases(["none", "block"], [_TINY], [1, 32], _DEQUANTIZED),
        floor=Ratios(1.15, 1.0),
        goal=Ratios(1.35, 1.05),
    ),
    _grid(
        "moe-w4-grid",
        gpu=_cases(["mxfp4-packed"], [_KIMI, _PADDED_GPT_OSS], _TOKENS, _MARLIN),
        cpu=_cases(["mxfp4-packed"], [_TINY], [1, 4, 16, 32], _DEQUANTIZED),
        floor=Ratios(1.35, 1.05),
        goal=Ratios(1.8, 1.2),
    ),
]
