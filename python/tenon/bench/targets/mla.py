"""Latent attention at decode, on the cache of DeepSeek-V3 and Kimi-K3."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import check_rows, sample
from tenon.bench.target import Call, Peer, Setup, Target, Work, fp8_type, randn

LATENT, ROPE, PAGE = 512, 64, 64
ROW = LATENT + ROPE
SCALE = 192**-0.5
FP8_SCALE = 1 / 16


class LatentDecode(NamedTuple):
    """Each sequence has `queries` new tokens, which its `length` includes."""

    batch: int
    length: int
    heads: int
    queries: int = 1
    fp8: bool = False
    page: int = PAGE

    def __str__(self) -> str:
        return f"{self.batch} x {self.length}, {self.heads}, {self.queries}"

    def work(self) -> Work:
        rows = self.batch * self.queries * self.heads
        cache = (1 if self.fp8 else 2) * self.batch * self.length * ROW
        return Work(2 * rows * ROW + cache, 2 * rows * LATENT, 2 * rows * self.length * (ROW + LATENT))


class PagedCache(NamedTuple):
    """Latent rows [blocks, page, ROW], with a row of `table` for each sequence."""

    rows: Tensor
    scale: Tensor | None
    table: Tensor
    lengths: Tensor


def draw_cache(shape: LatentDecode, device: torch.device) -> PagedCache:
    """Draw standard normal rows in shuffled pages."""
    blocks = shape.batch * -(-shape.length // shape.page)
    rows, scale = randn(device, blocks, shape.page, ROW), None
    if shape.fp8:
        rows, scale = rows.div_(FP8_SCALE).to(fp8_type(device)), torch.full((1,), FP8_SCALE, device=device)
    table = torch.randperm(blocks, dtype=torch.int32, device=device).view(shape.batch, -1)
    return PagedCache(rows, scale, table, table.new_full((shape.batch,), shape.length))


def check_attention(out: Tensor, q: Tensor, cache: PagedCache) -> None:
    """Check a few sequences of out [batch, queries, heads, LATENT], for q [batch, queries, heads, ROW]."""
    starts = cache.table.new_tensor([0, q.shape[1]])
    for b in sample(len(q)):
        expected = reference.mla_attention(
            *(q[b, ..., :LATENT], q[b, ..., LATENT:], cache.rows),
            *(cache.table[b : b + 1], cache.lengths[b : b + 1]),
            scale=SCALE,
            cu_seqlens_q=starts,
            kv_scale=cache.scale,
        )
        check_rows(f"sequence {b}", out[b], expected)


_Bind = Callable[[Tensor, PagedCache], Callable[[], Tensor]]


def _draw(bind: _Bind, shape: LatentDecode, device: torch.device) -> Call:
    q, cache = randn(device, shape.batch, shape.queries, shape.heads, ROW), draw_cache(shape, device)
    return Call(bind(q, cache), lambda out: check_attention(out, q, cache))


def bind_tenon(q: Tensor, cache: PagedCache) -> Callable[[], Tensor]:
    """Pages of 1 come as one list, as vLLM gives them."""
    batch, queries = q.shape[:2]
    sequences = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    table: Tensor | tenon.PageList = cache.table
    if cache.rows.shape[1] == 1:
        table = tenon.PageList(cache.table.flatten(), sequences * cache.table.shape[1])
    q_latent, q_rope = q.flatten(0, 1).split([LATENT, ROPE], -1)
    starts = sequences * queries if queries > 1 else None
    return lambda: tenon.mla_attention(
        *(q_latent, q_rope, cache.rows, table, cache.lengths),
        scale=SCALE,
        cu_seqlens_q=starts,
        max_query_len=queries,
        kv_scale=cache.scale,
        out=q_latent.new_empty(q_latent.shape),
    ).unflatten(0, (batch, queries))


def bind_flash_mla(q: Tensor, cache: PagedCache) -> Callable[[], Tensor]:
    """The plan is not timed. FlashMLA fills it in at its first use, so that call is made here."""
    flash = peers.flash_mla()
    plan = flash.get_mla_metadata(cache.lengths, q.shape[1] * q.shape[2], 1)
    arguments = q, cache.rows.unsqueeze(2), cache.table, cache.lengths, LATENT, *plan
    attend = functools.partial(flash.flash_mla_with_kvcache, *arguments, softmax_scale=SCALE, causal=True)
    attend()
    return lambda: attend()[0]


def _aiter(q: Tensor, cache: PagedCache) -> Callable[[], Tensor]:
    """AITER takes a list of every token's slot, as pages of 1."""
    (batch, queries, heads, _), page, length = q.shape, cache.rows.shape[1], int(cache.lengths[0])
    counting = functools.partial(torch.arange, dtype=torch.int32, device=q.device)
    slots = (cache.table[..., None] * page + counting(page)).flatten(1)[:, :length].flatten()
    starts = counting(batch + 1)
    description = starts * queries, starts * length, slots, torch.ones_like(cache.lengths), queries
    decode, rows = aiter("mla").mla_decode_fwd, cache.rows.view(-1, 1, 1, ROW)

    def run() -> Tensor:
        out = q.new_empty(batch, queries, heads, LATENT)
        decode(q.flatten(0, 1), rows, out.flatten(0, 1), *description, sm_scale=SCALE, kv_scale=cache.scale)
        return out

    return run


