"""Causal attention on shuffled pages of 16, in bf16 and fp8, over the batches that a server makes."""

import functools
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import KvCache, reference
from tenon.bench import peers
from tenon.bench.grids.batch import Batch, Sequences, bind_sdpa, draw_batch, oldest_key, visible_pairs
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
from tenon.bench.target import Work, fp8_type, randn
from tenon.bench.targets.attention import PAGE

_FP8_SCALE = 1 / 16
_CHECKED_QUERIES = 4
_LARGEST_DRAWN_CACHE = 2**30  # Bytes, in bf16


class Heads(NamedTuple):
    query: int
    kv: int
    key_size: int = 128
    value_size: int = 128

    def __str__(self) -> str:
        value = f"/{self.value_size}" * (self.value_size != self.key_size)
        return f"{self.query}/{self.kv} x {self.key_size}{value}"


class Attention(NamedTuple):
    """A query sees `window` keys, or with 0 all before it. Only whole prompts can be not `paged`."""

    parts: tuple[Sequences, ...]
    heads: Heads
    window: int = 0
    fp8: bool = False
    paged: bool = True

    def __str__(self) -> str:
        notes = f", w{self.window}" * bool(self.window) + ", unpaged" * (not self.paged)
        return f"{' + '.join(map(str, self.parts))}, {self.heads}{notes}"

    def lengths(self) -> list[tuple[int, int]]:
        return [sequence for part in self.parts for sequence in part.lengths()]

    def work(self) -> Work:
        heads, kv_heads, key_size, value_size = self.heads
        lengths, width = self.lengths(), key_size + value_size
        rows = heads * sum(queries for queries, _ in lengths)
        read = sum(keys - oldest_key(queries, keys, self.window) for queries, keys in lengths)
        pairs = sum(visible_pairs(*sequence, self.window) for sequence in lengths)
        cache = (1 if self.fp8 else 2) * read * kv_heads * width
        return Work(2 * rows * key_size + cache, 2 * rows * value_size, 2 * heads * pairs * width)


class Inputs(NamedTuple):
    """With an fp8 cache, q holds only values that fp8 has too, so a peer may take it in either type."""

    shape: Attention
    q: Tensor
    cache: KvCache
    batch: Batch

    @property
    def window(self) -> tuple[int, int]:
        return (self.shape.window - 1, 0) if self.shape.window else (-1, -1)

    def bind(self) -> Run:
        q, cache, batch = self.q, self.cache, self.batch
        options: dict[str, Any] = {"max_query_len": batch.max_queries, "causal": True, "window": self.window}
        options["out"] = q.new_empty((*q.shape[:2], cache.v.shape[-1]))
        if not self.shape.paged:
            k, v = cache.k.flatten(0, 1), cache.v.flatten(0, 1)
            return functools.partial(tenon.varlen_attention, q, k, v, batch.starts, batch.starts, **options)
        return functools.partial(
            tenon.paged_attention, q, cache, batch.table, batch.keys, cu_seqlens_q=batch.starts, **options
        )

    def judge(self) -> Check:
        """Sample the ends of the first, last and longest sequences, and the start of the longest prompt."""
        queries, keys = zip(*self.batch.lengths, strict=True)
        spans = {(b, queries[b]) for b in (0, len(keys) - 1, keys.index(max(keys)))}
        spans.add((queries.index(max(queries)), min(max(queries), _CHECKED_QUERIES)))
        return check_samples([self._sample(b, end) for b, end in sorted(spans)])

    def _sample(self, b: int, end: int) -> Sample:
        """Return the last few of the first `end` queries of sequence b."""
        start, first = sum(queries for queries, _ in self.batch.lengths[:b]), max(end - _CHECKED_QUERIES, 0)
        rows, later = slice(start + first, start + end), self.batch.lengths[b][0] - end
        table, keys = self.batch.table[b : b + 1], self.batch.keys[b : b + 1] - later
        expected = reference.paged_attention(self.q[rows], self.cache, table, keys, window=self.window)
        return Sample(f"sequence {b} from query {first}", rows, expected)


