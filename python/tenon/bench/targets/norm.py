"""Residual add + RMSNorm."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon.bench._aiter import aiter
from tenon.bench.check import check_rows
from tenon.bench.target import Call, Peer, Setup, Target, Work, compiled, randn

EPS = 1e-6

_Operator = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]


class Rows(NamedTuple):
    tokens: int
    width: int

    def __str__(self) -> str:
        return f"{self.tokens} x {self.width}"

    def work(self) -> Work:
        matrix = 2 * self.tokens * self.width
        return Work(2 * matrix + 2 * self.width, 2 * matrix)


def _draw(operator: _Operator, shape: Rows, device: torch.device) -> Call:
    inputs = randn(device, *shape), randn(device, *shape), randn(device, shape.width), EPS

    def check(outputs: tuple[Tensor, Tensor]) -> None:
        out, residual_out = reference.add_rms_norm(*inputs)
        check_rows("out", outputs[0], out)
        check_rows("residual_out", outputs[1], residual_out)

    return Call(lambda: operator(*inputs), check)


def _formula(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x.float() + residual.float()
    out = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * weight.float()
    return out.to(x.dtype), total.to(x.dtype)


def eager(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch.nn.functional.rms_norm(total, weight.shape, weight, eps), total


def _aiter(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, total = torch.empty_like(x), torch.empty_like(x)
    aiter().rmsnorm2d_fwd_with_add(out, x, residual, total, weight, eps)
    return out, total


_TENON = functools.partial(_draw, tenon.add_rms_norm)
_COMPILED = Peer("torch.compile", functools.partial(_draw, compiled(_formula)))
_EAGER = Peer("PyTorch eager", functools.partial(_draw, eager))

TARGETS = [
    Target(
        "norm-large",
        "add + RMSNorm, tokens x width",
        _TENON,
        gpu=Setup([Rows(8192, 7168)], _COMPILED),
        cpu=Setup([Rows(512, 7168)], _EAGER),
        floor=0.98,
        goal=1.05,
        aiter=functools.partial(_draw, _aiter),
    ),
    Target(
        "norm-small",
        "add + RMSNorm, tokens x width",
        _TENON,
        gpu=Setup([Rows(8, 7168)], _COMPILED),
        cpu=Setup([Rows(8, 7168)], _EAGER),
        floor=1.3,
        goal=1.8,
        aiter=functools.partial(_draw, _aiter),
    ),
]
