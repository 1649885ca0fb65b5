"""Residual add + RMSNorm."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon._testing.models import DEEPSEEK_V3
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, Sample, check_samples, sampled_rows
from tenon.bench.draw import randn, sliced
from tenon.bench.target import Peer, Run, Setup, Target, Work, calling, compiled

EPS = 1e-6


class Rows(NamedTuple):
    tokens: int
    width: int
    in_place: bool = False

    def __str__(self) -> str:
        return f"{self.tokens} x {self.width}"

    def work(self) -> Work:
        matrix = 2 * self.tokens * self.width
        return Work(2 * matrix + 2 * self.width, 2 * matrix)

    def draw(self, count: int, device: torch.device) -> list["Inputs"]:
        normal = functools.partial(sliced, functools.partial(randn, device), count)
        matrix, kind = (self.tokens, self.width), InPlace if self.in_place else Inputs
        return list(map(kind, normal(*matrix), normal(*matrix), normal(self.width)))


class Inputs(NamedTuple):
    x: Tensor
    residual: Tensor
    weight: Tensor

    def bind(self) -> Run:
        return functools.partial(tenon.add_rms_norm, *self, EPS)

    def bind_eager(self) -> Run:
        def run() -> tuple[Tensor, Tensor]:
            total = self.x + self.residual
            return torch.nn.functional.rms_norm(total, self.weight.shape, self.weight, EPS), total

        return run

    def judge(self, thorough: bool) -> Check:
        rows = sampled_rows(len(self.x), thorough)
        expected = reference.add_rms_norm(self.x[rows], self.residual[rows], self.weight, EPS)

        def check(outputs: tuple[Tensor, Tensor], slack: float) -> None:
            for name, got, right in zip(("out", "residual_out"), outputs, expected, strict=True):
                check_samples([Sample(name, rows, right)])(got, slack)

        return check


class InPlace(Inputs):
    def bind(self) -> Run:
        return functools.partial(tenon.add_rms_norm, *self, EPS, out=self.x, residual_out=self.residual)

    def bind_vllm(self) -> Run:
        add_norm = peers.vllm_ops().fused_add_rms_norm

        def run() -> tuple[Tensor, Tensor]:
            add_norm(*self, EPS)
            return self.x, self.residual

        return run


def _formula(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x.float() + residual.float()
    out = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + EPS) * weight.float()
    return out.to(x.dtype), total.to(x.dtype)


def _aiter(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    out, total = torch.empty_like(x), torch.empty_like(x)
    aiter().rmsnorm2d_fwd_with_add(out, x, residual, total, weight, EPS)
    return out, total


_COMPILED = Peer("torch.compile", calling(compiled(_formula)))


def _target(name: str, gpu_tokens: int, cpu_tokens: int, floor: float, goal: float) -> Target:
    gpu = Setup([Rows(gpu_tokens, DEEPSEEK_V3.hidden)], _COMPILED)
    cpu = Setup([Rows(cpu_tokens, DEEPSEEK_V3.hidden)], Peer("PyTorch eager", Inputs.bind_eager))
    return Target(
        name, "add + RMSNorm, tokens x width", gpu, cpu, floor, goal, aiter=Peer("AITER", calling(_aiter))
    )


TARGETS = [
    _target("norm-large", 8192, 512, floor=0.98, goal=1.05),
    _target("norm-small", 8, 8, floor=1.3, goal=1.8),
]
