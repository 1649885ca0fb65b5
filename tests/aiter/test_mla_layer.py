"""The calls around MLA's attention: the rotary module, the joined query, the prefill and its context."""

import math

import pytest
import torch

from tenon import Quantized, Rotation, aiter, batched_linear, reference
from tenon._testing.memory import BF16, int32, normal
from tenon.aiter.mla import mla_prefill_fwd
from tenon.aiter.ops.triton.fused_kv_cache import fused_qk_rope_cat_and_cache_mla
from tenon.aiter.ops.triton.fusions.fused_bmm_rope_kv_cache import fused_fp8_bmm_rope_cat_and_cache_mla
from tenon.aiter.ops.triton.gather_kv_b_proj import gather_kv_b_proj
from tenon.aiter.ops.triton.gluon.mla_gluon import mla_gluon
from tenon.aiter.rotary_embedding import get_rope
from tests.aiter.forms import assert_near, assert_same, tables

SLACK = 2**-7


@pytest.mark.parametrize("heads", [1, 24, 128])
def test_every_head_count_is_native(heads):
    assert aiter.get_mla_decode_shape_support(heads, 4, BF16, aiter.dtypes.fp8, causal=False) == (True, True)
    assert not aiter.get_mla_decode_shape_support(heads, 1, BF16, BF16, v_head_dim=1024).supported
    assert not aiter.get_mla_decode_shape_support(heads, 1, BF16, torch.float16).supported


def test_prefill_and_gluon_decode(device):
    q, cache, table, lengths = (
        normal((4, 8, 576)),
        normal((20, 1, 576)),
        torch.randperm(20).int(),
        int32([7, 10]),
    )
    q_parts, table, outs = q.split([512, 64], -1), table.view(2, 10), torch.empty(3, 4, 8, 512, dtype=BF16)
    lse = torch.empty(8, 4, dtype=torch.float64)
    expected = reference.mla_attention(*q_parts, cache, table, lengths, scale=0.05, lse=lse)
    slots, starts = torch.cat([table[0, :7], table[1]]), int32([0, 7, 17])
    paired = [part.unflatten(0, (2, 2)) for part in q_parts]

    lses = [
        mla_prefill_fwd(q, cache[:, None], outs[0], int32([0, 2, 4]), starts, slots, int32([1, 1]), 2, 0.05)[
            1
        ],
        mla_gluon(*paired, cache[:, 0], outs[1].view(2, 2, 8, 512), table, lengths, 0.05, return_lse=True)[1],
    ]
    mla_gluon(*paired, cache[:, 0], outs[2].view(2, 2, 8, 512), slots, starts, 0.05, use_2d_view=False)
    assert_near(outs, expected.expand(3, -1, -1, -1), SLACK)
    assert_near(lses[0], lse.T[:, None, :, None], SLACK)
    assert_near(lses[1], lse.T.view(2, 2, 8), SLACK)


def test_gathering_from_fp8_pages(device):
    cache, weight = normal((5, 4, 96), aiter.dtypes.fp8), normal((2 * 48, 64))
    k, v = torch.empty(9, 2, 64, dtype=BF16), torch.empty(9, 2, 16, dtype=BF16)
    lists = torch.tensor([0.5]), int32([0, 2, 3]), int32([4, 1, 2]), int32([0, 6, 9])
    gather_kv_b_proj(cache, *lists, weight, None, k, v)
    rows = cache.to(BF16).flatten(0, 1)[[16, 17, 18, 19, 4, 5, 8, 9, 10]] * 0.5
    assert_near(torch.cat([k[..., :32], v], -1).flatten(1), reference.linear(rows[:, :64], weight))
    assert_same(k[:, 1, 32:], rows[:, 64:])
    with pytest.raises(ValueError, match="kv_proj_weight"):
        gather_kv_b_proj(cache, *lists, weight[:90], None, k, v)


@pytest.mark.parametrize("absorbs", [False, True])
def test_the_joined_query_and_the_cache_write(device, absorbs):
    q_nope, q_pe, k_nope, k_pe = (normal(s) for s in [(3, 4, 128), (3, 4, 64), (3, 1, 128), (3, 1, 64)])
    cache, slots, positions = (
        torch.zeros(9, 1, 192, dtype=BF16),
        torch.tensor([7, -1, 2]),
        torch.tensor([5, 0, 9]),
    )
    cos, sin = tables(32)
    rest = q_pe, k_nope, k_pe, cache, slots, positions, cos[:, None, None], sin[:, None, None]
    if absorbs:
        weight, by_head = (
            Quantized(normal((4, 128, 128), aiter.dtypes.fp8), torch.tensor(0.1)),
            q_nope.transpose(0, 1),
        )
        got = fused_fp8_bmm_rope_cat_and_cache_mla(by_head, *weight, *rest, num_decode_toks_for_zeros=2)
        q_nope = batched_linear(by_head, weight).transpose(0, 1)
    else:
        got = fused_qk_rope_cat_and_cache_mla(q_nope, *rest, None, False, 2)
    q_turned, k_turned = reference.rope(q_pe, k_pe, Rotation(positions, cos, sin, "gptj"))
    expected = torch.cat([q_nope, q_turned], -1), q_turned[:2], k_turned, torch.zeros(2, 4, 128)
    for result, wanted in zip(got, expected, strict=True):
        assert_near(result, wanted)
    assert_near(cache[[7, 2]], torch.cat([k_nope, k_turned], -1)[[0, 2]])


def test_the_rotary_module_rotates_in_place(device):
    module, positions = get_rope(64, 64, 32, 10000, False, dtype=BF16), torch.tensor([3, 31])
    q, k = normal((2, 4, 192))[..., 128:], normal((2, 1, 64))
    angles = torch.outer(torch.arange(32.0), 10000 ** -(torch.arange(32) / 32))
    expected = reference.rope(q, k, Rotation(positions, angles.cos(), angles.sin(), "gptj"))
    assert module(positions, q, k)[0] is q and module is get_rope(64, 64, 32, 10000, False, dtype=BF16)
    assert_near(q, expected[0], 2**-6)
    assert_near(k, expected[1], 2**-6)
    with pytest.raises(NotImplementedError, match="llama3"):
        get_rope(64, 64, 32, 10000, rope_scaling={"rope_type": "llama3"})


def test_deepseeks_yarn_keeps_fast_pairs_and_stretches_slow_ones():
    yarn = {"rope_type": "deepseek_yarn", "factor": 2, "original_max_position_embeddings": 4096}
    module = get_rope(64, 64, 8192, 10000, False, yarn, torch.float32)
    cos, sin = module.cos_cache[1, 0, 0], module.sin_cache[1, 0, 0]
    stretched = ((torch.arange(32) - 10) / 13).clamp(0, 1)  # Pair 10 turns over 32 times, and 23 under once.
    assert module.cos_cache.shape == (8192, 1, 1, 32)
    torch.testing.assert_close(sin.atan2(cos) * 10000 ** (torch.arange(32) / 32), 1 - stretched / 2)
    torch.testing.assert_close(sin.hypot(cos), torch.full((32,), 1 + 0.1 * math.log(2)))
