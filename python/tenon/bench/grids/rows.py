"""The operators that take a token at a time: routing, and add + RMSNorm in place."""

import functools
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon.bench import peers
from tenon.bench.check import TOLERANCE, check_finite, check_rows
from tenon.bench.grids.grid import Cases, Check, Grid, Ratios, Rival, Run, log_uniform, sampled_rows, sliced
from tenon.bench.target import Work, randn
from tenon.bench.targets import norm, routing
from tenon.bench.targets.routing import GROUPS, KEPT_GROUPS, SCALE, TOP_K, Choice, check_choice

_ADD_NORM, _GROUPED, _SOFTMAX = "add + RMSNorm", "sigmoid top 8 in groups", "softmax top 8"
_VLLM_SIGMOID = 1


class Rows(NamedTuple):
    operator: str
    tokens: int
    width: int

    def __str__(self) -> str:
        return f"{self.operator}, {self.tokens} x {self.width}"

    def work(self) -> Work:
        if self.operator == _ADD_NORM:
            return norm.Rows(self.tokens, self.width).work()
        return Work(4 * self.tokens * self.width, 8 * self.tokens * TOP_K)


class AddNorm(NamedTuple):
    x: Tensor
    residual: Tensor
    weight: Tensor

    def bind(self) -> Run:
        return functools.partial(tenon.add_rms_norm, *self, norm.EPS, out=self.x, residual_out=self.residual)

    def bind_vllm(self) -> Run:
        add_norm = peers.vllm_ops().fused_add_rms_norm

        def run() -> tuple[Tensor, Tensor]:
            add_norm(*self, norm.EPS)
            return self.x, self.residual

        return run

    def bind_eager(self) -> Run:
        return functools.partial(norm.eager, *self, norm.EPS)

    def judge(self) -> Check:
        rows = sampled_rows(len(self.x))
        expected = reference.add_rms_norm(self.x[rows], self.residual[rows], self.weight, norm.EPS)

        def check(outputs: tuple[Tensor, Tensor], slack: float) -> None:
            for name, got, right in zip(("out", "residual_out"), outputs, expected, strict=True):
                check_finite(got)
                check_rows(name, got[rows], right, slack * TOLERANCE)

        return check


class GroupedRouting(NamedTuple):
    """DeepSeek-V3's."""

    logits: Tensor
    bias: Tensor

    def bind(self) -> Run:
        return functools.partial(routing.route_deepseek, tenon.route, *self)

    def bind_vllm(self) -> Run:
        arguments = self.logits, GROUPS, KEPT_GROUPS, TOP_K, True, SCALE, self.bias, _VLLM_SIGMOID
        return functools.partial(peers.vllm_ops().grouped_topk, *arguments)

    def bind_eager(self) -> Run:
        return functools.partial(routing.deepseek_formula, *self)

    def judge(self) -> Check:
        rows = sampled_rows(len(self.logits))
        return _check_routing(rows, routing.route_deepseek(reference.route, self.logits[rows], self.bias))


class SoftmaxRouting(NamedTuple):
    """Qwen3's."""

    logits: Tensor

    def bind(self) -> Run:
        return functools.partial(tenon.route, self.logits, TOP_K, renormalize=True)

    def bind_vllm(self) -> Run:
        topk_softmax, sizes = peers.vllm_ops().topk_softmax, (len(self.logits), TOP_K)

        def run() -> Choice:
            weights = self.logits.new_empty(sizes)
            ids, source_rows = (self.logits.new_empty(sizes, dtype=torch.int32) for _ in range(2))
            topk_softmax(weights, ids, source_rows, self.logits, renormalize=True)
            return weights, ids

        return run

    def bind_eager(self) -> Run:
        def run() -> Choice:
            best, ids = self.logits.topk(TOP_K)
            return best.softmax(-1), ids

        return run

    def judge(self) -> Check:
        rows = sampled_rows(len(self.logits))
        return _check_routing(rows, reference.route(self.logits[rows], TOP_K, renormalize=True))


Inputs = AddNorm | GroupedRouting | SoftmaxRouting


def _check_routing(rows: slice, expected: Choice) -> Check:
    return lambda got, _: check_choice((got[0][rows], got[1][rows]), expected)


def _draw(shape: Rows, count: int, device: torch.device) -> list[Inputs]:
    operator, tokens, width = shape
    if operator == _ADD_NORM:
        normal = functools.partial(randn, device)
        xs, residuals = (sliced(normal, count, tokens, width) for _ in range(2))
        return list(map(AddNorm, xs, residuals, sliced(normal, count, width)))
    logits = sliced(lambda *sizes: torch.randn(sizes, device=device), count, tokens, width)
    if operator == _SOFTMAX:
        return list(map(SoftmaxRouting, logits))
    return list(map(GroupedRouting, logits, 0.1 * torch.randn(count, width, device=device)))


def _cases(widths: list[int], tokens: list[int], peer: Rival[Inputs]) -> Cases[Rows, Inputs]:
    kinds = [(_GROUPED, routing.EXPERTS), (_SOFTMAX, 128), *((_ADD_NORM, width) for width in widths)]

    def draw_shape(random: Random) -> Rows:
        operator, width = random.choice(kinds)
        if operator == _ADD_NORM:
            width = 128 * random.randint(8, 64)
        return Rows(operator, log_uniform(random, 8, max(tokens)), width)

    return Cases(
        [Rows(operator, count, width) for operator, width in kinds for count in tokens], draw_shape, [peer]
    )


_VLLM = Rival[Inputs]("vLLM's kernels", lambda inputs: inputs.bind_vllm(), peers.vllm_ops)
_EAGER = Rival[Inputs]("PyTorch eager", lambda inputs: inputs.bind_eager())

GRIDS = [
    Grid(
        "row-grid",
        "routing and add + RMSNorm, tokens x width",
        _draw,
        gpu=_cases([2048, 4096, 7168], [8, 32, 128, 512, 4096], _VLLM),
        cpu=_cases([1024], [8, 64], _EAGER),
        floor=Ratios(1.2, 0.97),
        goal=Ratios(1.4, 1.0),
        in_place=True,
    )
]
