"""Residual add + RMSNorm."""

from typing import NamedTuple

import torch
from torch import Tensor

from tenon._testing.call import Call
from tenon._testing.models import DEEPSEEK_V3
from tenon._testing.norm import rms_norm_call
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, judge_rows
from tenon.bench.draw import allocating
from tenon.bench.target import Peer, Setup, Target, Work, calling, compiled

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

    def build(self) -> Call:
        call = rms_norm_call((self.tokens, self.width), add=True, in_place=self.in_place, eps=EPS)
        return call if self.in_place else allocating(call)

    def judge(self, call: Call, thorough: bool) -> Check:
        return judge_rows(call, thorough, "x", "residual")


def eager_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch.nn.functional.rms_norm(total, weight.shape, weight, EPS), total


def vllm_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    peers.vllm_ops().fused_add_rms_norm(x, residual, weight, EPS)
    return x, residual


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
    cpu = Setup([Rows(cpu_tokens, DEEPSEEK_V3.hidden)], Peer("PyTorch eager", calling(eager_norm)))
    return Target(
        name, "add + RMSNorm, tokens x width", gpu, cpu, floor, goal, aiter=Peer("AITER", calling(_aiter))
    )


TARGETS = [
    _target("norm-large", 8192, 512, floor=0.98, goal=1.05),
    _target("norm-small", 8, 8, floor=1.3, goal=1.8),
]
