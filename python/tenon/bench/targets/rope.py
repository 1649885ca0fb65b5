"""RoPE and the write to vLLM's packed KV cache."""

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
from tenon.bench.targets.attention import HEAD_SIZE, HEADS, KV_HEADS, PAGE, unpack

_POSITIONS = 4096
_MIN_BLOCKS = 32

_Operator = Callable[[Tensor, Tensor, Tensor, tenon.Rotation, Tensor, Tensor], Tensor]


class Tokens(NamedTuple):
    tokens: int

    def __str__(self) -> str:
        return f"{self.tokens} tokens"

    def work(self) -> Work:
        head = 2 * self.tokens * HEAD_SIZE
        qkv = (HEADS + 2 * KV_HEADS) * head
        return Work(qkv + head, qkv)  # A token's cos and sin are as large as one head.


def _draw(operator: _Operator, shape: Tokens, device: torch.device) -> Call:
    q, k, v = (randn(device, shape.tokens, heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS))
    angles = 2 * torch.pi * torch.rand(_POSITIONS, HEAD_SIZE // 2, device=device)
    positions = torch.randint(_POSITIONS, (shape.tokens,), device=device)
    rotation = tenon.Rotation(positions, angles.cos().to(q.dtype), angles.sin().to(q.dtype))
    blocks = max(shape.tokens // PAGE + 1, _MIN_BLOCKS)
    kv = q.new_zeros(blocks, KV_HEADS, PAGE, 2 * HEAD_SIZE)
    slots = torch.randperm(blocks * PAGE, device=device)[: shape.tokens].clone()

    def check(q_out: Tensor) -> None:
        expected_kv = torch.zeros_like(kv)
        check_rows("q", q_out, reference.rope_and_cache(q, k, v, rotation, unpack(expected_kv), slots))
        check_rows("the cache", kv, expected_kv)

    return Call(lambda: operator(q, k, v, rotation, kv, slots), check)


def _tenon(q: Tensor, k: Tensor, v: Tensor, rotation: tenon.Rotation, kv: Tensor, slots: Tensor) -> Tensor:
    return tenon.rope_and_cache(q, k, v, rotation, unpack(kv), slots)


def _formula(q: Tensor, k: Tensor, v: Tensor, rotation: tenon.Rotation, kv: Tensor, slots: Tensor) -> Tensor:
    """The cache comes whole, not as two views: a compiler then writes it in place, with one scatter."""
    cos = rotation.cos[rotation.positions].unsqueeze(1).float()
    sin = rotation.sin[rotation.positions].unsqueeze(1).float()

    def rotated_halves(x: Tensor) -> list[Tensor]:
        a, b = x.float().chunk(2, -1)
        return [(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)]

    kv[slots // PAGE, :, slots % PAGE] = torch.cat([*rotated_halves(k), v], -1)
    return torch.cat(rotated_halves(q), -1)


def _aiter(q: Tensor, k: Tensor, v: Tensor, rotation: tenon.Rotation, kv: Tensor, slots: Tensor) -> Tensor:
    key_cache, value_cache = kv.transpose(1, 2).chunk(2, -1)
    q_out: Tensor = aiter("ops.triton.fused_kv_cache").fused_qk_rope_reshape_and_cache(
        *(q, k, v, key_cache, value_cache, slots, rotation.positions, rotation.cos, rotation.sin, None, None),
        is_neox=True,
        flash_layout=True,
        apply_scale=False,
        output_zeros=False,
    )[0]
    return q_out


TARGETS = [
    Target(
        "rope-cache",
        "RoPE + KV write, heads 32/8 x 128",
        functools.partial(_draw, _tenon),
        gpu=Setup([Tokens(8)], Peer("torch.compile", functools.partial(_draw, compiled(_formula)))),
        cpu=Setup([Tokens(8)], Peer("PyTorch eager", functools.partial(_draw, _formula))),
        floor=1.5,
        goal=2.5,
        aiter=functools.partial(_draw, _aiter),
    ),
]
