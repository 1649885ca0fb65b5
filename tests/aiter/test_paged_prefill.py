"""Attention over lists of pages, as SGLang calls it, and the options that gpt-oss and vLLM pass."""

import pytest
import torch

from tenon import aiter, reference
from tenon._testing.memory import BF16, int32, normal
from tenon.aiter.ops.triton.unified_attention import unified_attention
from tests.aiter.forms import HEADS, PAGE, SIZE, assert_near, assert_same, dense_cache, laid_out, qkv

SLACK = 2**-7


def batch():
    """Two sequences of 20 and 6 tokens: the block table, the lengths, and the same as a list of pages."""
    return int32([[5, 2], [3, 0]]), int32([20, 6]), (int32([0, 2, 3]), int32([5, 2, 3]), int32([4, 6]))


@pytest.mark.parametrize(("left", "expected"), [(4095, [2, 19, 19.5]), (15, [2, 30.5, 31.5])])
def test_batch_prefill_averages_the_window_over_scattered_slots(device, left, expected):
    slots = torch.randperm(64)[:45].int()
    k, v = normal((64, 1, SIZE)), torch.zeros(64, 1, SIZE, dtype=BF16)
    v[slots] = torch.cat([torch.arange(5), torch.arange(40)]).to(BF16)[:, None, None]
    q, lists = torch.zeros(3, 1, SIZE, dtype=BF16), (int32([0, 1, 3]), int32([0, 5, 45]), slots)
    out = aiter.mha_batch_prefill_func(q, k, v, *lists, 2, 40, causal=True, window_size=(left, -1))
    assert_near(out, torch.tensor(expected)[:, None, None].expand(3, 1, SIZE))


@pytest.mark.parametrize("layout", ["NHD", "shuffled"])
@pytest.mark.parametrize("tabled", [False, True])
def test_batch_prefill_on_fp8_pages_with_16_bit_sinks(device, layout, tabled):
    cache = dense_cache(fp8=True)._replace(k_scale=torch.tensor([0.5]), v_scale=torch.tensor([0.25]))
    q, starts, sinks, (table, lengths, listed) = qkv(7)[0], int32([0, 1, 7]), normal((HEADS,)), batch()
    form = {"block_table": table, "seqlen_k": lengths} if tabled else {"kv_last_page_lens": listed[2]}
    form |= {"k_descale": cache.k_scale, "v_descale": cache.v_scale, "sink_ptr": sinks, "causal": True}
    out = aiter.mha_batch_prefill_func(q, *laid_out(cache, layout), starts, *listed[:2], 6, 20, **form)
    expected = reference.paged_attention(q, cache, table, lengths, cu_seqlens_q=starts, sinks=sinks.float())
    assert_near(out, expected, SLACK)


def test_batch_prefill_needs_the_lengths_of_last_pages(device):
    with pytest.raises(ValueError, match="kv_last_page_lens is None"):
        aiter.mha_batch_prefill_func(qkv(2)[0], *dense_cache()[:2], int32([0, 1, 2]), *batch()[2][:2], 1, 20)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_ragged_decode(device, layout):
    q, cache, (table, lengths, listed) = qkv(2)[0], dense_cache(), batch()
    out = torch.empty(q.shape, dtype=BF16)
    operands, options = (
        (out, None, q, *laid_out(cache, layout), 0.1),
        (1, None, "auto", layout, 0.0, None, None),
    )
    aiter.paged_attention_ragged(*operands, *listed, PAGE, *options)
    assert_near(out, reference.paged_attention(q, cache, table, lengths, scale=0.1), SLACK)
    with pytest.raises(ValueError, match="block_size is 1"):
        aiter.paged_attention_ragged(*operands, *listed, 1, *options)


def test_varlen_attention_takes_16_bit_sinks(device):
    operands, starts, sinks = qkv(7), int32([0, 3, 7]), normal((HEADS,))
    out = aiter.flash_attn_varlen_func(*operands, starts, starts, 4, 4, sink_ptr=sinks)
    assert_near(out, reference.varlen_attention(*operands, starts, starts, sinks=sinks.float()), SLACK)


@pytest.mark.parametrize("layout", ["NHD", "shuffled"])
def test_unified_attention_with_every_argument_by_position(device, layout):
    q, cache, starts, (table, lengths, _) = qkv(7)[0], dense_cache(), int32([0, 1, 7]), batch()
    out, slopes, sinks = torch.empty(q.shape, dtype=BF16), torch.rand(HEADS), normal((HEADS,))
    head = (
        q,
        *laid_out(cache, layout),
        out,
        starts,
        6,
        lengths,
        20,
        0.1,
        True,
        (-1, -1),
        table,
        0,
        None,
        None,
        None,
    )
    unified_attention(*head, None, slopes, None, None, sinks, layout == "shuffled", False)
    options = {"cu_seqlens_q": starts, "scale": 0.1, "alibi_slopes": slopes, "sinks": sinks.float()}
    assert_near(out, reference.paged_attention(q, cache, table, lengths, **options), SLACK)
    for option, value in (("q_scales", slopes), ("skip_reduce", True)):
        with pytest.raises(NotImplementedError, match=option):
            unified_attention(*head, **{option: value})


def test_int32_slots(device):
    (_, k, v), cache, slots = qkv(3), dense_cache(), torch.tensor([40, -1, 7])
    narrow, wide = laid_out(cache, "classic"), laid_out(cache, "classic")
    aiter.reshape_and_cache(k, v, *narrow, slots.int(), "auto")
    aiter.reshape_and_cache(k, v, *wide, slots, "auto")
    assert_same(narrow[1][2, :, :, 8], v[0])
    for got, expected in zip(narrow, wide, strict=True):
        assert_same(got, expected)
