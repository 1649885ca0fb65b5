"""The whole expert layer after routing, with SiLU: in bf16 and block fp8, and with MXFP4 weights."""

import functools
import itertools
import types
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import Experts, Quantized, reference
from tenon.bench import experts, peers
from tenon.bench.experts import DEEPSEEK, KIMI, QWEN, Model, Routed, Scheme
from tenon.bench.grids.grid import Cases, Check, Grid, Ratios, Rival, Run, log_uniform
from tenon.bench.target import Work
from tenon.bench.targets.moe import bind_grouped_mm

_QWEN_NEXT = Model("Qwen3.5-35B", 256, 8, 2048, 512)
_GPT_OSS = Model("gpt-oss-20b", 32, 4, 3072, 3072)  # Both sizes are padded from 2880.
_SMALL = Model("top 2 of 8", 8, 2, 256, 128)

_FORMATS = {"none": "bf16", "block": "block fp8", "mxfp4-plain": "MXFP4"}
_MARLIN_BLOCKS_PER_SM = 4


class Layer(NamedTuple):
    routed: Routed

    def __str__(self) -> str:
        return f"{self.routed.model.name}, {_FORMATS[self.routed.scheme]}, {self.routed.tokens}"

    def work(self) -> Work:
        return self.routed.work()


class Inputs(NamedTuple):
    shape: Routed
    arguments: experts.Inputs

    def bind(self) -> Run:
        return functools.partial(experts.apply, tenon.moe, self.shape.scheme, self.arguments)

    def judge(self) -> Check:
        return experts.judge_experts(self.shape.scheme, self.arguments)


def _draw(shape: Layer, count: int, device: torch.device) -> list[Inputs]:
    return [Inputs(shape.routed, experts.draw_inputs(shape.routed, device)) for _ in range(count)]


def _triton(inputs: Inputs) -> Run:
    x, weights, ids, w1, w2 = inputs.arguments
    layer = functools.partial(peers.triton_experts(), x, w1.weight, w2.weight, weights, ids)
    if inputs.shape.scheme == "none":
        return layer
    return functools.partial(
        layer, use_fp8_w8a8=True, w1_scale=w1.scales, w2_scale=w2.scales, block_shape=[128, 128]
    )


def _marlin(inputs: Inputs) -> Run:
    """The sum over a token's experts is vLLM's own kernel, as in its engine."""
    x, weights, ids, _, _ = inputs.arguments
    marlin, moe_sum = peers.marlin(), peers.vllm_ops().moe_sum
    w1, w2, scales1, scales2, _, _ = _repacked(inputs.arguments.w1, inputs.arguments.w2)

    def add_up(parts: Tensor, out: Tensor, *_: object) -> Tensor:
        moe_sum(parts, out)
        return out

    return functools.partial(
        marlin.experts,
        *(x, w1, w2, None, None, scales1, scales2, weights, ids, marlin.fp4),
        moe_sum=add_up,
        workspace=marlin.make_workspace(x.device, _MARLIN_BLOCKS_PER_SM),
    )


@functools.lru_cache(maxsize=1)
def _repacked(w1: Experts, w2: Experts) -> Any:
    layer = types.SimpleNamespace(params_dtype=torch.bfloat16)
    return peers.marlin().repack(layer, w1.weight, w2.weight, w1.scales, w2.scales, None, None)


def _grouped_mm(inputs: Inputs) -> Run:
    x, weights, ids, w1, w2 = inputs.arguments
    return bind_grouped_mm(experts.Inputs(x, weights, ids, _in_bf16(w1), _in_bf16(w2)))


def _in_bf16(matrices: Experts) -> Experts:
    codes, scales, _ = matrices
    if scales is None:
        return matrices
    if codes.dtype == torch.uint8:
        codes, scales = codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    return Experts(reference.dequantize(Quantized(codes, scales)).bfloat16())


def _cases(
    schemes: list[Scheme], models: list[Model], tokens: list[int], peer: Rival[Inputs]
) -> Cases[Layer, Inputs]:
    def draw_shape(random: Random) -> Layer:
        return Layer(
            Routed(random.choice(models), log_uniform(random, 1, max(tokens)), random.choice(schemes))
        )

    sizes = itertools.product(schemes, models, tokens)
    return Cases([Layer(Routed(model, count, scheme)) for scheme, model, count in sizes], draw_shape, [peer])


_TOKENS = [1, 8, 32, 128, 512, 4096]
# In block fp8 it may quantise x and h with powers of two for scales. Every code then rounds afresh, for 7%.
_TRITON = Rival("vLLM's Triton", _triton, peers.triton_experts, compiles=True, slack=3)
_MARLIN = Rival("Marlin", _marlin, peers.marlin, compiles=True, slack=2)
_GROUPED_MM = Rival("torch._grouped_mm, bf16", _grouped_mm, slack=3)  # It does not quantise x and h.

GRIDS = [
    Grid(
        "moe-grid",
        "the whole layer, by model, format and tokens",
        _draw,
        gpu=_cases(["none", "block"], [QWEN, _QWEN_NEXT, DEEPSEEK], _TOKENS, _TRITON),
        cpu=_cases(["none", "block"], [_SMALL], [1, 32], _GROUPED_MM),
        floor=Ratios(1.15, 1.0),
        goal=Ratios(1.35, 1.05),
    ),
    Grid(
        "moe-w4-grid",
        "the whole layer, by model, format and tokens",
        _draw,
        gpu=_cases(["mxfp4-plain"], [KIMI, _GPT_OSS], _TOKENS, _MARLIN),
        cpu=_cases(["mxfp4-plain"], [_SMALL], [1, 4, 16, 32], _GROUPED_MM),
        floor=Ratios(1.35, 1.05),
        goal=Ratios(1.8, 1.2),
    ),
]
