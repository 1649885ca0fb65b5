"""Indices in device memory: a wild one is harmless, and `tenon.check_indices` reports it."""

import re

import pytest

import tenon
from tests.support.attention import paged_call, varlen_call
from tests.support.judge import Anything, Near
from tests.support.memory import Mirror, filled
from tests.support.rope import rope_and_cache_call, write_cache_call
from tests.support.samples import SAMPLES, core_name

INT_MAX = 2**31 - 1

# The operator, the tensor, an index into it and the value put there
WILD = [
    ("write_cache", "slots", (2,), 48),
    ("write_cache", "slots", (0,), -2),
    ("rope_and_cache", "slots", (4,), 2**32 + 1),
    ("rope_and_cache", "rotation.positions", (1,), 100),
    ("rope", "rotation.positions", (3,), -(2**63)),
    ("rope", "rotation.offsets", (3,), 2**63 - 1),
    ("paged_attention", "block_table", (1, 2), 7),
    ("paged_attention", "block_table", (1, 0), -1),
    ("paged_attention", "block_table", (0, 0), INT_MAX),
    ("paged_attention", "kv_lens", (1,), 81),
    ("paged_attention", "kv_lens", (0,), INT_MAX),
    ("paged_attention", "kv_lens", (0,), -INT_MAX - 1),
    ("paged_attention", "cu_seqlens_q", (2,), 4),
    ("paged_attention", "cu_seqlens_q", (0,), -5),
    ("varlen_attention", "cu_seqlens_q", (2,), INT_MAX),
    ("varlen_attention", "cu_seqlens_q", (2,), 3),
    ("varlen_attention", "cu_seqlens_k", (2,), 15),
    ("varlen_attention", "cu_seqlens_k", (1,), INT_MAX),
    ("varlen_attention", "cu_seqlens_k", (1,), -INT_MAX - 1),
]


def spoiled(target, operator, name, index, value):
    call = SAMPLES[operator](target.fp8_type)
    call.tensors()[name][index] = value
    return call


@pytest.mark.parametrize(("operator", "name", "index", "value"), WILD, ids=str)
def test_debug_mode_reports_a_wild_index(target, operator, name, index, value):
    call, mirror = spoiled(target, operator, name, index, value), Mirror(target.device)
    message = f"{core_name(call)}: {name.removeprefix('rotation.')} holds {value} at {list(index)}, expected "
    with target.force(), tenon.check_indices(), pytest.raises(ValueError, match="^" + re.escape(message)):
        call.operator(**mirror(call.arguments))
    assert call.but().faults(mirror) == []


@pytest.mark.parametrize(("operator", "name", "index", "value"), WILD, ids=str)
def test_a_wild_index_writes_only_to_the_outputs(target, operator, name, index, value):
    call = spoiled(target, operator, name, index, value)
    target.check(call.but().expect(*(Anything(expectation.tensor) for expectation in call.expectations)))


@pytest.mark.parametrize("block", [-1, 7, INT_MAX, -INT_MAX - 1])
def test_a_wild_block_is_read_inside_the_cache(target, block):
    call = paged_call(target.fp8_type, lse=False)
    call["block_table"].fill_(block)
    cache = tenon.KvCache(filled(call["cache"].k.shape, 1), filled(call["cache"].v.shape, 3))
    target.check(call.but(cache=cache).expect(Near(call["out"], 3.0)))


def test_debug_mode_accepts_padding(target):
    """Slots of -1, and table entries that no visible key needs, are not faults."""
    padded = [write_cache_call(target.fp8_type, tokens=2, skips=True)]
    padded += [
        rope_and_cache_call(target.fp8_type, tokens=2, skips=True, spare_tokens=2),
        paged_call(target.fp8_type, kv_lens=[100, 0, 7], window=(20, 0)),
        varlen_call(q_lens=[3, 0], kv_lens=[100, 0], page=8, causal=True, window=(20, 0)),
        varlen_call(margin=2),
    ]
    with tenon.check_indices():
        for call in padded + [build(target.fp8_type) for build in SAMPLES.values()]:
            target.check(call)
