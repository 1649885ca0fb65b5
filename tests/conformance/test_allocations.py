"""What a call skips in a caller's output is computed, or cleared, in one that Tenon allocates."""

import dataclasses

import pytest
import torch

import tenon
from tenon._testing.attention import paged_call, varlen_call
from tenon._testing.memory import Mirror, int32
from tenon._testing.mla import mla_call, mla_expectations, prepare_call
from tenon._testing.moe import moe_call
from tenon._testing.quant import quantize_call
from tenon._testing.routing import sort_call
from tenon.reference._quant import FP4, decode
from tests.support.allocations import Litter, written

RAGGED = {"q_lens": [1, 20, 0, 3], "kv_lens": [70, 33, 5, 3]}
# A call with no bounds, and the bounds that would skip some of its sequences
BOUNDED = {
    "one too long": (lambda _: varlen_call(q_lens=[4]), {"max_query_len": 3}),
    "too short": (lambda _: varlen_call(q_lens=[1, 5], margin=2), {"min_query_len": 2}),
    "decodes": (lambda fp8: paged_call(fp8, **RAGGED, spare_tokens=2), {"max_query_len": 1}),
    "both ways": (lambda fp8: paged_call(fp8, **RAGGED), {"min_query_len": 2, "max_query_len": 17}),
    "mla": (lambda fp8: mla_call(fp8, **RAGGED, heads=2, spare_tokens=2), {"max_query_len": 2}),
}


def assert_right_or_zero(expectation, result):
    """Where a caller's output would keep its bits, the result must be 0."""
    assert not dataclasses.replace(
        expectation, value=expectation.value.nan_to_num(), slack=expectation.slack.nan_to_num()
    ).fault(result.cpu())


def allocated(target, call, output="out", **changes):
    with target.force():
        return written(target.device, call.operator, **call.arguments | {output: None} | changes)


@pytest.mark.parametrize("name", BOUNDED)
def test_bounds_skip_no_sequence(target, name):
    build, bounds = BOUNDED[name]
    call = build(target.fp8_type)
    out, lse = call.expectations
    bounded = call.but(out=None, **bounds)
    for kernel in target.candidates(bounded):
        mirror = Mirror(target.device)
        arguments = mirror(bounded.arguments)
        with Litter(0xFF):
            result = target.launch(call.operator, arguments, kernel)
        assert_right_or_zero(out, result)
        assert not lse.fault(mirror.fetch(call["lse"]))


def test_a_sequence_past_the_bound_gets_a_kernel_that_can_read_its_cache(target):
    """The others are decodes and drafts, so a mixed kernel is chosen, but no tiled one takes these scales."""
    call = paged_call(
        target.fp8_type, kv_lens=[9, 30, 60], q_lens=[1, 12, 20], heads=(8, 2), fp8=True, scales="token"
    )
    assert_right_or_zero(call.expectations[0], allocated(target, call, max_query_len=16))


@pytest.mark.parametrize("keys", [3, 200])
@pytest.mark.parametrize("starts", [[1, 2, 5, 6], [0, 7], [0]])
def test_mla_clears_the_lse_of_rows_that_it_skips(target, starts, keys):
    batch = len(starts) - 1
    call = mla_call(
        target.fp8_type, kv_lens=[keys] * 3, q_lens=[1, 3, 3], heads=2, spare_pages=0, lse="transposed"
    )
    batched = {
        "block_table": call["block_table"][:batch],
        "kv_lens": call["kv_lens"][:batch],
        "cu_seqlens_q": int32(starts),
    }
    call = call.but(**batched, max_query_len=2, clear_lse=True)
    if batch:
        key_norm = call["cache"].double().nan_to_num().norm(dim=-1).max().item()
        target.check(call.expect(*mla_expectations(call, keys, key_norm)))
    else:
        assert target.run(call).fetch(call["lse"]).isneginf().all()


def test_the_pages_of_a_longer_sequence_are_checked(target):
    call = paged_call(target.fp8_type, **RAGGED)
    call["block_table"][1, 0] = 99
    with tenon.check_indices(), pytest.raises(ValueError, match=r"block_table holds 99 at \[1, 0\]"):
        allocated(target, call, max_query_len=1)


def test_tokens_without_a_batch_are_zeros(target):
    call = varlen_call(lse=False)
    assert not allocated(target, call, cu_seqlens_q=int32([0]), cu_seqlens_k=int32([0])).any()


def test_a_token_without_a_slot_gets_its_query(target):
    call = prepare_call(target.fp8_type, tokens=9, skips=True, spare_tokens=2, all_queries=True)
    assert not call.expectations[0].fault(allocated(target, call, "q_out", all_queries=False).cpu())


def test_dead_tokens_of_the_expert_layer_are_zeros(target):
    out = allocated(target, moe_call(target.fp8_type, tokens=9, live=5))
    assert out.any(1).tolist() == [True] * 5 + [False] * 4


@pytest.mark.parametrize(
    "scheme", [{}, {"group": 32, "by_column": True}, {"codes": FP4, "group": 32, "rule": "even"}]
)
def test_dead_rows_get_codes_of_0_and_scales_of_1(target, scheme):
    call = quantize_call(target.fp8_type, (5, 64), live=(1, 2), **scheme)
    for result, expectation, blank in zip(allocated(target, call), call.expectations, (0, 1), strict=True):
        assert not expectation.fault(result.cpu()[:2])
        assert (decode(result.cpu()[2:]) == blank).all()


def test_padding_follows_the_last_list(target):
    lists = allocated(target, sort_call(tokens=9, top_k=2, block=4, live=3))
    used = int(lists.totals[0])
    assert lists.pairs[used:].unique().tolist() == [2 << 24 | 9]
    assert lists.weights[used:].unique().tolist() == [0]
    assert lists.block_experts[used // 4 :].unique().tolist() == [-1]


def test_an_unwritten_byte_is_found():
    with pytest.raises(AssertionError, match="12 bytes of result 0"):
        written("cpu", torch.empty_like, torch.ones(3))
