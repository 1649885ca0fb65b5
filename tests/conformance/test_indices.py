"""Indices in device memory: a wild one is harmless, and `tenon.check_indices` reports it."""

import re

import pytest
import torch

import tenon
from tenon._testing.attention import paged_call, varlen_call
from tenon._testing.cache import write_cache_call
from tenon._testing.judge import Anything, Near
from tenon._testing.memory import filled
from tenon._testing.mla import mla_call, prepare_call
from tenon._testing.moe import moe_call
from tenon._testing.rope import rope_and_cache_call
from tests.support.cases import INT_MAX
from tests.support.errors import raises
from tests.support.samples import CASES, SAMPLES, core_name, listed

WILD = listed("wild")


def is_reported(target, call, message):
    with tenon.check_indices():
        raises(target, call, ValueError, f"^{message}")


def spoiled(target, operator, name, index, value):
    call = SAMPLES[operator](target.fp8_type).settled()
    call.tensors()[name][index] = value
    return call


@pytest.mark.parametrize(("operator", "name", "index", "value"), WILD, ids=str)
def test_debug_mode_reports_a_wild_index(target, operator, name, index, value):
    call = spoiled(target, operator, name, index, value)
    message = (
        f"{core_name(call)}: {CASES[operator].reported_name(name)} holds {value} at {list(index)}, expected "
    )
    is_reported(target, call, re.escape(message))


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


@pytest.mark.parametrize("block", [-1, 7, INT_MAX, -INT_MAX - 1])
def test_a_wild_block_is_read_inside_the_latent_cache(target, block):
    call = mla_call(target.fp8_type, lse=False)
    call["block_table"].fill_(block)
    call["cache"].fill_(3)
    target.check(call.but().expect(Near(call["out"], 3.0)))


@pytest.mark.parametrize("value", [INT_MAX, -INT_MAX - 1])
@pytest.mark.parametrize(
    ("name", "reported"),
    [
        ("block_table.pages", "block_table"),
        ("block_table.starts", "cu_pages"),
        ("block_table.last_page_lens", "last_page_lens"),
        ("shard.global_lens", None),
    ],
)
def test_a_wild_list_of_pages_or_global_length(target, name, reported, value):
    call = mla_call(target.fp8_type, table="last_page", shard=(1, 2, 1), global_lens="summed")
    call.tensors()[name][1:] = value
    target.check(call.but().expect(Anything(call["out"]), Anything(call["lse"])))
    if reported:
        is_reported(target, call, f"mla_attention: {reported} holds {value} at ")


def test_a_mask_that_keeps_too_many_experts(target):
    """Those past the last local expert add nothing."""
    call = moe_call(target.fp8_type, experts=4, among=4).settled()
    call.arguments["expert_mask"] = filled((9,), 1, torch.int32)
    ids = torch.cat([call["ids"], filled((5, 1), 4, torch.int32), filled((5, 1), 8, torch.int32)], 1)
    call.arguments |= {"ids": ids, "weights": call["weights"].repeat(1, 2)}
    target.check(call)
    is_reported(target, call, "moe: expert_mask keeps 9 experts, expected at most 4")


def test_debug_mode_accepts_padding(target):
    """Slots of -1, table entries that no visible key needs, and the ids of dead tokens are not faults."""
    padded = [write_cache_call(target.fp8_type, tokens=2, skips=True)]
    padded += [
        rope_and_cache_call(target.fp8_type, tokens=2, skips=True, spare_tokens=2),
        paged_call(target.fp8_type, kv_lens=[100, 0, 7], window=(20, 0)),
        varlen_call(q_lens=[3, 0], kv_lens=[100, 0], page=8, causal=True, window=(20, 0)),
        varlen_call(margin=2),
        prepare_call(target.fp8_type, tokens=2, skips=True, spare_tokens=2),
        *(mla_call(target.fp8_type, kv_lens=[20, 0, 7], table=form) for form in ("list", "last_page")),
        moe_call(target.fp8_type, tokens=2, live=1).settled(),
    ]
    padded[-1]["ids"][1] = 99
    with tenon.check_indices():
        for call in padded + [build(target.fp8_type) for build in SAMPLES.values()]:
            target.check(call)
