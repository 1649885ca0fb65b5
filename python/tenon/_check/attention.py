"""Checks of grouped-query attention and of the writes to its cache."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

import tenon
from tenon import KvCache, Quantized, reference
from tenon._check.judge import SEVERAL_ROUNDINGS, Error, code_error, element_error
from tenon._check.layers import Attention, CacheWrite, Heads
from tenon._check.probe import PAGE, Probe, Step


def cache_error(name: str, cache: Tensor, scale: Tensor | None, expected: Tensor) -> Error:
    """Judge a whole cache, written or not, against a 16-bit one."""
    if scale is None:
        return element_error(name, cache, expected, SEVERAL_ROUNDINGS)
    return code_error(name, Quantized(cache, scale), expected, SEVERAL_ROUNDINGS)


def _qkv(probe: Probe, tokens: int, heads: Heads, rms: float = 1.0) -> list[Tensor]:
    """They are columns of one matrix, as the fused projection leaves them."""
    shapes = (heads.queries, heads.size), (heads.keys, heads.size), (heads.keys, heads.value_size)
    widths = [count * size for count, size in shapes]
    parts = probe.values(tokens, sum(widths), rms=rms).split_with_sizes(widths, 1)
    return [part.view(tokens, *shape) for part, shape in zip(parts, shapes, strict=True)]


def _cache(make: Callable[..., tuple[Tensor, Tensor | None]], pages: int, heads: Heads, fp8: bool) -> KvCache:
    (k, k_scale), (v, v_scale) = (
        make(fp8, pages, PAGE, heads.keys, x) for x in (heads.size, heads.value_size)
    )
    return KvCache(k, v, "nhd", k_scale, v_scale)


def _cache_errors(got: KvCache, expected: KvCache) -> Iterator[Error]:
    yield cache_error("the key cache", got.k, got.k_scale, expected.k)
    yield cache_error("the value cache", got.v, got.v_scale, expected.v)


def rope_and_cache(probe: Probe, tokens: int, layer: CacheWrite, fp8: bool) -> Iterator[Error]:
    assert layer.rope is not None
    q, k, v = _qkv(probe, tokens, layer.heads, rms=2)
    rotation, (pages, slots) = probe.rotation(tokens, layer.rope), probe.slots(tokens)
    options: dict[str, Any] = {}
    if layer.norm_eps is not None:
        gains = {name: probe.gain(layer.heads.size) for name in ("q_norm_weight", "k_norm_weight")}
        options = {**gains, "norm_eps": layer.norm_eps}
    cache, expected_cache = (_cache(probe.empty_cache, pages, layer.heads, each) for each in (fp8, False))
    out = probe.run(tenon.rope_and_cache, q, k, v, rotation, cache, slots, **options)
    expected = reference.rope_and_cache(q, k, v, rotation, expected_cache, slots, **options)
    yield element_error("q", out, expected, SEVERAL_ROUNDINGS)
    yield from _cache_errors(cache, expected_cache)


def write_cache(probe: Probe, tokens: int, layer: CacheWrite, fp8: bool) -> Iterator[Error]:
    (_, k, v), (pages, slots) = _qkv(probe, tokens, layer.heads), probe.slots(tokens)
    cache, expected_cache = (_cache(probe.empty_cache, pages, layer.heads, each) for each in (fp8, False))
    probe.run(tenon.write_cache, k, v, cache, slots)
    reference.write_cache(k, v, expected_cache, slots)
    yield from _cache_errors(cache, expected_cache)


def paged_attention(probe: Probe, step: Step, layer: Attention, fp8: bool) -> Iterator[Error]:
    heads = layer.heads
    rms = 2 / (layer.scale * heads.size**0.5)  # Logits of about 2 make single keys matter.
    q = _qkv(probe, step.tokens, heads, rms)[0]
    pages, table = probe.block_table(step.lengths)
    inputs = q, _cache(probe.cache, pages, heads, fp8), table, probe.int32(step.lengths)
    options: dict[str, Any] = {
        "cu_seqlens_q": None if step.name == "decode" else probe.starts(step.queries),
        "max_query_len": max(step.queries),
        "scale": layer.scale,
        "causal": layer.causal,
        "window": (layer.window - 1, -1),
        "soft_cap": layer.soft_cap,
        "sinks": probe.between(0, 4, heads.queries) if layer.sinks else None,
    }
    out = probe.run(tenon.paged_attention, *inputs, **options)
    yield element_error("out", out, reference.paged_attention(*inputs, **options), SEVERAL_ROUNDINGS)
