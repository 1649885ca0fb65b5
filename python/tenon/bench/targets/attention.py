"""Causal attention in bf16 and fp8, mostly on shuffled pages of 16, over the batches that a server makes."""

import functools
from random import Random
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tenon import KvCache
from tenon._testing import models
from tenon._testing.attention import paged_call, varlen_call
from tenon._testing.call import Call
from tenon._testing.models import Heads
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import Check
from tenon.bench.draw import into_out, log_uniform, own_fp8
from tenon.bench.target import Cases, Grid, Peer, Ratios, Run, Setup, Target, Work
from tenon.bench.targets.batch import (
    Batch,
    Sequences,
    batch_of,
    bind_sdpa,
    judge_batch,
    oldest_key,
    visible_pairs,
)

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

    def build(self) -> Call:
        """With "paged" fp8, q holds only values that fp8 has too, so a peer may take it in either type."""
        queries, keys = zip(*self.lengths(), strict=True)
        sizes = self.heads[:2], self.heads.key_size, self.heads.value_size
        options: dict[str, Any] = {"q_std": 1.0}
        if self.layout != "packed":
            window = (self.window - 1, 0) if self.window else (-1, -1)
            options |= {"max_query_len": max(queries), "causal": True, "window": window}
        if self.layout == "unpaged":
            return into_out(varlen_call(queries, keys, *sizes, **options))
        options |= {"page": PAGE, "spare_pages": 0, "fp8": self.fp8, "scales": "scalar" if self.fp8 else None}
        if self.layout == "packed":
            return into_out(paged_call(own_fp8, keys, 1, *sizes, layout="packed", **options))
        call = into_out(paged_call(own_fp8, keys, queries, *sizes, **options))
        return call.but(q=call["q"].to(call["cache"].k.dtype).bfloat16())

    def judge(self, call: Call, thorough: bool) -> Check:
        return judge_batch(call, thorough)


def _operands(call: Call) -> tuple[Tensor, KvCache, Batch]:
    cache = call.arguments.get("cache") or KvCache(call["k"][:, None], call["v"][:, None])
    return call["q"], cache, batch_of(call)


def _flash(call: Call) -> Run:
    """On an fp8 cache it needs q in fp8 too. That conversion is not timed."""
    q, (k, v, _, k_scale, v_scale), batch = _operands(call)
    options: dict[str, Any] = {"causal": True, "window_size": list(call["window"]), "fa_version": 3}
    if "cache" in call.arguments:
        options |= {"seqused_k": batch.keys, "block_table": batch.table}
    else:
        k, v, options["cu_seqlens_k"] = call["k"], call["v"], batch.starts
    if k_scale is not None and v_scale is not None:
        scales = {"q_descale": torch.ones_like(k_scale), "k_descale": k_scale, "v_descale": v_scale}
        options |= {name: scale.expand(len(batch.keys), k.shape[2]) for name, scale in scales.items()}
        q = q.to(k.dtype)
    attend = peers.vllm_flash_attention().flash_attn_varlen_func
    return functools.partial(attend, q, k, v, batch.max_queries, batch.starts, batch.max_keys, **options)


def _flash_prefill(call: Call) -> Run:
    flash = peers.stand_alone(peers.FLASH_ATTENTION)
    return _prefill(flash, call) if flash else _flash(call)


def _flash_decode(call: Call) -> Run:
    """The plan is made once, and is not timed: an engine shares it between layers."""
    q, cache, batch = _operands(call)
    flash, longest = peers.flash_attention(), batch.table.shape[1] * PAGE
    k, v = cache.k.transpose(1, 2), cache.v.transpose(1, 2)
    starts = None if peers.stand_alone(peers.FLASH_ATTENTION) else batch.starts
    sizes = len(q), 1, longest, q.shape[1], *k.shape[2:], batch.keys
    plan = flash.get_scheduler_metadata(*sizes, cu_seqlens_q=starts, page_size=PAGE)
    if starts is None:
        options = {"cache_seqlens": batch.keys, "page_table": batch.table, "scheduler_metadata": plan}
        return functools.partial(flash.flash_attn_with_kvcache, q[:, None], k, v, **options)
    options = {"seqused_k": batch.keys, "block_table": batch.table, "scheduler_metadata": plan}
    return functools.partial(
        flash.flash_attn_varlen_func, q, k, v, 1, starts, longest, fa_version=3, **options
    )


def _prefill(library: Any, call: Call) -> Run:
    """Give whole prompts as the original FlashAttention takes them, and AITER after it."""
    batch = batch_of(call)
    lengths = batch.starts, batch.starts, batch.max_queries, batch.max_keys
    return functools.partial(
        library.flash_attn_varlen_func, call["q"], call["k"], call["v"], *lengths, causal=True
    )


def _aiter_decode(call: Call) -> Run:
    """The caller provides each partition of the keys with room for a result, a maximum and a sum."""
    q, cache, batch = _operands(call)
    size, parts = q.shape[2], len(q) * q.shape[1] * -(-batch.max_keys // _AITER_PARTITION)
    workspace = torch.empty(parts * (2 * size + 8), dtype=torch.uint8, device=q.device)
    stored, one = "auto" if cache.k_scale is None else "fp8", torch.ones(1, device=q.device)
    scales = [one if scale is None else scale for scale in (cache.k_scale, cache.v_scale)]

    def run() -> Tensor:
        out = torch.empty_like(q)
        aiter().paged_attention_v1(
            *(out, workspace, q, cache.k, cache.v, size**-0.5, batch.table, None, batch.keys, batch.max_keys),
            *(None, stored, "NHD", 0.0, *scales, None, _AITER_PARTITION),
        )
        return out

    return run


def _dense_sdpa(name: str, backend: SDPBackend) -> Peer:
    """Give PyTorch its own layout for sequences of one length: contiguous [batch, heads, tokens, D]."""

    def bind(call: Call) -> Run:
        count = len(call["cu_seqlens_q"]) - 1
        by_head = (call[name].unflatten(0, (count, -1)).transpose(1, 2) for name in "qkv")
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


def _sdpa(call: Call) -> Run:
    q, (k, v, _, k_scale, v_scale), batch = _operands(call)
    if k_scale is not None and v_scale is not None:
        k, v = (k.float() * k_scale).bfloat16(), (v.float() * v_scale).bfloat16()
    return bind_sdpa(q, k, v, batch, None, call["window"][0] + 1)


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
        aiter=Peer("AITER", lambda call: _prefill(aiter(), call)),
        label=_label,
    ),
    Target(
        "attn-prefill-sdpa",
        "attn-prefill beside FlashAttention-2, for the portable kernel",
        gpu=Setup(_prefills((16, 1024), (4, 4096), (1, 16384)), _dense_sdpa(*_SDPA)),
        cpu=Setup(_prefills((2, 128)), _dense_sdpa(*_SDPA)),
        floor=None,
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
