"""RoPE and the write to vLLM's packed KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon._testing.models import QWEN3_8B
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, check_rows
from tenon.bench.draw import draw_rotation, randn
from tenon.bench.target import Peer, Run, Setup, Target, Work, calling, compiled
from tenon.bench.targets.attention import PAGE, unpack

HEADS, KV_HEADS, HEAD_SIZE, _ = QWEN3_8B.heads
_MIN_BLOCKS = 32


class Tokens(NamedTuple):
    tokens: int

    def __str__(self) -> str:
        return f"{self.tokens} tokens"

    def work(self) -> Work:
        head = 2 * self.tokens * HEAD_SIZE
        qkv = (HEADS + 2 * KV_HEADS) * head
        return Work(qkv + head, qkv)  # A token's cos and sin are as large as one head.

    def draw(self, count: int, device: torch.device) -> list["Inputs"]:
        return [_draw(self.tokens, device) for _ in range(count)]


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    rotation: tenon.Rotation
    kv: Tensor
    slots: Tensor

    def bind(self) -> Run:
        q, k, v, rotation, kv, slots = self
        return lambda: tenon.rope_and_cache(q, k, v, rotation, unpack(kv), slots)

    def judge(self, thorough: bool) -> Check:
        q, k, v, rotation, kv, slots = self
        expected_kv = kv.zero_().clone()
        expected = reference.rope_and_cache(q, k, v, rotation, unpack(expected_kv), slots)

        def check(q_out: Tensor, slack: float) -> None:
            check_rows("q", q_out, expected)
            check_rows("the cache", kv, expected_kv)

        return check


def _draw(tokens: int, device: torch.device) -> Inputs:
    q, k, v = (randn(device, tokens, heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS))
    rotation = draw_rotation(tokens, HEAD_SIZE, device)
    blocks = max(tokens // PAGE + 1, _MIN_BLOCKS)
    slots = torch.randperm(blocks * PAGE, device=device)[:tokens].clone()
    return Inputs(q, k, v, rotation, q.new_zeros(blocks, KV_HEADS, PAGE, 2 * HEAD_SIZE), slots)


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
        gpu=Setup([Tokens(8)], Peer("torch.compile", calling(compiled(_formula)))),
        cpu=Setup([Tokens(8)], Peer("PyTorch eager", calling(_formula))),
        floor=1.5,
        goal=2.5,
        aiter=Peer("AITER", calling(_aiter)),
        in_place=True,
    ),
]
