"""Checks of grouped-query attention and of the writes to its cache."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

import tenon
from tenon import KvCache, Quantized, reference
from tenon._check.judge import SEVERAL_ROUNDINGS, Error, code_error, element_error
from tenon._check.model import Grouped
from tenon._check.probe import PAGE, Probe, Step


def cache_error(name: str, cache: Tensor, scale: Tensor | None, expected: Tensor) -> Error:
    """Judge a whole cache, written or not, against a 16-bit one."""
    if scale is None:
        return element_error(name, cache, expected, SEVERAL_ROUNDINGS)
    return code_error(name, Quantized(cache, scale), expected, SEVERAL_ROUNDINGS)


def _qkv(probe: Probe, tokens: int, layer: Grouped, rms: float = 1.0) -> tuple[Tensor, ...]:
    """They are columns of one matrix, as the fused projection leaves them."""
    heads = [layer.heads, layer.kv_heads, layer.kv_heads]
    return probe.values(tokens, sum(heads), layer.size, rms=rms).split_with_sizes(heads, 1)


def _empty_cache(probe: Probe, pages: int, layer: Grouped, fp8: bool) -> KvCache:
    (k, v), scale = probe.empty_cache(fp8, 2, pages, PAGE, layer.kv_heads, layer.size)
    return KvCache(k, v, "nhd", scale, scale)


def _cache_errors(got: KvCache, expected: KvCache) -> Iterator[Error]:
    yield cache_error("the key cache", got.k, got.k_scale, expected.k)
    yield cache_error("the value cache", got.v, got.v_scale, expected.v)


def rope_and_cache(probe: Probe, tokens: int, layer: Grouped, eps: float, fp8: bool) -> Iterator[Error]:
    q, k, v = _qkv(probe, tokens, layer, rms=2)
    rotation, (pages, slots) = probe.rotation(tokens, layer.size, layer.style), probe.slots(tokens)
    options: dict[str, Any] = {}
    if layer.qk_norm:
        gains = {name: probe.gain(layer.size) for name in ("q_norm_weight", "k_norm_weight")}
        options = {**gains, "norm_eps": eps}
    cache, expected_cache = _empty_cache(probe, pages, layer, fp8), _empty_cache(probe, pages, layer, False)
    out = probe.run(tenon.rope_and_cache, q, k, v, rotation, cache, slots, **options)
    expected = reference.rope_and_cache(q, k, v, rotation, expected_cache, slots, **options)
    yield element_error("q", out, expected, SEVERAL_ROUNDINGS)
    yield from _cache_errors(cache, expected_cache)


def write_cache(probe: Probe, tokens: int, layer: Grouped, fp8: bool) -> Iterator[Error]:
    (_, k, v), (pages, slots) = _qkv(probe, tokens, layer), probe.slots(tokens)
    cache, expected_cache = _empty_cache(probe, pages, layer, fp8), _empty_cache(probe, pages, layer, False)
    probe.run(tenon.write_cache, k, v, cache, slots)
    reference.write_cache(k, v, expected_cache, slots)
    yield from _cache_errors(cache, expected_cache)


def paged_attention(probe: Probe, step: Step, layer: Grouped, window: int, fp8: bool) -> Iterator[Error]:
    """A `window` counts the query's own token."""
    q = _qkv(probe, step.tokens, layer, rms=2)[0]  # Logits of this size make single keys matter.
    pages, table = probe.block_table(step.lengths)
    (k, k_scale), (v, v_scale) = (probe.cache(fp8, pages, PAGE, layer.kv_heads, layer.size) for _ in range(2))
    inputs = q, KvCache(k, v, "nhd", k_scale, v_scale), table, probe.int32(step.lengths)
    options: dict[str, Any] = {
        "cu_seqlens_q": None if step.name == "decode" else probe.starts(step.queries),
        "max_query_len": max(step.queries),
        "window": (window - 1, -1),
    }
    out = probe.run(tenon.paged_attention, *inputs, **options)
    yield element_error("out", out, reference.paged_attention(*inputs, **options), SEVERAL_ROUNDINGS)
