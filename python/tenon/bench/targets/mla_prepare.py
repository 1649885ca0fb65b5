"""The step before latent attention: RoPE, the joined query and the cache write, all into fp8."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon.bench._aiter import aiter
from tenon.bench.check import check_rows
from tenon.bench.target import Call, Peer, Setup, Target, Work, compiled, fp8_type, randn
from tenon.bench.targets.mla import FP8_SCALE, LATENT, PAGE, ROPE, ROW

_POSITIONS = 4096
_MIN_BLOCKS = 8


class Queries(NamedTuple):
    tokens: int
    heads: int

    def __str__(self) -> str:
        return f"{self.tokens} x {self.heads}"

    def work(self) -> Work:
        elements = self.tokens * (self.heads + 1) * ROW
        return Work(2 * elements + 2 * self.tokens * ROPE, elements)


class _Inputs(NamedTuple):
    """The positional arguments of `mla_prepare`."""

    q_latent: Tensor
    q_rope: Tensor
    kv_latent: Tensor
    k_rope: Tensor
    rotation: tenon.Rotation
    cache: Tensor
    slots: Tensor


def _draw(
    operator: Callable[[_Inputs, Tensor, Tensor], Tensor], shape: Queries, device: torch.device
) -> Call:
    angles = 2 * torch.pi * torch.rand(_POSITIONS, ROPE // 2, device=device)
    positions = torch.randint(_POSITIONS, (shape.tokens,), device=device)
    blocks = max(shape.tokens // PAGE + 1, _MIN_BLOCKS)
    inputs = _Inputs(
        randn(device, *shape, LATENT),
        randn(device, *shape, ROPE),
        randn(device, shape.tokens, LATENT),
        randn(device, shape.tokens, ROPE),
        tenon.Rotation(positions, angles.cos().bfloat16(), angles.sin().bfloat16()),
        torch.zeros(blocks, PAGE, ROW, dtype=fp8_type(device), device=device),
        torch.randperm(blocks * PAGE, device=device)[: shape.tokens].clone(),
    )
    q_scale, kv_scale = (torch.full((1,), scale, device=device) for scale in (2 * FP8_SCALE, FP8_SCALE))

    def check(q_out: Tensor) -> None:
        fresh = inputs._replace(cache=torch.zeros_like(inputs.cache))
        check_rows("q", q_out, reference.mla_prepare(*fresh, q_scale=q_scale, kv_scale=kv_scale))
        check_rows("the cache", inputs.cache, fresh.cache)

    return Call(lambda: operator(inputs, q_scale, kv_scale), check)


def _tenon(inputs: _Inputs, q_scale: Tensor, kv_scale: Tensor) -> Tensor:
    return tenon.mla_prepare(*inputs, q_scale=q_scale, kv_scale=kv_scale)


def _unfused(inputs: _Inputs, q_scale: Tensor, kv_scale: Tensor) -> Tensor:
    """Four launches: RoPE, the cache write, PyTorch's concatenation and the quantiser."""
    q_rope, k_rope = tenon.rope(inputs.q_rope, inputs.k_rope.unsqueeze(1), inputs.rotation)
    assert k_rope is not None
    tenon.write_mla_cache(inputs.kv_latent, k_rope[:, 0], inputs.cache, inputs.slots, kv_scale=kv_scale)
    q = torch.cat([inputs.q_latent, q_rope], -1)
    scheme = tenon.Scheme(inputs.cache.dtype, "tensor", static_scale=q_scale)
    return tenon.quantize(q.flatten(0, 1), scheme).codes.view(q.shape)


def _formula(inputs: _Inputs, q_scale: Tensor, kv_scale: Tensor) -> Tensor:
    q_latent, q_rope, kv_latent, k_rope, rotation, cache, slots = inputs
    cos, sin = rotation.cos[rotation.positions].float(), rotation.sin[rotation.positions].float()
    largest = torch.finfo(cache.dtype).max

    def joined(latent: Tensor, rope: Tensor, cos: Tensor, sin: Tensor, scale: Tensor) -> Tensor:
        a, b = rope.float().chunk(2, -1)
        row = torch.cat([latent.float(), a * cos - b * sin, b * cos + a * sin], -1)
        return (row / scale).clamp(-largest, largest).to(cache.dtype)

    cache[slots // PAGE, slots % PAGE] = joined(kv_latent, k_rope, cos, sin, kv_scale)
    return joined(q_latent, q_rope, cos.unsqueeze(1), sin.unsqueeze(1), q_scale)


def _aiter(inputs: _Inputs, q_scale: Tensor, kv_scale: Tensor) -> Tensor:
    q_latent, q_rope, kv_latent, k_rope, rotation, cache, slots = inputs
    q_out = cache.new_empty((*q_latent.shape[:2], ROW))
    aiter().fused_qk_rope_concat_and_cache_mla(
        *(q_latent, q_rope, kv_latent, k_rope, cache, q_out, slots, kv_scale, q_scale),
        *(rotation.positions, rotation.cos, rotation.sin),
        is_neox=True,
        is_nope_first=True,
    )
    return q_out


_COMPILED = Peer("torch.compile", functools.partial(_draw, compiled(_formula)))
_EAGER = Peer("PyTorch eager", functools.partial(_draw, _formula))
_UNFUSED = Peer("Tenon, unfused", functools.partial(_draw, _unfused))

TARGETS = [
    Target(
        "mla-prep",
        "RoPE, fp8 query and fp8 cache write, tokens x heads",
        functools.partial(_draw, _tenon),
        gpu=Setup([Queries(8, 12)], _COMPILED, _UNFUSED),
        cpu=Setup([Queries(8, 12)], _EAGER, _UNFUSED),
        floor=1.5,
        goal=2.5,
        aiter=functools.partial(_draw, _aiter),
    ),
]
