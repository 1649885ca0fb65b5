"""The step before latent attention: RoPE, the joined query and the cache write, all into fp8."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon._testing.call import Call
from tenon._testing.memory import scalar
from tenon._testing.mla import prepare_call
from tenon._testing.models import ROPE
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, judge_write
from tenon.bench.draw import allocating, own_fp8
from tenon.bench.target import Peer, Setup, Target, Work, compiled
from tenon.bench.targets.mla import PAGE, ROW
from tenon.bench.targets.rope import POSITIONS


class Queries(NamedTuple):
    tokens: int
    heads: int

    def __str__(self) -> str:
        return f"{self.tokens} x {self.heads}"

    def work(self) -> Work:
        elements = self.tokens * (self.heads + 1) * ROW
        return Work(2 * elements + 2 * self.tokens * ROPE, elements)

    def build(self) -> Call:
        """The scales are powers of two that saturate nothing, so that all contenders get the same codes."""
        turn = {"rows": POSITIONS}
        call = prepare_call(own_fp8, self.tokens, heads=self.heads, page=PAGE, fp8=True, turn=turn)
        return allocating(call).but(q_scale=scalar(1 / 8), kv_scale=scalar(1 / 16))

    def judge(self, call: Call, thorough: bool) -> Check:
        return judge_write(call, "cache")


class _Arguments(NamedTuple):
    q_latent: Tensor
    q_rope: Tensor
    kv_latent: Tensor
    k_rope: Tensor
    rotation: tenon.Rotation
    cache: Tensor
    slots: Tensor
    q_scale: Tensor
    kv_scale: Tensor


def _peer(name: str, function: Callable[[_Arguments], Tensor]) -> Peer:
    return Peer(name, lambda call: functools.partial(function, _Arguments(**call.arguments)))


def _unfused(arguments: _Arguments) -> Tensor:
    """Four launches: RoPE, the cache write, PyTorch's concatenation and the quantiser."""
    q_latent, q_rope, kv_latent, k_rope, rotation, cache, slots, q_scale, kv_scale = arguments
    q_rope, rotated_k = tenon.rope(q_rope, k_rope.unsqueeze(1), rotation)
    assert rotated_k is not None
    tenon.write_mla_cache(kv_latent, rotated_k[:, 0], cache, slots, kv_scale=kv_scale)
    q, scheme = torch.cat([q_latent, q_rope], -1), tenon.Scheme(cache.dtype, "tensor", static_scale=q_scale)
    return tenon.quantize(q.flatten(0, 1), scheme).codes.view(q.shape)


def _formula(arguments: _Arguments) -> Tensor:
    q_latent, q_rope, kv_latent, k_rope, rotation, cache, slots, q_scale, kv_scale = arguments
    cos, sin = rotation.cos[rotation.positions].float(), rotation.sin[rotation.positions].float()
    largest = torch.finfo(cache.dtype).max

    def joined(latent: Tensor, rope: Tensor, cos: Tensor, sin: Tensor, scale: Tensor) -> Tensor:
        a, b = rope.float().chunk(2, -1)
        row = torch.cat([latent.float(), a * cos - b * sin, b * cos + a * sin], -1)
        return (row / scale).clamp(-largest, largest).to(cache.dtype)

    cache[slots // PAGE, slots % PAGE] = joined(kv_latent, k_rope, cos, sin, kv_scale)
    return joined(q_latent, q_rope, cos.unsqueeze(1), sin.unsqueeze(1), q_scale)


def _aiter(arguments: _Arguments) -> Tensor:
    q_latent, q_rope, kv_latent, k_rope, rotation, cache, slots, q_scale, kv_scale = arguments
    q_out = cache.new_empty((*q_latent.shape[:2], ROW))
    aiter().fused_qk_rope_concat_and_cache_mla(
        *(q_latent, q_rope, kv_latent, k_rope, cache, q_out, slots, kv_scale, q_scale),
        *(rotation.positions, rotation.cos, rotation.sin),
        is_neox=True,
        is_nope_first=True,
    )
    return q_out


_COMPILED = _peer("torch.compile", compiled(_formula))
_EAGER = _peer("PyTorch eager", _formula)
_UNFUSED = _peer("Tenon, unfused", _unfused)

TARGETS = [
    Target(
        "mla-prep",
        "RoPE, fp8 query and fp8 cache write, tokens x heads",
        gpu=Setup([Queries(8, 12)], _COMPILED, _UNFUSED),
        cpu=Setup([Queries(8, 12)], _EAGER, _UNFUSED),
        floor=1.5,
        goal=2.5,
        aiter=_peer("AITER", _aiter),
        in_place=True,
    ),
]
