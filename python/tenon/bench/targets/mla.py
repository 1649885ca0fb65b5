"""MLA at decode, on the cache of DeepSeek-V3 and Kimi-K3 in shuffled pages."""

import functools
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from tenon import PageList
from tenon._testing.attention import starts
from tenon._testing.call import Call
from tenon._testing.mla import mla_call
from tenon._testing.models import DEEPSEEK_V3, LATENT, ROPE
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import Check
from tenon.bench.draw import into_out, joined, log_uniform, own_fp8
from tenon.bench.target import Cases, Grid, Peer, Ratios, Run, Setup, Target, Work
from tenon.bench.targets.batch import Batch, Sequences, batch_of, bind_sdpa, judge_batch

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

    def build(self) -> Call:
        """Pages of 1 come as one list, as vLLM gives them."""
        queries, keys = zip(*self.sequences.lengths(), strict=True)
        call = mla_call(
            *(own_fp8, keys, queries if queries[0] > 1 else 1, self.heads),
            page=self.page,
            spare_pages=0,
            fp8=self.fp8,
            joined=True,
            q_std=1.0,
            scale=SCALE,
            max_query_len=queries[0],
        )
        if self.page == 1:
            call = call.but(block_table=PageList(call["block_table"].flatten(), starts(keys)))
        return into_out(call)

    def judge(self, call: Call, thorough: bool) -> Check:
        return judge_batch(call, thorough)


def _operands(call: Call) -> tuple[Tensor, Tensor, Batch]:
    """Return q [batch, queries, heads, ROW], the cache and the batch."""
    batch = batch_of(call)
    return joined(call["q_latent"], call["q_rope"]).unflatten(0, (len(batch.keys), -1)), call["cache"], batch


def _flash_mla(call: Call) -> Run:
    """The plan is not timed. FlashMLA fills it in at its first use, so that call is made here."""
    (q, cache, batch), flash = _operands(call), peers.flash_mla()
    plan = flash.get_mla_metadata(batch.keys, q.shape[1] * q.shape[2], 1)
    arguments = q, cache.unsqueeze(2), batch.table, batch.keys, LATENT, *plan
    attend = functools.partial(flash.flash_mla_with_kvcache, *arguments, softmax_scale=SCALE, causal=True)
    attend()
    return lambda: attend()[0]


def _aiter(call: Call) -> Run:
    """AITER takes a list of every token's slot, as pages of 1."""
    (q, cache, batch), kv_scale = _operands(call), call["kv_scale"]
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


def _eager(call: Call) -> Run:
    """Two batched products on a cache with no pages. All heads share the keys, so they pose as queries."""
    q, cache, batch = _operands(call)
    queries, heads = q.shape[1:3]
    keys = cache[batch.table].flatten(1, 2)[:, : batch.max_keys].contiguous()
    mask = q.new_full((queries, keys.shape[1]), -torch.inf).triu(keys.shape[1] - queries + 1)
    mask = mask.repeat_interleave(heads, 0).float()

    def run() -> Tensor:
        rows = keys.float()  # Scores in bf16 would be too coarse.
        scores = torch.baddbmm(mask, q.flatten(1, 2).float(), rows.mT, alpha=SCALE)
        return (scores.softmax(-1) @ rows[..., :LATENT]).to(q.dtype).view(-1, queries, heads, LATENT)

    return run


def _flash_attention(call: Call) -> Run:
    """The RoPE parts are its q and k. The latent part is its v, which `q_v` is also multiplied by."""
    batch, (latent, rope) = batch_of(call), call["cache"].unsqueeze(2).split([LATENT, ROPE], -1)
    return functools.partial(
        peers.vllm_flash_attention().flash_attn_varlen_func,
        *(call["q_rope"], rope, latent, batch.max_queries, batch.starts, batch.max_keys),
        seqused_k=batch.keys,
        q_v=call["q_latent"],
        softmax_scale=SCALE,
        causal=True,
        block_table=batch.table,
        fa_version=3,
    )


def _sdpa(call: Call) -> Run:
    q, rows = joined(call["q_latent"], call["q_rope"]), call["cache"].unsqueeze(2)
    return bind_sdpa(q, rows, rows[..., :LATENT], batch_of(call), SCALE)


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
