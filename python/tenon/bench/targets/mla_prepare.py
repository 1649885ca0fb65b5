"""The step before latent attention: RoPE, the joined query and the cache write, all into fp8."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon._testing.models import LATENT, ROPE
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, check_rows
from tenon.bench.draw import FP8_SCALE, draw_rotation, fp8_type, randn
from tenon.bench.target import Peer, Run, Setup, Target, Work, calling, compiled
from tenon.bench.targets.mla import PAGE, ROW

_MIN_BLOCKS = 8


class Queries(NamedTuple):
    tokens: int
    heads: int

    def __str__(self) -> str:
        return f"{self.tokens} x {self.heads}"

    def work(self) -> Work:
        elements = self.tokens * (self.heads + 1) * ROW
        return Work(2 * elements + 2 * self.tokens * ROPE, elements)

    def draw(self, count: int, device: torch.device) -> list["Inputs"]:
        return [_draw(self, device) for _ in range(count)]


class _Arguments(NamedTuple):
    """The positional arguments of `mla_prepare`."""

    q_latent: Tensor
    q_rope: Tensor
    kv_latent: Tensor
    k_rope: Tensor
    rotation: tenon.Rotation
    cache: Tensor
    slots: Tensor


class Inputs(NamedTuple):
    arguments: _Arguments
    q_scale: Tensor
    kv_scale: Tensor

    def bind(self) -> Run:
        return functools.partial(
            tenon.mla_prepare, *self.arguments, q_scale=self.q_scale, kv_scale=self.kv_scale
        )

    def judge(self, thorough: bool) -> Check:
        fresh = self.arguments._replace(cache=self.arguments.cache.zero_().clone())
        expected = reference.mla_prepare(*fresh, q_scale=self.q_scale, kv_scale=self.kv_scale)

        def check(q_out: Tensor, slack: float) -> None:
            check_rows("q", q_out, expected)
            check_rows("the cache", self.arguments.cache, fresh.cache)

        return check


def _draw(shape: Queries, device: torch.device) -> Inputs:
    blocks = max(shape.tokens // PAGE + 1, _MIN_BLOCKS)
    arguments = _Arguments(
        randn(device, *shape, LATENT),
        randn(device, *shape, ROPE),
        randn(device, shape.tokens, LATENT),
        randn(device, shape.tokens, ROPE),
        draw_rotation(shape.tokens, ROPE, device),
        torch.zeros(blocks, PAGE, ROW, dtype=fp8_type(device), device=device),
        torch.randperm(blocks * PAGE, device=device)[: shape.tokens].clone(),
    )
    q_scale, kv_scale = (torch.full((1,), scale, device=device) for scale in (2 * FP8_SCALE, FP8_SCALE))
    return Inputs(arguments, q_scale, kv_scale)


def _unfused(arguments: _Arguments, q_scale: Tensor, kv_scale: Tensor) -> Tensor:
    """Four launches: RoPE, the cache write, PyTorch's concatenation and the quantiser."""
    q_rope, k_rope = tenon.rope(arguments.q_rope, arguments.k_rope.unsqueeze(1), arguments.rotation)
    assert k_rope is not None
    tenon.write_mla_cache(
        arguments.kv_latent, k_rope[:, 0], arguments.cache, arguments.slots, kv_scale=kv_scale
    )
    q = torch.cat([arguments.q_latent, q_rope], -1)
    scheme = tenon.Scheme(arguments.cache.dtype, "tensor", static_scale=q_scale)
    return tenon.quantize(q.flatten(0, 1), scheme).codes.view(q.shape)


def _formula(arguments: _Arguments, q_scale: Tensor, kv_scale: Tensor) -> Tensor:
    q_latent, q_rope, kv_latent, k_rope, rotation, cache, slots = arguments
    cos, sin = rotation.cos[rotation.positions].float(), rotation.sin[rotation.positions].float()
    largest = torch.finfo(cache.dtype).max

    def joined(latent: Tensor, rope: Tensor, cos: Tensor, sin: Tensor, scale: Tensor) -> Tensor:
        a, b = rope.float().chunk(2, -1)
        row = torch.cat([latent.float(), a * cos - b * sin, b * cos + a * sin], -1)
        return (row / scale).clamp(-largest, largest).to(cache.dtype)

    cache[slots // PAGE, slots % PAGE] = joined(kv_latent, k_rope, cos, sin, kv_scale)
    return joined(q_latent, q_rope, cos.unsqueeze(1), sin.unsqueeze(1), q_scale)


def _aiter(arguments: _Arguments, q_scale: Tensor, kv_scale: Tensor) -> Tensor:
    q_latent, q_rope, kv_latent, k_rope, rotation, cache, slots = arguments
    q_out = cache.new_empty((*q_latent.shape[:2], ROW))
    aiter().fused_qk_rope_concat_and_cache_mla(
        *(q_latent, q_rope, kv_latent, k_rope, cache, q_out, slots, kv_scale, q_scale),
        *(rotation.positions, rotation.cos, rotation.sin),
        is_neox=True,
        is_nope_first=True,
    )
    return q_out


_COMPILED = Peer("torch.compile", calling(compiled(_formula)))
_EAGER = Peer("PyTorch eager", calling(_formula))
_UNFUSED = Peer("Tenon, unfused", calling(_unfused))

TARGETS = [
    Target(
        "mla-prep",
        "RoPE, fp8 query and fp8 cache write, tokens x heads",
        gpu=Setup([Queries(8, 12)], _COMPILED, _UNFUSED),
        cpu=Setup([Queries(8, 12)], _EAGER, _UNFUSED),
        floor=1.5,
        goal=2.5,
        aiter=Peer("AITER", calling(_aiter)),
        in_place=True,
    ),
]
