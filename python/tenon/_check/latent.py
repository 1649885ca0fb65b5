"""Checks of multi-head latent attention: absorbed at decode, and with its keys formed at prefill."""

from collections.abc import Iterator
from typing import Any

import torch

import tenon
from tenon import reference
from tenon._check.attention import cache_error
from tenon._check.judge import ONE_ROUNDING, SEVERAL_ROUNDINGS, Error, element_error
from tenon._check.layers import Mla, Rope, Style
from tenon._check.probe import PAGE, Probe, Step


def by_head(probe: Probe, tokens: int, heads: int, n: int, k: int) -> Iterator[Error]:
    """W_UK or W_UV, in fp8 with one scale."""
    x = probe.values(tokens, heads, k).transpose(0, 1)
    weight = probe.codes(probe.fp8, (heads, n, k), (1,), k**-0.5)
    out = probe.run(tenon.batched_linear, x, weight)
    yield element_error("out", out, reference.batched_linear(x, weight), SEVERAL_ROUNDINGS)


def prepare(probe: Probe, tokens: int, layer: Mla, fp8: bool) -> Iterator[Error]:
    inputs = (
        probe.values(tokens, layer.heads, layer.rank),
        probe.values(tokens, layer.heads, layer.nope + layer.rope)[..., layer.nope :],
        probe.values(tokens, layer.rank),
        probe.values(tokens, layer.rope),
        probe.rotation(tokens, Rope(layer.style, layer.rope)) if layer.style else None,
    )
    pages, slots = probe.slots(tokens)
    shape = pages, PAGE, layer.rank + layer.rope
    (cache, scale), (expected_cache, _) = probe.empty_cache(fp8, *shape), probe.empty_cache(False, *shape)
    q = probe.run(tenon.mla_prepare, *inputs, cache, slots, kv_scale=scale)
    yield element_error("q", q, reference.mla_prepare(*inputs, expected_cache, slots), ONE_ROUNDING)
    yield cache_error("the cache", cache, scale, expected_cache)


def absorbed(probe: Probe, step: Step, layer: Mla, fp8: bool) -> Iterator[Error]:
    q = probe.values(step.tokens, layer.heads, layer.rank + layer.rope)
    pages, table = probe.block_table(step.lengths)
    cache, kv_scale = probe.cache(fp8, pages, PAGE, layer.rank + layer.rope)
    inputs = q[..., : layer.rank], q[..., layer.rank :], cache, table, probe.int32(step.lengths)
    scale = (layer.nope + layer.rope) ** -0.5
    out = probe.run(tenon.mla_attention, *inputs, scale=scale, kv_scale=kv_scale)
    expected = reference.mla_attention(*inputs, scale=scale, kv_scale=kv_scale)
    yield element_error("out", out, expected, SEVERAL_ROUNDINGS)


def rope(probe: Probe, tokens: int, layer: Mla, style: Style) -> Iterator[Error]:
    q = probe.values(tokens, layer.heads, layer.nope + layer.rope)[..., layer.nope :]
    inputs = q, probe.values(tokens, 1, layer.rope), probe.rotation(tokens, Rope(style, layer.rope))
    for name, got, expected in zip(
        "qk", probe.run(tenon.rope, *inputs), reference.rope(*inputs), strict=True
    ):
        assert got is not None and expected is not None
        yield element_error(name, got, expected, ONE_ROUNDING)


def write_cache(probe: Probe, tokens: int, layer: Mla, fp8: bool) -> Iterator[Error]:
    rows = probe.values(tokens, layer.rank), probe.values(tokens, layer.rope)
    pages, slots = probe.slots(tokens)
    shape = pages, PAGE, layer.rank + layer.rope
    (cache, scale), (expected_cache, _) = probe.empty_cache(fp8, *shape), probe.empty_cache(False, *shape)
    probe.run(tenon.write_mla_cache, *rows, cache, slots, kv_scale=scale)
    reference.write_mla_cache(*rows, expected_cache, slots)
    yield cache_error("the cache", cache, scale, expected_cache)


def expanded(probe: Probe, step: Step, layer: Mla) -> Iterator[Error]:
    keys, size = sum(step.lengths), layer.nope + layer.rope
    inputs = (
        probe.values(step.tokens, layer.heads, size, rms=2),
        probe.values(keys, layer.heads, size),
        probe.values(keys, layer.heads, layer.nope + layer.value)[..., layer.nope :],
        probe.starts(step.queries),
        probe.starts(step.lengths),
    )
    options: dict[str, Any] = {"max_query_len": max(step.queries), "causal": True}
    lse, expected_lse = torch.zeros(2, layer.heads, step.tokens, device=probe.device)
    out = probe.run(tenon.varlen_attention, *inputs, lse=lse, **options)
    expected = reference.varlen_attention(*inputs, lse=expected_lse, **options)
    yield element_error("out", out, expected, SEVERAL_ROUNDINGS)
    yield element_error("lse", lse, expected_lse, ONE_ROUNDING)


def merge(probe: Probe, tokens: int, layer: Mla) -> Iterator[Error]:
    a, b = (probe.values(tokens, layer.heads, layer.value) for _ in range(2))
    lse_a, lse_b = (probe.between(2, 6, layer.heads, tokens) for _ in range(2))
    lse, expected_lse = torch.zeros(2, layer.heads, tokens, device=probe.device)
    out = probe.run(tenon.merge_attention, a, lse_a, b, lse_b, lse=lse)
    expected = reference.merge_attention(a, lse_a, b, lse_b, lse=expected_lse)
    yield element_error("out", out, expected, ONE_ROUNDING)
    yield element_error("lse", lse, expected_lse, ONE_ROUNDING)
