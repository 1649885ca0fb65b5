"""RoPE and the write to vLLM's packed KV cache."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon._testing.call import Call
from tenon._testing.models import QWEN3_8B
from tenon._testing.rope import rope_and_cache_call
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, judge_write
from tenon.bench.draw import allocating, joined, own_fp8
from tenon.bench.target import Peer, Run, Setup, Target, Work, compiled
from tenon.bench.targets.attention import PAGE

HEADS, KV_HEADS, HEAD_SIZE, _ = QWEN3_8B.heads
POSITIONS = 4096


class Tokens(NamedTuple):
    tokens: int

    def __str__(self) -> str:
        return f"{self.tokens} tokens"

    def work(self) -> Work:
        head = 2 * self.tokens * HEAD_SIZE
        qkv = (HEADS + 2 * KV_HEADS) * head
        return Work(qkv + head, qkv)  # A token's cos and sin are as large as one head.

    def build(self) -> Call:
        sizes = self.tokens, (HEADS, KV_HEADS), HEAD_SIZE
        return allocating(rope_and_cache_call(own_fp8, *sizes, layout="packed", page=PAGE, rows=POSITIONS))

    def judge(self, call: Call, thorough: bool) -> Check:
        return judge_write(call, "cache.k", "cache.v")


def _on_whole_cache(name: str, function: Callable[..., Tensor]) -> Peer:
    def bind(call: Call) -> Run:
        kv = joined(call["cache"].k, call["cache"].v)
        return functools.partial(
            function, call["q"], call["k"], call["v"], call["rotation"], kv, call["slots"]
        )

    return Peer(name, bind)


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
        gpu=Setup([Tokens(8)], _on_whole_cache("torch.compile", compiled(_formula))),
        cpu=Setup([Tokens(8)], _on_whole_cache("PyTorch eager", _formula)),
        floor=1.5,
        goal=2.5,
        aiter=_on_whole_cache("AITER", _aiter),
        in_place=True,
    ),
]
