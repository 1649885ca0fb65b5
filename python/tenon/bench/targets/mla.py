"""MLA at decode, on the cache of DeepSeek-V3 and Kimi-K3 in shuffled pages."""

import functools
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon._testing.models import DEEPSEEK_V3, LATENT, ROPE
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, Sample, check_samples, sample
from tenon.bench.draw import FP8_SCALE, draw_entries, log_uniform, randn, sliced
from tenon.bench.target import Cases, Grid, Peer, Ratios, Run, Setup, Target, Work
from tenon.bench.targets.batch import Batch, Sequences, bind_sdpa, draw_batch

PAGE, ROW = 64, LATENT + ROPE
SCALE = DEEPSEEK_V3.heads.key_size**-0.5


class Decode(NamedTuple):
    sequences: Sequences
    heads: int
    fp8: bool = False
    page: int = PAGE

    def __str__(self) -> str:
        return f"{self.sequences}, {self.heads}"

    def work(self) -> Work:
        batch, rows = self.sequences.batch, self.sequences.queries * self.heads
        keys = sum(keys for _, keys in self.sequences.lengths())
        read = (2 * batch * rows + (1 if self.fp8 else 2) * keys) * ROW
        return Work(read, 2 * batch * rows * LATENT, 2 * rows * keys * (ROW + LATENT))

    def draw(self, count: int, device: torch.device) -> list["Inputs"]:
        batch = draw_batch(self.sequences.lengths(), self.page, device)
        qs = sliced(functools.partial(randn, device), count, *self.sequences[:2], self.heads, ROW)
        caches = sliced(
            functools.partial(draw_entries, self.fp8, device), count, batch.blocks, self.page, ROW
        )
        scale = torch.full((1,), FP8_SCALE, device=device) if self.fp8 else None
        return [Inputs(q, cache, scale, batch) for q, cache in zip(qs, caches, strict=True)]


class Inputs(NamedTuple):
    """q is [batch, queries, heads, ROW], and so is every contender's result, with LATENT for ROW."""

    q: Tensor
    cache: Tensor
    kv_scale: Tensor | None
    batch: Batch

    def bind(self) -> Run:
        """Pages of 1 come as one list, as vLLM gives them."""
        q, cache, kv_scale, batch = self
        table: Tensor | tenon.PageList = batch.table
        if cache.shape[1] == 1:
            sequences = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
            table = tenon.PageList(batch.table.flatten(), sequences * batch.table.shape[1])
        q_latent, q_rope = q.flatten(0, 1).split([LATENT, ROPE], -1)
        return lambda: tenon.mla_attention(
            *(q_latent, q_rope, cache, table, batch.keys),
            scale=SCALE,
            cu_seqlens_q=batch.starts if batch.max_queries > 1 else None,
            max_query_len=batch.max_queries,
            kv_scale=kv_scale,
            out=q_latent.new_empty(q_latent.shape),
        ).unflatten(0, q.shape[:2])

    def judge(self, thorough: bool) -> Check:
        keys = [keys for _, keys in self.batch.lengths]
        chosen = {keys.index(max(keys)), *(sample(len(keys)) if thorough else (0, len(keys) - 1))}
        return check_samples([self._sample(b) for b in sorted(chosen)])

    def _sample(self, b: int) -> Sample:
        q_latent, q_rope = self.q[b].split([LATENT, ROPE], -1)
        pages = self.cache, self.batch.table[b : b + 1], self.batch.keys[b : b + 1]
        expected = reference.mla_attention(q_latent, q_rope, *pages, scale=SCALE, kv_scale=self.kv_scale)
        return Sample(f"sequence {b}", b, expected)


def _flash_mla(inputs: Inputs) -> Run:
    """The plan is not timed. FlashMLA fills it in at its first use, so that call is made here."""
    (q, cache, _, batch), flash = inputs, peers.flash_mla()
    plan = flash.get_mla_metadata(batch.keys, q.shape[1] * q.shape[2], 1)
    arguments = q, cache.unsqueeze(2), batch.table, batch.keys, LATENT, *plan
    attend = functools.partial(flash.flash_mla_with_kvcache, *arguments, softmax_scale=SCALE, causal=True)
    attend()
    return lambda: attend()[0]


def _aiter(inputs: Inputs) -> Run:
    """AITER takes a list of every token's slot, as pages of 1."""
    q, cache, kv_scale, batch = inputs
    page, length = cache.shape[1], batch.max_keys
    counting = functools.partial(torch.arange, dtype=torch.int32, device=q.device)
    slots = (batch.table[..., None] * page + counting(page)).flatten(1)[:, :length].flatten()
    description = batch.starts, counting(len(q) + 1) * length, slots, torch.ones_like(batch.keys), q.shape[1]
    decode, rows = aiter("mla").mla_decode_fwd, cache.view(-1, 1, 1, ROW)

    def run() -> Tensor:
        out = q.new_empty(*q.shape[:3], LATENT)
        decode(q.flatten(0, 1), rows, out.flatten(0, 1), *description, sm_scale=SCALE, kv_scale=kv_scale)
        return out

    return run


