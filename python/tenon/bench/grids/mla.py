"""Latent attention at decode, on a bf16 cache in shuffled pages of 64."""

import functools
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from tenon import reference
from tenon.bench import peers
from tenon.bench.grids.batch import Batch, Sequences, bind_sdpa, draw_batch
from tenon.bench.grids.grid import (
    Cases,
    Check,
    Grid,
    Ratios,
    Rival,
    Run,
    Sample,
    check_samples,
    log_uniform,
    sliced,
)
from tenon.bench.target import Work, randn
from tenon.bench.targets.mla import LATENT, PAGE, ROPE, ROW, SCALE, PagedCache, bind_flash_mla, bind_tenon


class Latent(NamedTuple):
    sequences: Sequences
    heads: int

    def __str__(self) -> str:
        return f"{self.sequences}, {self.heads}"

    def work(self) -> Work:
        batch, rows = self.sequences.batch, self.sequences.queries * self.heads
        keys = sum(keys for _, keys in self.sequences.lengths())
        return Work(
            2 * (batch * rows + keys) * ROW, 2 * batch * rows * LATENT, 2 * rows * keys * (ROW + LATENT)
        )


class Inputs(NamedTuple):
    """q is [batch, queries, heads, ROW], and so is every contender's result, with LATENT for ROW."""

    q: Tensor
    cache: PagedCache
    batch: Batch

    def bind(self) -> Run:
        return bind_tenon(self.q, self.cache)

    def judge(self) -> Check:
        keys = [keys for _, keys in self.batch.lengths]
        return check_samples([self._sample(b) for b in sorted({0, len(keys) - 1, keys.index(max(keys))})])

    def _sample(self, b: int) -> Sample:
        rows, _, table, lengths = self.cache
        q_latent, q_rope = self.q[b].split([LATENT, ROPE], -1)
        expected = reference.mla_attention(
            q_latent, q_rope, rows, table[b : b + 1], lengths[b : b + 1], scale=SCALE
        )
        return Sample(f"sequence {b}", b, expected)


def _draw(shape: Latent, count: int, device: torch.device) -> list[Inputs]:
    normal, batch = functools.partial(randn, device), draw_batch(shape.sequences.lengths(), PAGE, device)
    qs = sliced(normal, count, shape.sequences.batch, shape.sequences.queries, shape.heads, ROW)
    caches = (
        PagedCache(rows, None, batch.table, batch.keys)
        for rows in sliced(normal, count, batch.blocks, PAGE, ROW)
    )
    return [Inputs(q, cache, batch) for q, cache in zip(qs, caches, strict=True)]


def _flash_attention(inputs: Inputs) -> Run:
    """The RoPE parts are its q and k. The latent part is its v, which `q_v` is also multiplied by."""
    q, cache, batch = inputs
    q_latent, q_rope = q.flatten(0, 1).split([LATENT, ROPE], -1)
    latent, rope = cache.rows.unsqueeze(2).split([LATENT, ROPE], -1)
    attend = functools.partial(
        peers.vllm_flash_attention().flash_attn_varlen_func,
        *(q_rope, rope, latent, batch.max_queries, batch.starts, batch.max_keys),
        seqused_k=batch.keys,
        q_v=q_latent,
        softmax_scale=SCALE,
        causal=True,
        block_table=batch.table,
        fa_version=3,
    )
    return lambda: attend().unflatten(0, q.shape[:2])


def _sdpa(inputs: Inputs) -> Run:
    q, rows = inputs.q, inputs.cache.rows.unsqueeze(2)
    attend = bind_sdpa(q.flatten(0, 1), rows, rows[..., :LATENT], inputs.batch, SCALE)
    return lambda: attend().unflatten(0, q.shape[:2])


def _shapes(heads: int, *sizes: tuple[int, int, int], uneven: bool = False) -> list[Latent]:
    return [Latent(Sequences(*size, uneven), heads) for size in sizes]


_GPU_SHAPES = [  # Heads, then batch, queries and keys
    *_shapes(16, (1, 1, 1024), (1, 1, 8192), (1, 1, 131072), (8, 1, 1024), (64, 1, 4096), (128, 1, 1024)),
    *_shapes(16, (64, 2, 1024), (8, 8, 8192)),
    *_shapes(16, (32, 1, 65536), (128, 2, 16384), uneven=True),
    *_shapes(12, (8, 1, 8192), (8, 4, 8192)),
    *_shapes(8, (32, 1, 4096)),
    *_shapes(32, (32, 1, 4096)),
    *_shapes(64, (16, 1, 4096)),
    *_shapes(96, (8, 1, 8192)),
    *_shapes(128, (1, 1, 8192), (64, 1, 4096), (32, 2, 4096)),
    *_shapes(128, (32, 1, 32768), uneven=True),
]
_CPU_SHAPES = [*_shapes(4, (1, 1, 500), (2, 3, 100)), *_shapes(12, (3, 1, 300), (3, 2, 200), uneven=True)]


def _gpu_shape(random: Random) -> Latent:
    batch, queries = log_uniform(random, 1, 128), random.choice([1, 1, 1, 2, 3, 4])
    sequences = Sequences(
        batch, queries, log_uniform(random, 512, 2**18 // max(batch, 4)), random.random() < 0.5
    )
    return Latent(sequences, random.choice([8, 12, 16, 32, 64, 96, 128]))


def _cpu_shape(random: Random) -> Latent:
    return Latent(Sequences(random.randint(1, 3), random.randint(1, 4), log_uniform(random, 16, 256)), 8)


_FLASH_MLA = Rival[Inputs]("FlashMLA", lambda inputs: bind_flash_mla(inputs.q, inputs.cache), peers.flash_mla)
_FLASH_ATTENTION = Rival("FlashAttention-3", _flash_attention, peers.vllm_flash_attention)

GRIDS = [
    Grid(
        "mla-grid",
        "bf16 cache, batch x queries:keys, heads",
        _draw,
        gpu=Cases(_GPU_SHAPES, _gpu_shape, [_FLASH_MLA, _FLASH_ATTENTION]),
        cpu=Cases(_CPU_SHAPES, _cpu_shape, [Rival("PyTorch SDPA, unpaged", _sdpa)]),
        floor=Ratios(1.25, 1.0),
        goal=Ratios(1.5, 1.1),
    )
]