def _draw(shape: Attention, count: int, device: torch.device) -> list[Inputs]:
    def queries(*sizes: int) -> Tensor:
        return randn(device, *sizes).to(fp8_type(device)).bfloat16() if shape.fp8 else randn(device, *sizes)

    def entries(*sizes: int) -> Tensor:
        values = randn(device, *sizes)
        return values.div_(_FP8_SCALE).to(fp8_type(device)) if shape.fp8 else values

    heads, batch = shape.heads, draw_batch(shape.lengths(), PAGE, device, shape.window, shape.paged)
    scale = torch.full((1,), _FP8_SCALE, device=device) if shape.fp8 else None
    qs = sliced(queries, count, sum(new for new, _ in batch.lengths), heads.query, heads.key_size)
    ks, vs = (sliced(entries, count, batch.blocks, PAGE, heads.kv, size) for size in heads[2:])
    caches = (KvCache(k, v, "nhd", scale, scale) for k, v in zip(ks, vs, strict=True))
    return [Inputs(shape, q, cache, batch) for q, cache in zip(qs, caches, strict=True)]


def _flash(inputs: Inputs) -> Run:
    """On an fp8 cache it needs q in fp8 too. That conversion is not timed."""
    shape, q, cache, batch = inputs
    k, v = cache.k, cache.v
    options: dict[str, Any] = {"causal": True, "window_size": list(inputs.window), "fa_version": 3}
    if shape.paged:
        options |= {"seqused_k": batch.keys, "block_table": batch.table}
    else:
        k, v, options["cu_seqlens_k"] = k.flatten(0, 1), v.flatten(0, 1), batch.starts
    if cache.k_scale is not None:
        one, scale = (
            x.expand(len(batch.keys), shape.heads.kv) for x in (torch.ones_like(cache.k_scale), cache.k_scale)
        )
        q, options = q.to(k.dtype), options | {"q_descale": one, "k_descale": scale, "v_descale": scale}
    attend = peers.vllm_flash_attention().flash_attn_varlen_func
    return functools.partial(attend, q, k, v, batch.max_queries, batch.starts, batch.max_keys, **options)


def _sdpa(inputs: Inputs) -> Run:
    shape, q, cache, batch = inputs
    k, v = (x.bfloat16() * (_FP8_SCALE if shape.fp8 else 1) for x in (cache.k, cache.v))
    return bind_sdpa(q, k, v, batch, None, shape.window)


def _even(batch: int, queries: int, keys: int, heads: Heads, window: int = 0) -> Attention:
    return Attention((Sequences(batch, queries, keys),), heads, window)


def _uneven(batch: int, queries: int, longest: int, heads: Heads) -> Attention:
    return Attention((Sequences(batch, queries, longest, uneven=True),), heads)


def _mixed(decodes: Sequences, queries: int, keys: int, heads: Heads) -> Attention:
    return Attention((decodes, Sequences(1, queries, keys)), heads)


_LLAMA, _QWEN_MOE, _ONE_RANK = Heads(32, 8), Heads(32, 4), Heads(8, 1)
_GPT_OSS, _QWEN_NEXT, _MIMO = Heads(64, 8, 64, 64), Heads(16, 2, 256, 256), Heads(64, 4, 192, 128)
_EXPANDED_MLA = Heads(16, 16, 192, 128)