def _eager(inputs: Inputs) -> Run:
    """Two batched products on a cache with no pages. All heads share the keys, so they pose as queries."""
    q, cache, _, batch = inputs
    queries, heads = q.shape[1:3]
    keys = cache[batch.table].flatten(1, 2)[:, : batch.max_keys].contiguous()
    mask = q.new_full((queries, keys.shape[1]), -torch.inf).triu(keys.shape[1] - queries + 1)
    mask = mask.repeat_interleave(heads, 0).float()

    def run() -> Tensor:
        rows = keys.float()  # Scores in bf16 would be too coarse.
        scores = torch.baddbmm(mask, q.flatten(1, 2).float(), rows.mT, alpha=SCALE)
        return (scores.softmax(-1) @ rows[..., :LATENT]).to(q.dtype).view(-1, queries, heads, LATENT)

    return run


def _flash_attention(inputs: Inputs) -> Run:
    """The RoPE parts are its q and k. The latent part is its v, which `q_v` is also multiplied by."""
    q, cache, _, batch = inputs
    q_latent, q_rope = q.flatten(0, 1).split([LATENT, ROPE], -1)
    latent, rope = cache.unsqueeze(2).split([LATENT, ROPE], -1)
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
    q, rows = inputs.q, inputs.cache.unsqueeze(2)
    attend = bind_sdpa(q.flatten(0, 1), rows, rows[..., :LATENT], inputs.batch, SCALE)
    return lambda: attend().unflatten(0, q.shape[:2])


def _shapes(heads: int, *sizes: tuple[int, int, int], uneven: bool = False) -> list[Decode]:
    return [Decode(Sequences(*size, uneven), heads) for size in sizes]


def _label(shape: Decode) -> str:
    return f"{shape.sequences.batch} x {shape.sequences.keys}, {shape.heads}, {shape.sequences.queries}"


_FLASH = Peer("FlashMLA, bf16", _flash_mla, peers.flash_mla, lambda shape: shape._replace(fp8=False))
_EAGER = Peer("PyTorch eager, unpaged", _eager, shape=lambda shape: shape._replace(fp8=False))
_FULL_PAGES = Peer("Tenon, pages of 64", shape=lambda shape: shape._replace(page=PAGE))

# Heads, then batch, queries and keys
_FEW_HEADS = [
    *_shapes(16, (1, 1, 8192)),
    *_shapes(12, (8, 1, 8192), (8, 4, 8192)),
    *_shapes(16, (64, 1, 4096), (1, 1, 131072)),
]
_ALL_HEADS = _shapes(128, (64, 1, 4096), (64, 2, 4096))
_CPU_FEW_HEADS = [*_shapes(16, (1, 1, 4096)), *_shapes(12, (4, 4, 1024))]
_CPU_ALL_HEADS = _shapes(128, (2, 1, 512), (2, 2, 512))
_LABEL = "batch x length, heads, query tokens"
_target = functools.partial(Target, aiter=Peer("AITER", _aiter), label=_label)


def _against_flash(
    name: str, gpu: list[Decode], cpu: list[Decode], fp8: bool, floor: float, goal: float
) -> Target:
    gpu, cpu = ([shape._replace(fp8=fp8) for shape in shapes] for shapes in (gpu, cpu))
    description = f"{'fp8' if fp8 else 'bf16'} cache, {_LABEL}"
    return _target(name, description, Setup(gpu, _FLASH), Setup(cpu, _EAGER), floor, goal)


TARGETS = [
    _against_flash("mla-few-heads", _FEW_HEADS, _CPU_FEW_HEADS, fp8=False, floor=1.1, goal=1.5),
    _against_flash("mla-fp8", _FEW_HEADS, _CPU_FEW_HEADS, fp8=True, floor=1.6, goal=2.3),
    _against_flash("mla-128-heads", _ALL_HEADS, _CPU_ALL_HEADS, fp8=False, floor=0.85, goal=1.05),
    _target(
        "mla-page-1",
        f"shuffled pages of 1, {_LABEL}",
        gpu=Setup([shape._replace(page=1) for shape in (*_FEW_HEADS, _ALL_HEADS[0])], _FULL_PAGES),
        cpu=Setup([shape._replace(page=1) for shape in _CPU_FEW_HEADS], _FULL_PAGES),
        floor=1 / 1.15,
        cliff=True,
    ),
]

_GPU_SHAPES = [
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


def _gpu_shape(random: Random) -> Decode:
    batch, queries = log_uniform(random, 1, 128), random.choice([1, 1, 1, 2, 3, 4])
    sequences = Sequences(
        batch, queries, log_uniform(random, 512, 2**18 // max(batch, 4)), random.random() < 0.5
    )
    return Decode(sequences, random.choice([8, 12, 16, 32, 64, 96, 128]))


def _cpu_shape(random: Random) -> Decode:
    return Decode(Sequences(random.randint(1, 3), random.randint(1, 4), log_uniform(random, 16, 256)), 8)


_FLASH_MLA = Peer("FlashMLA", _flash_mla, peers.flash_mla)
_FLASH_ATTENTION = Peer("FlashAttention-3", _flash_attention, peers.vllm_flash_attention)

GRIDS = [
    Grid(
        "mla-grid",
        "bf16 cache, batch x queries:keys, heads",
        gpu=Cases(_GPU_SHAPES, _gpu_shape, [_FLASH_MLA, _FLASH_ATTENTION]),
        cpu=Cases(_CPU_SHAPES, _cpu_shape, [Peer("PyTorch SDPA, unpaged", _sdpa)]),
        floor=Ratios(1.25, 1.0),
        goal=Ratios(1.5, 1.1),
    )
]
