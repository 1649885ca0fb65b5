"""Causal attention in bf16 and fp8, mostly on shuffled pages of 16, over the batches that a server makes."""

import functools
from random import Random
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tenon
from tenon import KvCache, reference
from tenon._testing import models
from tenon._testing.models import Heads
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, Sample, check_samples, sample
from tenon.bench.draw import FP8_SCALE, draw_entries, fp8_type, log_uniform, randn, sliced
from tenon.bench.target import Cases, Grid, Peer, Ratios, Run, Setup, Target, Work
from tenon.bench.targets.batch import Batch, Sequences, bind_sdpa, draw_batch, oldest_key, visible_pairs

PAGE = 16

_AITER_PARTITION = 256
_LARGEST_DRAWN_CACHE = 2**30  # Bytes, in bf16


class Attention(NamedTuple):
    """A query sees `window` keys, or with 0 all before it.

    K and V have pages of their own, or are "packed" into the same as in vLLM, or are "unpaged". Tenon gets a
    packed cache as at pure decode, with no `cu_seqlens_q`, and unpaged keys only for whole prompts.
    """

    parts: tuple[Sequences, ...]
    heads: Heads
    window: int = 0
    fp8: bool = False
    layout: Literal["paged", "packed", "unpaged"] = "paged"

    def __str__(self) -> str:
        notes = f", w{self.window}" * bool(self.window) + ", unpaged" * (self.layout == "unpaged")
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

    def draw(self, count: int, device: torch.device) -> list["Inputs"]:
        heads, paged, packed = self.heads, self.layout != "unpaged", self.layout == "packed"

        def queries(*sizes: int) -> Tensor:
            values = randn(device, *sizes)
            return values.to(fp8_type(device)).bfloat16() if self.fp8 and not packed else values

        page = PAGE if paged else 1
        batch = draw_batch(self.lengths(), page, device, self.window, shuffle=paged)
        qs = sliced(queries, count, sum(new for new, _ in batch.lengths), heads.query, heads.key_size)
        entries = functools.partial(draw_entries, self.fp8, device)
        scale = torch.full((1,), FP8_SCALE, device=device) if self.fp8 else None
        if packed:
            kvs = sliced(entries, count, batch.blocks, heads.kv, page, 2 * heads.key_size)
            caches = [unpack(kv, scale) for kv in kvs]
        else:
            ks, vs = (sliced(entries, count, batch.blocks, page, heads.kv, size) for size in heads[2:])
            caches = [KvCache(k, v, "nhd", scale, scale) for k, v in zip(ks, vs, strict=True)]
        return [Inputs(self, q, cache, batch) for q, cache in zip(qs, caches, strict=True)]