_GPU_SHAPES = [
    # Decode
    *(_even(batch, 1, keys, _LLAMA) for batch, keys in [(1, 1024), (8, 1024), (64, 1024), (256, 1024)]),
    *(_even(batch, 1, keys, _LLAMA) for batch, keys in [(1, 32768), (8, 8192), (64, 4096)]),
    *(_even(32, 1, 4096, heads) for heads in (Heads(8, 8), Heads(16, 8), Heads(28, 4), Heads(32, 2))),
    *(_even(32, 1, 4096, heads) for heads in (_ONE_RANK, _QWEN_NEXT, _MIMO)),
    _even(64, 1, 4096, _GPT_OSS),
    *(_uneven(batch, 1, 32768, _LLAMA) for batch in (8, 128)),
    *(_uneven(32, 1, 65536, heads) for heads in (_ONE_RANK, _GPT_OSS)),
    # Windows
    _even(64, 1, 4096, _GPT_OSS, window=128),
    _even(16, 1, 16384, _LLAMA, window=4096),
    _even(2, 4096, 4096, _GPT_OSS, window=128),
    _even(1, 2048, 16384, _QWEN_NEXT, window=1024),
    # Draft tokens
    *(_even(32, queries, 4096, _QWEN_MOE) for queries in (2, 4, 8)),
    _even(4, 3, 8192, _LLAMA),
    _uneven(32, 5, 16384, _GPT_OSS),
    # Decodes with a prompt
    _mixed(Sequences(63, 1, 4096), 1024, 4096, _LLAMA),
    _mixed(Sequences(7, 1, 32768), 256, 256, _LLAMA),
    _mixed(Sequences(127, 1, 1024), 800, 800, _QWEN_MOE),
    _mixed(Sequences(31, 1, 16384, uneven=True), 2048, 2048, _GPT_OSS),
    # A few new tokens on a long context, and chunks of a prompt
    *(_even(1, queries, 32768, _LLAMA) for queries in (17, 48, 256)),
    _even(4, 128, 16384, _ONE_RANK),
    _even(1, 2048, 16384, _LLAMA),
    _even(1, 512, 8192, _QWEN_MOE),
    _even(1, 1024, 8192, _MIMO),
    # Whole prompts
    *(_even(batch, tokens, tokens, _LLAMA) for batch, tokens in [(1, 512), (32, 256), (2, 4096)]),
    *(_even(2, 4096, 4096, heads) for heads in (_GPT_OSS, _QWEN_NEXT, _EXPANDED_MLA)),
]
_CPU_SHAPES = [
    _uneven(4, 1, 600, Heads(8, 2)),
    _even(2, 3, 300, Heads(8, 1, 64, 64), window=40),
    _mixed(Sequences(3, 1, 200), 40, 100, Heads(4, 2, 256, 256)),
    _even(2, 48, 48, Heads(2, 2, 192, 128)),
]


def _gpu_shape(random: Random) -> Attention:
    kv_heads, group = random.choice([1, 2, 4, 8]), random.randint(1, 16)
    heads = Heads(kv_heads * group, kv_heads, *random.choice([(64, 64), (128, 128), (192, 128), (256, 256)]))
    room = _LARGEST_DRAWN_CACHE // (2 * kv_heads * (heads.key_size + heads.value_size))
    batch, context = log_uniform(random, 1, 256), log_uniform(random, 4096, 32768)
    decodes = Sequences(batch, 1, log_uniform(random, 256, min(room // batch, 32768)), random.random() < 0.5)
    prompt = log_uniform(random, 128, 4096)
    parts = random.choice(
        [
            (decodes,),
            (decodes._replace(queries=random.randint(2, 8)),),
            (decodes, Sequences(1, prompt, prompt)),
            (Sequences(1, log_uniform(random, 17, 256), context),),
            (Sequences(1, min(prompt, 2048), context),),
            (Sequences(log_uniform(random, 1, 8192 // prompt), prompt, prompt),),
        ]
    )
    return Attention(parts, heads, window=log_uniform(random, 128, 4096) if random.random() < 0.2 else 0)


def _cpu_shape(random: Random) -> Attention:
    sizes = random.randint(1, 4), log_uniform(random, 1, 32), log_uniform(random, 32, 512)
    return _even(*sizes, Heads(random.randint(1, 8), 1))


def _grid(fp8: bool, floor: Ratios, goal: Ratios) -> Grid[Attention, Inputs]:
    gpu, cpu = ([shape._replace(fp8=fp8) for shape in shapes] for shapes in (_GPU_SHAPES, _CPU_SHAPES))
    if not fp8:  # Latent attention's prompts do not go through a cache.
        gpu[-1], cpu[-1] = gpu[-1]._replace(paged=False), cpu[-1]._replace(paged=False)
    # In fp8 it rounds the softmax weights to e4m3, which moves a typical element by 3% of its row's RMS.
    flash = Rival("FlashAttention-3", _flash, peers.vllm_flash_attention, slack=15 if fp8 else 1)
    return Grid(
        "attn-fp8-grid" if fp8 else "attn-grid",
        f"{'fp8' if fp8 else 'bf16'} cache, batch x queries:keys, heads, window",
        _draw,
        gpu=Cases(gpu, lambda random: _gpu_shape(random)._replace(fp8=fp8), [flash]),
        cpu=Cases(
            cpu, lambda random: _cpu_shape(random)._replace(fp8=fp8), [Rival("PyTorch SDPA, unpaged", _sdpa)]
        ),
        floor=floor,
        goal=goal,
    )


GRIDS = [
    _grid(fp8=False, floor=Ratios(1.08, 0.92), goal=Ratios(1.25, 1.0)),
    _grid(fp8=True, floor=Ratios(1.15, 0.85), goal=Ratios(1.4, 1.0)),
]
