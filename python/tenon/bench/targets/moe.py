"""The whole expert layer after routing: sorting, quantising, both products and the weighted sum."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import tenon
from tenon import Quantized, reference
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import check_rows, sample
from tenon.bench.experts import (
    DEEPSEEK,
    KIMI,
    QWEN,
    Inputs,
    Model,
    Routed,
    Scheme,
    apply,
    check_experts,
    draw_inputs,
    draw_matrices,
    shared_matrices,
)
from tenon.bench.target import Call, Peer, Reading, Setup, Target

_MIXTRAL = Model("Mixtral TP2", 8, 2, 4096, 7168)
_SMALL = Model("top 4 of 32, 1024 x 256", 32, 4, 1024, 256)


def _tenon(shape: Routed, device: torch.device) -> Call:
    inputs = draw_inputs(shape, device)
    return Call(
        lambda: apply(tenon.moe, shape.scheme, inputs), lambda out: check_experts(out, shape.scheme, inputs)
    )


def bind_grouped_mm(inputs: Inputs) -> Callable[[], Tensor]:
    """On Hopper the grouped product takes bf16 and int32 ends of groups, and never waits for the host."""
    x, weights, ids, w1, w2 = inputs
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


def _grouped_mm(shape: Routed, device: torch.device) -> Call:
    inputs = draw_inputs(shape, device)
    return Call(bind_grouped_mm(inputs), lambda out: check_experts(out, "none", inputs))


def _deep_gemm(shape: Routed, device: torch.device) -> Call:
    """Two masked products alone, each on rows that are already gathered and quantised."""
    product = peers.deep_gemm().masked_product
    inputs = draw_inputs(shape, device)
    counts = inputs.ids.flatten().bincount(minlength=shape.model.experts).int()
    typical = -(-inputs.ids.numel() // shape.model.experts)
    stages = [_masked_operands(inputs, stage, -(-int(counts.max()) // 128) * 128) for stage in range(2)]

    def run() -> tuple[Tensor, ...]:
        for rows, weight, out in stages:
            product(tuple(rows), tuple(weight), out, counts, typical)
        return tuple(out for _, _, out in stages)

    def check(outputs: tuple[Tensor, ...]) -> None:
        active = counts.nonzero().flatten().tolist()
        for (rows, weight, _), out in zip(stages, outputs, strict=True):
            for e in (active[i] for i in sample(len(active))):
                live = slice(int(counts[e]))
                x = Quantized(rows.codes[e, live], rows.scales[e, live])
                expected = reference.scaled_linear(x, Quantized(weight.codes[e], weight.scales[e]))
                check_rows(f"expert {e}", out[e, live], expected)

    return Call(run, check)


def _masked_operands(inputs: Inputs, stage: int, capacity: int) -> tuple[Quantized, Quantized, Tensor]:
    """Return `capacity` rows for each expert, with their scales by column; the weights; and the output."""
    weight, scales, _ = (inputs.w1, inputs.w2)[stage]
    assert scales is not None
    experts, n, k = weight.shape
    codes = draw_matrices("block", weight.device, experts, capacity, k).weight
    row_scales = scales.new_empty(experts, k // 128, capacity).uniform_(0.5, 2).mT
    return Quantized(codes, row_scales), Quantized(weight, scales), inputs.x.new_empty(experts, capacity, n)


def _aiter(shape: Routed, device: torch.device) -> Call:
    x, weights, ids, w1, w2 = inputs = draw_inputs(shape, device)
    layer, matrices = aiter("fused_moe").fused_moe, _shuffled_for_aiter(shape.model, shape.scheme, device)
    quant_type = aiter().QuantType.per_1x128 if shape.scheme == "block" else aiter().QuantType.No
    return Call(
        lambda: layer(
            x, *matrices, weights, ids, quant_type=quant_type, w1_scale=w1.scales, w2_scale=w2.scales
        ),
        lambda out: check_experts(out, shape.scheme, inputs),
    )


@functools.lru_cache(maxsize=1)
def _shuffled_for_aiter(model: Model, scheme: Scheme, device: torch.device) -> list[Tensor]:
    return [aiter("ops.shuffle").shuffle_weight(w.weight) for w in shared_matrices(model, scheme, device)]


def _shapes(scheme: Scheme, models: list[Model], counts: list[int], skewed: bool = False) -> list[Routed]:
    return [Routed(model, tokens, scheme, skewed) for model in models for tokens in counts]


_DEEP_GEMM = Peer("DeepGEMM, 2 GEMMs", _deep_gemm, library=peers.deep_gemm, compiles=True)
_GROUPED_MM = Peer("torch._grouped_mm", _grouped_mm, shape=lambda shape: shape._replace(scheme="none"))
_ACTIVE_WEIGHTS = Reading("reading the weights", Routed.weight_bytes)
_UNIFORM = Peer("Tenon, uniform routing", _tenon, shape=lambda shape: shape._replace(skewed=False))

TARGETS = [
    Target(
        "moe-bf16",
        "the whole layer in bf16, by model and tokens",
        _tenon,
        gpu=Setup(_shapes("none", [QWEN, DEEPSEEK, _MIXTRAL], [8, 128, 4096]), _GROUPED_MM),
        cpu=Setup(_shapes("none", [_SMALL], [4, 64]), _GROUPED_MM),
        floor=1.35,
        goal=1.8,
        aiter=_aiter,
    ),
    Target(
        "moe-block-decode",
        "the whole layer in block fp8, by model and tokens",
        _tenon,
        gpu=Setup(_shapes("block", [QWEN, DEEPSEEK], [8, 128]), _DEEP_GEMM),
        cpu=Setup(_shapes("block", [_SMALL], [4]), _GROUPED_MM),
        floor=1.0,
        goal=1.35,
        aiter=_aiter,
    ),
    Target(
        "moe-block-prefill",
        "block fp8, by model and tokens, bf16's ceiling",
        _tenon,
        gpu=Setup(_shapes("block", [QWEN, DEEPSEEK], [4096]), _DEEP_GEMM),
        cpu=Setup(_shapes("block", [_SMALL], [128]), _GROUPED_MM),
        floor=0.65,
        goal=1.0,
        aiter=_aiter,
    ),
    Target(
        "moe-skewed",
        "block fp8, the nth expert as popular as n ** -1.5",
        _tenon,
        gpu=Setup(_shapes("block", [QWEN, DEEPSEEK], [128, 4096], skewed=True), _UNIFORM),
        cpu=Setup(_shapes("block", [_SMALL], [64], skewed=True), _UNIFORM),
        floor=None,
        aiter=_aiter,
    ),
    Target(
        "moe-mxfp4",
        "shuffled MXFP4 weights and SiTU, by model and tokens",
        _tenon,
        gpu=Setup(_shapes("mxfp4", [KIMI], [8, 32]), _ACTIVE_WEIGHTS),
        cpu=Setup(_shapes("mxfp4", [_SMALL], [4]), _ACTIVE_WEIGHTS),
        floor=0.65,
        goal=0.9,
    ),
]