class Inputs(NamedTuple):
    """With "paged" fp8, q holds only values that fp8 has too, so a peer may take it in either type."""

    shape: Attention
    q: Tensor
    cache: KvCache
    batch: Batch

    @property
    def window(self) -> tuple[int, int]:
        return (self.shape.window - 1, 0) if self.shape.window else (-1, -1)

    def bind(self) -> Run:
        shape, q, cache, batch = self
        if shape.layout == "packed":
            return functools.partial(tenon.paged_attention, q, cache, batch.table, batch.keys)
        options: dict[str, Any] = {"max_query_len": batch.max_queries, "causal": True, "window": self.window}
        if shape.layout == "unpaged":
            k, v = cache.k.flatten(0, 1), cache.v.flatten(0, 1)
            attend = functools.partial(tenon.varlen_attention, q, k, v, batch.starts, batch.starts)
        else:
            attend = functools.partial(
                tenon.paged_attention, q, cache, batch.table, batch.keys, cu_seqlens_q=batch.starts
            )
        return lambda: attend(**options, out=q.new_empty((*q.shape[:2], shape.heads.value_size)))

    def judge(self, thorough: bool) -> Check:
        """Sample the ends of the first, last and longest sequences, and the start of the longest prompt.

        A `thorough` check takes longer spans, and the start, middle and end of a few sequences too. A result
        is [tokens, heads, D], or [batch, queries, heads, D].
        """
        (queries, keys), count = zip(*self.batch.lengths, strict=True), 96 if thorough else 4
        spans = {(b, queries[b]) for b in (0, len(keys) - 1, keys.index(max(keys)))}
        spans.add((queries.index(max(queries)), min(max(queries), count)))
        for b in sample(len(keys)) if thorough else ():
            spans |= {(b, min(end, queries[b])) for end in (count, (queries[b] + count) // 2, queries[b])}
        check = check_samples([self._sample(b, max(end - count, 0), end) for b, end in sorted(spans)])
        return lambda out, slack: check(out.flatten(0, -3), slack)

    def _sample(self, b: int, first: int, end: int) -> Sample:
        """Return the queries of sequence b from `first` to `end`."""
        start = sum(queries for queries, _ in self.batch.lengths[:b])
        rows, later = slice(start + first, start + end), self.batch.lengths[b][0] - end
        table, keys = self.batch.table[b : b + 1], self.batch.keys[b : b + 1] - later
        expected = reference.paged_attention(self.q[rows], self.cache, table, keys, window=self.window)
        return Sample(f"sequence {b} from query {first}", rows, expected)


def unpack(kv: Tensor, scale: Tensor | None = None) -> KvCache:
    """View vLLM's packed cache [blocks, heads, page, 2D]."""
    k, v = kv.chunk(2, -1)
    return KvCache(k, v, "hnd", scale, scale)


def _flash(inputs: Inputs) -> Run:
    """On an fp8 cache it needs q in fp8 too. That conversion is not timed."""
    shape, q, cache, batch = inputs
    k, v = cache.k, cache.v
    options: dict[str, Any] = {"causal": True, "window_size": list(inputs.window), "fa_version": 3}
    if shape.layout == "paged":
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


def _flash_prefill(inputs: Inputs) -> Run:
    if not (flash := peers.stand_alone(peers.FLASH_ATTENTION)):
        return _flash(inputs)
    return functools.partial(flash.flash_attn_varlen_func, *_varlen_arguments(inputs), causal=True)


def _flash_decode(inputs: Inputs) -> Run:
    """The plan is made once, and is not timed: an engine shares it between layers."""
    shape, q, cache, batch = inputs
    flash, longest = peers.flash_attention(), batch.table.shape[1] * PAGE
    k, v = cache.k.transpose(1, 2), cache.v.transpose(1, 2)
    starts = None if peers.stand_alone(peers.FLASH_ATTENTION) else batch.starts
    sizes = len(q), 1, longest, *shape.heads[:3], batch.keys
    plan = flash.get_scheduler_metadata(*sizes, cu_seqlens_q=starts, page_size=PAGE)
    if starts is None:
        options = {"cache_seqlens": batch.keys, "page_table": batch.table, "scheduler_metadata": plan}
        return functools.partial(flash.flash_attn_with_kvcache, q[:, None], k, v, **options)
    options = {"seqused_k": batch.keys, "block_table": batch.table, "scheduler_metadata": plan}
    return functools.partial(
        flash.flash_attn_varlen_func, q, k, v, 1, starts, longest, fa_version=3, **options
    )


def _varlen_arguments(inputs: Inputs) -> tuple[object, ...]:
    """Return whole prompts as the original FlashAttention takes them, and AITER after it."""
    _, q, cache, batch = inputs
    k, v = cache.k.flatten(0, 1), cache.v.flatten(0, 1)
    return q, k, v, batch.starts, batch.starts, batch.max_queries, batch.max_keys


def _aiter_prefill(inputs: Inputs) -> Run:
    return functools.partial(aiter().flash_attn_varlen_func, *_varlen_arguments(inputs), causal=True)


def _aiter_decode(inputs: Inputs) -> Run:
    """The caller provides each partition of the keys with room for a result, a maximum and a sum."""
    shape, q, cache, batch = inputs
    size, parts = shape.heads.key_size, len(q) * shape.heads.query * -(-batch.max_keys // _AITER_PARTITION)
    workspace = torch.empty(parts * (2 * size + 8), dtype=torch.uint8, device=q.device)
    scale = torch.ones(1, device=q.device) if cache.k_scale is None else cache.k_scale

    def run() -> Tensor:
        out = torch.empty_like(q)
        aiter().paged_attention_v1(
            *(out, workspace, q, cache.k, cache.v, size**-0.5, batch.table, None, batch.keys, batch.max_keys),
            *(None, "fp8" if shape.fp8 else "auto", "NHD", 0.0, scale, scale, None, _AITER_PARTITION),
        )
        return out

    return run


def _dense_sdpa(name: str, backend: SDPBackend) -> Peer:
    """Give PyTorch its own layout for sequences of one length: contiguous [batch, heads, tokens, D]."""

    def bind(inputs: Inputs) -> Run:
        operands = inputs.q, inputs.cache.k, inputs.cache.v
        by_head = (x.view(len(inputs.batch.keys), -1, *x.shape[-2:]).transpose(1, 2) for x in operands)
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in by_head)
        prompt = q.shape[2] > 1
        # At decode the CPU kernel reads the cache once for each head, unless a group's heads pose as queries.
        given_q = q.view(*k.shape[:2], -1, q.shape[3]) if q.is_cpu and not prompt else q

        def run() -> Tensor:
            with sdpa_kernel(backend):
                # PyTorch's mask is aligned to the first key, so a lone query must go without it.
                out = scaled_dot_product_attention(given_q, k, v, is_causal=prompt, enable_gqa=True)
            return out.reshape(q.shape).transpose(1, 2)

        return run

    return Peer(name, bind, shape=lambda shape: shape._replace(layout="unpaged"))


def _sdpa(inputs: Inputs) -> Run:
    shape, q, cache, batch = inputs
    k, v = (x.bfloat16() * (FP8_SCALE if shape.fp8 else 1) for x in (cache.k, cache.v))
    return bind_sdpa(q, k, v, batch, None, shape.window)


def _even(batch: int, queries: int, keys: int, heads: Heads, window: int = 0) -> Attention:
    return Attention((Sequences(batch, queries, keys),), heads, window)


def _uneven(batch: int, queries: int, longest: int, heads: Heads) -> Attention:
    return Attention((Sequences(batch, queries, longest, uneven=True),), heads)


def _mixed(decodes: Sequences, queries: int, keys: int, heads: Heads) -> Attention:
    return Attention((decodes, Sequences(1, queries, keys)), heads)


def _prefills(*sizes: tuple[int, int]) -> list[Attention]:
    return [_even(batch, tokens, tokens, _QWEN)._replace(layout="unpaged") for batch, tokens in sizes]


def _decodes(*sizes: tuple[int, int], fp8: bool = False) -> list[Attention]:
    return [_even(batch, 1, keys, _QWEN)._replace(fp8=fp8, layout="packed") for batch, keys in sizes]


def _label(shape: Attention) -> str:
    return f"{shape.parts[0].batch} x {shape.parts[0].keys}"


_QWEN, _QWEN_MOE, _QWEN_NEXT = models.QWEN3_8B.heads, models.QWEN3_30B.heads, models.QWEN3_5_35B.heads
_GPT_OSS, _MIMO = models.GPT_OSS_20B.heads, models.MIMO.heads
_ONE_RANK, _EXPANDED_MLA = models.LLAMA_70B.rank(8).heads, models.DEEPSEEK_V3.rank(8).heads

_SDPA = "PyTorch SDPA", SDPBackend.FLASH_ATTENTION
_VENDOR = _SDPA if torch.version.hip else ("cuDNN", SDPBackend.CUDNN_ATTENTION)
_BF16_CACHE = Peer("Tenon, bf16 cache", shape=lambda shape: shape._replace(fp8=False))
_AITER_DECODE = Peer("AITER", _aiter_decode, shape=lambda shape: shape._replace(layout="paged"))

TARGETS = [
    Target(
        "attn-prefill",
        "causal varlen, heads 32/8 x 128, batch x length",
        gpu=Setup(
            _prefills((16, 1024), (4, 4096), (1, 16384)),
            _dense_sdpa(*_VENDOR),
            Peer("FlashAttention-3", _flash_prefill, peers.flash_attention),
        ),
        cpu=Setup(_prefills((2, 128), (1, 256)), _dense_sdpa(*_SDPA)),
        floor=0.9,
        goal=1.1,
        aiter=Peer("AITER", _aiter_prefill),
        label=_label,
    ),
    Target(
        "attn-decode",
        "shuffled pages of 16, heads 32/8 x 128, batch x length",
        gpu=Setup(
            _decodes((1, 8192), (8, 8192), (64, 4096), (256, 1024)),
            _dense_sdpa(f"{_VENDOR[0]}, unpaged", _VENDOR[1]),
            Peer("FlashAttention-3", _flash_decode, peers.flash_attention),
        ),
        cpu=Setup(_decodes((1, 4096), (16, 512)), _dense_sdpa(f"{_SDPA[0]}, unpaged", _SDPA[1])),
        floor=1.0,
        goal=1.12,
        aiter=_AITER_DECODE,
        label=_label,
    ),
    Target(
        "attn-decode-fp8",
        "attn-decode on an fp8 cache, batch x length",
        gpu=Setup(_decodes((64, 4096), fp8=True), _BF16_CACHE),
        cpu=Setup(_decodes((16, 512), fp8=True), _BF16_CACHE),
        floor=1.6,
        aiter=_AITER_DECODE,
        label=_label,
    ),
]

_GPU_SHAPES = [
    # Decode
    *(_even(batch, 1, keys, _QWEN) for batch, keys in [(1, 1024), (8, 1024), (64, 1024), (256, 1024)]),
    *(_even(batch, 1, keys, _QWEN) for batch, keys in [(1, 32768), (8, 8192), (64, 4096)]),
    *(_even(32, 1, 4096, heads) for heads in (Heads(8, 8), Heads(16, 8), Heads(28, 4), Heads(32, 2))),
    *(_even(32, 1, 4096, heads) for heads in (_ONE_RANK, _QWEN_NEXT, _MIMO)),
    _even(64, 1, 4096, _GPT_OSS),
    *(_uneven(batch, 1, 32768, _QWEN) for batch in (8, 128)),
    *(_uneven(32, 1, 65536, heads) for heads in (_ONE_RANK, _GPT_OSS)),
    # Windows
    _even(64, 1, 4096, _GPT_OSS, window=128),
    _even(16, 1, 16384, _QWEN, window=4096),
    _even(2, 4096, 4096, _GPT_OSS, window=128),
    _even(1, 2048, 16384, _QWEN_NEXT, window=1024),
    # Draft tokens
    *(_even(32, queries, 4096, _QWEN_MOE) for queries in (2, 4, 8)),
    _even(4, 3, 8192, _QWEN),
    _uneven(32, 5, 16384, _GPT_OSS),
    # Decodes with a prompt
    _mixed(Sequences(63, 1, 4096), 1024, 4096, _QWEN),
    _mixed(Sequences(7, 1, 32768), 256, 256, _QWEN),
    _mixed(Sequences(127, 1, 1024), 800, 800, _QWEN_MOE),
    _mixed(Sequences(31, 1, 16384, uneven=True), 2048, 2048, _GPT_OSS),
    # A few new tokens on a long context, and chunks of a prompt
    *(_even(1, queries, 32768, _QWEN) for queries in (17, 48, 256)),
    _even(4, 128, 16384, _ONE_RANK),
    _even(1, 2048, 16384, _QWEN),
    _even(1, 512, 8192, _QWEN_MOE),
    _even(1, 1024, 8192, _MIMO),
    # Whole prompts
    *(_even(batch, tokens, tokens, _QWEN) for batch, tokens in [(1, 512), (32, 256), (2, 4096)]),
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


def _grid(fp8: bool, floor: Ratios, goal: Ratios) -> Grid:
    gpu, cpu = ([shape._replace(fp8=fp8) for shape in shapes] for shapes in (_GPU_SHAPES, _CPU_SHAPES))
    if not fp8:  # Latent attention's prompts do not go through a cache.
        gpu[-1], cpu[-1] = gpu[-1]._replace(layout="unpaged"), cpu[-1]._replace(layout="unpaged")
    # In fp8 it rounds the softmax weights to e4m3, which moves a typical element by 3% of its row's RMS.
    flash = Peer("FlashAttention-3", _flash, peers.vllm_flash_attention, slack=15 if fp8 else 1)
    return Grid(
        "attn-fp8-grid" if fp8 else "attn-grid",
        f"{'fp8' if fp8 else 'bf16'} cache, batch x queries:keys, heads, window",
        gpu=Cases(gpu, lambda random: _gpu_shape(random)._replace(fp8=fp8), [flash]),
        cpu=Cases(
            cpu, lambda random: _cpu_shape(random)._replace(fp8=fp8), [Peer("PyTorch SDPA, unpaged", _sdpa)]
        ),
        floor=floor,
        goal=goal,
    )


GRIDS = [
    _grid(fp8=False, floor=Ratios(1.08, 0.92), goal=Ratios(1.25, 1.0)),
    _grid(fp8=True, floor=Ratios(1.15, 0.85), goal=Ratios(1.4, 1.0)),
]
