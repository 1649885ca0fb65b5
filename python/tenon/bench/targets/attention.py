"""Causal prefill and paged decode, with the heads of Llama-3-8B and Qwen3-8B."""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tenon
from tenon import reference
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import check_rows, sample
from tenon.bench.target import Call, Peer, Setup, Target, Work, fp8_type, randn

HEADS, KV_HEADS, HEAD_SIZE, PAGE = 32, 8, 128, 16

_CHECKED_QUERIES = 96
_AITER_PARTITION = 256


class Prefill(NamedTuple):
    batch: int
    length: int

    def __str__(self) -> str:
        return f"{self.batch} x {self.length}"

    def work(self) -> Work:
        head = 2 * self.batch * self.length * HEAD_SIZE
        pairs = self.batch * HEADS * self.length * (self.length + 1) // 2
        return Work((HEADS + 2 * KV_HEADS) * head, HEADS * head, 4 * HEAD_SIZE * pairs)


class Decode(NamedTuple):
    batch: int
    length: int
    fp8: bool = False

    def __str__(self) -> str:
        return f"{self.batch} x {self.length}"

    def work(self) -> Work:
        queries = 2 * self.batch * HEADS * HEAD_SIZE
        cache = (1 if self.fp8 else 2) * self.batch * self.length * KV_HEADS * 2 * HEAD_SIZE
        return Work(queries + cache, queries, 4 * HEAD_SIZE * self.batch * HEADS * self.length)


def unpack(kv: Tensor, scale: Tensor | None = None) -> tenon.KvCache:
    """View vLLM's packed cache [blocks, heads, page, 2D]."""
    k, v = kv.chunk(2, -1)
    return tenon.KvCache(k, v, "hnd", scale, scale)