def _eager(q: Tensor, cache: PagedCache) -> Callable[[], Tensor]:
    """Two batched products on a cache with no pages. All heads share the keys, so they pose as queries."""
    queries, heads = q.shape[1:3]
    keys = cache.rows[cache.table].flatten(1, 2)[:, : int(cache.lengths[0])].contiguous()
    mask = q.new_full((queries, keys.shape[1]), -torch.inf).triu(keys.shape[1] - queries + 1)
    mask = mask.repeat_interleave(heads, 0).float()

    def run() -> Tensor:
        rows = keys.float()  # Scores in bf16 would be too coarse.
        scores = torch.baddbmm(mask, q.flatten(1, 2).float(), rows.mT, alpha=SCALE)
        return (scores.softmax(-1) @ rows[..., :LATENT]).to(q.dtype).view(-1, queries, heads, LATENT)

    return run


def _bf16(shape: LatentDecode) -> LatentDecode:
    return shape._replace(fp8=False)


_FEW_HEADS = [
    LatentDecode(1, 8192, 16),
    LatentDecode(8, 8192, 12),
    LatentDecode(8, 8192, 12, 4),
    LatentDecode(64, 4096, 16),
    LatentDecode(1, 131072, 16),
]
_ALL_HEADS = [LatentDecode(64, 4096, 128), LatentDecode(64, 4096, 128, 2)]
_CPU_SHAPES = [LatentDecode(1, 4096, 16), LatentDecode(4, 1024, 12, 4)]

_TENON = functools.partial(_draw, bind_tenon)
_FLASH = Peer("FlashMLA, bf16", functools.partial(_draw, bind_flash_mla), _bf16, peers.flash_mla)
_EAGER = Peer("PyTorch eager, unpaged", functools.partial(_draw, _eager), shape=_bf16)
_FULL_PAGES = Peer[LatentDecode]("Tenon, pages of 64", _TENON, shape=lambda shape: shape._replace(page=PAGE))
_LABEL = "batch x length, heads, query tokens"

TARGETS = [
    Target(
        "mla-few-heads",
        f"bf16 cache, {_LABEL}",
        _TENON,
        gpu=Setup(_FEW_HEADS, _FLASH),
        cpu=Setup(_CPU_SHAPES, _EAGER),
        floor=1.1,
        goal=1.5,
        aiter=functools.partial(_draw, _aiter),
    ),
    Target(
        "mla-fp8",
        f"fp8 cache, {_LABEL}",
        _TENON,
        gpu=Setup([shape._replace(fp8=True) for shape in _FEW_HEADS], _FLASH),
        cpu=Setup([shape._replace(fp8=True) for shape in _CPU_SHAPES], _EAGER),
        floor=1.6,
        goal=2.3,
        aiter=functools.partial(_draw, _aiter),
    ),
    Target(
        "mla-128-heads",
        f"bf16 cache, {_LABEL}",
        _TENON,
        gpu=Setup(_ALL_HEADS, _FLASH),
        cpu=Setup([LatentDecode(2, 512, 128), LatentDecode(2, 512, 128, 2)], _EAGER),
        floor=0.85,
        goal=1.05,
        aiter=functools.partial(_draw, _aiter),
    ),
    Target(
        "mla-page-1",
        f"shuffled pages of 1, {_LABEL}",
        _TENON,
        gpu=Setup([s._replace(page=1) for s in (*_FEW_HEADS, LatentDecode(64, 4096, 128))], _FULL_PAGES),
        cpu=Setup([shape._replace(page=1) for shape in _CPU_SHAPES], _FULL_PAGES),
        floor=1 / 1.15,
        cliff=True,
        aiter=functools.partial(_draw, _aiter),
    ),
]