def _int32(device: torch.device, *values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _check_causal(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Check the first, middle and last queries of a few sequences. Tensors are [batch, tokens, heads, D]."""
    batch, queries = q.shape[:2]
    count = min(queries, _CHECKED_QUERIES)
    for b in sample(batch):
        for first in sorted({0, (queries - count) // 2, queries - count}):
            rows = slice(first, first + count)
            keys = k.shape[1] - queries + rows.stop
            bounds = _int32(q.device, 0, count), _int32(q.device, 0, keys)
            expected = reference.varlen_attention(q[b, rows], k[b], v[b], *bounds, causal=True)
            check_rows(f"sequence {b} from query {first}", out[b, rows], expected)


def _draw_sdpa(backend: SDPBackend, shape: Prefill | Decode, device: torch.device) -> Call:
    """Give PyTorch its own layout: contiguous [batch, heads, tokens, D], with no pages."""
    queries = shape.length if isinstance(shape, Prefill) else 1
    q = randn(device, shape.batch, HEADS, queries, HEAD_SIZE)
    k, v = (randn(device, shape.batch, KV_HEADS, shape.length, HEAD_SIZE) for _ in range(2))
    # At decode the CPU kernel reads the cache once for each head, unless a group's heads pose as queries.
    given_q = q.view(shape.batch, KV_HEADS, -1, HEAD_SIZE) if queries == 1 and device.type == "cpu" else q

    def run() -> Tensor:
        with sdpa_kernel(backend):
            # PyTorch's mask is aligned to the first key, so a lone query must go without it.
            out = scaled_dot_product_attention(given_q, k, v, is_causal=queries > 1, enable_gqa=True)
        return out.reshape(q.shape)

    return Call(run, lambda out: _check_causal(*(x.transpose(1, 2) for x in (out, q, k, v))))


def _draw_varlen(
    operator: Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor], shape: Prefill, device: torch.device
) -> Call:
    tokens = shape.batch * shape.length
    q, k, v = (randn(device, tokens, heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS))
    starts = _int32(device, *range(0, tokens + 1, shape.length))
    return Call(
        lambda: operator(q, k, v, starts, shape.length),
        lambda out: _check_causal(*(x.unflatten(0, tuple(shape)) for x in (out, q, k, v))),
    )


def _tenon_varlen(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, length: int) -> Tensor:
    return tenon.varlen_attention(
        q, k, v, starts, starts, max_query_len=length, causal=True, out=torch.empty_like(q)
    )


def _flash_varlen(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, length: int) -> Tensor:
    attend = peers.flash_attention().flash_attn_varlen_func
    if peers.stand_alone(peers.FLASH_ATTENTION):
        return cast(Tensor, attend(q, k, v, starts, starts, length, length, causal=True))
    return cast(Tensor, attend(q, k, v, length, starts, length, starts, causal=True, fa_version=3))


def _draw_paged(
    operator: Callable[[Tensor, tenon.KvCache, Tensor, Tensor], Tensor],
    shape: Decode,
    device: torch.device,
    packed: bool = True,
) -> Call:
    blocks = shape.batch * -(-shape.length // PAGE)
    q = randn(device, shape.batch, HEADS, HEAD_SIZE)
    kv, scale = randn(device, blocks, KV_HEADS, PAGE, 2 * HEAD_SIZE), None
    if shape.fp8:
        scale = torch.full((1,), 1 / 16, device=device)
        kv = kv.mul_(16).to(fp8_type(device))
    k, v = kv.view(2, blocks, PAGE, KV_HEADS, HEAD_SIZE)
    cache = unpack(kv, scale) if packed else tenon.KvCache(k, v, "nhd", scale, scale)
    table = torch.randperm(blocks, dtype=torch.int32, device=device).view(shape.batch, -1)
    lengths = torch.full((shape.batch,), shape.length, dtype=torch.int32, device=device)

    def check(out: Tensor) -> None:
        for b in sample(shape.batch):
            one = slice(b, b + 1)
            expected = reference.paged_attention(q[one], cache, table[one], lengths[one])
            check_rows(f"sequence {b}", out[one], expected)

    return Call(lambda: operator(q, cache, table, lengths), check)


def _draw_flash_paged(shape: Decode, device: torch.device) -> Call:
    """The plan is made once, and is not timed: an engine shares it between layers."""
    flash, longest = peers.flash_attention(), shape.length + -shape.length % PAGE
    sizes = shape.batch, 1, longest, HEADS, KV_HEADS, HEAD_SIZE, _int32(device, *[shape.length] * shape.batch)
    starts = None if peers.stand_alone(peers.FLASH_ATTENTION) else _int32(device, *range(shape.batch + 1))
    plan = flash.get_scheduler_metadata(*sizes, cu_seqlens_q=starts, page_size=PAGE)

    def original(q: Tensor, cache: tenon.KvCache, table: Tensor, lengths: Tensor) -> Tensor:
        k, v = cache.k.transpose(1, 2), cache.v.transpose(1, 2)
        out: Tensor = flash.flash_attn_with_kvcache(
            q[:, None], k, v, cache_seqlens=lengths, page_table=table, scheduler_metadata=plan
        )
        return out[:, 0]

    def vllms(q: Tensor, cache: tenon.KvCache, table: Tensor, lengths: Tensor) -> Tensor:
        out: Tensor = flash.flash_attn_varlen_func(
            *(q, cache.k.transpose(1, 2), cache.v.transpose(1, 2), 1, starts, longest),
            seqused_k=lengths,
            block_table=table,
            scheduler_metadata=plan,
            fa_version=3,
        )
        return out

    return _draw_paged(original if starts is None else vllms, shape, device)


def _aiter_varlen(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, length: int) -> Tensor:
    out: Tensor = aiter().flash_attn_varlen_func(q, k, v, starts, starts, length, length, causal=True)
    return out


def _draw_aiter_paged(shape: Decode, device: torch.device) -> Call:
    """The caller provides each partition of the keys with room for a result, a maximum and a sum."""
    parts = shape.batch * HEADS * -(-shape.length // _AITER_PARTITION)
    workspace = torch.empty(parts * (2 * HEAD_SIZE + 8), dtype=torch.uint8, device=device)
    one = torch.ones(1, device=device)

    def operator(q: Tensor, cache: tenon.KvCache, table: Tensor, lengths: Tensor) -> Tensor:
        out, scale = torch.empty_like(q), one if cache.k_scale is None else cache.k_scale
        aiter().paged_attention_v1(
            *(out, workspace, q, cache.k, cache.v, HEAD_SIZE**-0.5, table, None, lengths, shape.length, None),
            *("fp8" if shape.fp8 else "auto", "NHD", 0.0, scale, scale, None, _AITER_PARTITION),
        )
        return out

    return _draw_paged(operator, shape, device, packed=False)


_TENON_PAGED = functools.partial(_draw_paged, tenon.paged_attention)
_CUDNN = functools.partial(_draw_sdpa, SDPBackend.CUDNN_ATTENTION)
_SDPA = functools.partial(_draw_sdpa, SDPBackend.FLASH_ATTENTION)
_VENDOR_NAME, _VENDOR = ("PyTorch SDPA", _SDPA) if torch.version.hip else ("cuDNN", _CUDNN)
_BF16_CACHE = Peer[Decode]("Tenon, bf16 cache", _TENON_PAGED, shape=lambda shape: shape._replace(fp8=False))

_FLASH_PREFILL = Peer(
    "FlashAttention-3", functools.partial(_draw_varlen, _flash_varlen), library=peers.flash_attention
)
_FLASH_DECODE = Peer("FlashAttention-3", _draw_flash_paged, library=peers.flash_attention)

_PREFILLS = [Prefill(16, 1024), Prefill(4, 4096), Prefill(1, 16384)]
_DECODES = [Decode(1, 8192), Decode(8, 8192), Decode(64, 4096), Decode(256, 1024)]

TARGETS = [
    Target[Prefill](
        "attn-prefill",
        "causal varlen, heads 32/8 x 128, batch x length",
        functools.partial(_draw_varlen, _tenon_varlen),
        gpu=Setup(_PREFILLS, Peer(_VENDOR_NAME, _VENDOR), _FLASH_PREFILL),
        cpu=Setup([Prefill(2, 128), Prefill(1, 256)], Peer("PyTorch SDPA", _SDPA)),
        floor=0.9,
        goal=1.1,
        aiter=functools.partial(_draw_varlen, _aiter_varlen),
    ),
    Target[Decode](
        "attn-decode",
        "shuffled pages of 16, heads 32/8 x 128, batch x length",
        _TENON_PAGED,
        gpu=Setup(_DECODES, Peer(f"{_VENDOR_NAME}, unpaged", _VENDOR), _FLASH_DECODE),
        cpu=Setup([Decode(1, 4096), Decode(16, 512)], Peer("PyTorch SDPA, unpaged", _SDPA)),
        floor=1.0,
        goal=1.12,
        aiter=_draw_aiter_paged,
    ),
    Target[Decode](
        "attn-decode-fp8",
        "attn-decode on an fp8 cache, batch x length",
        _TENON_PAGED,
        gpu=Setup([Decode(64, 4096, fp8=True)], _BF16_CACHE),
        cpu=Setup([Decode(16, 512, fp8=True)], _BF16_CACHE),
        floor=1.6,
        aiter=_draw_aiter_paged,
    ),
]
