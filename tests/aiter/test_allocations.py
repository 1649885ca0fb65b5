"""The facade returns no memory that it allocated and did not write."""

import math

import pytest
import torch

from tenon import aiter
from tenon._testing.memory import int32, normal
from tenon.aiter.fused_moe import fused_moe, moe_sorting
from tenon.aiter.mla import mla_decode_fwd
from tenon.aiter.ops import quant
from tenon.aiter.ops.triton.fusions.fused_kv_cache import fused_qk_rope_reshape_and_cache
from tests.support.allocations import written


def test_varlen_attention_skips_only_in_the_callers_output(device):
    q, starts = normal((9, 2, 16)), int32([0, 1, 3, 7])
    batch = q, q, q, starts, starts
    expected = aiter.flash_attn_varlen_func(*batch, 4, 4, return_lse=True)
    result = written(device, aiter.flash_attn_varlen_func, *batch, 3, 4, 1, return_lse=True)
    torch.testing.assert_close(result, expected)
    _, lse = written(device, aiter.flash_attn_varlen_func, *batch, 3, 4, 1, return_lse=True, out=q.clone())
    assert (lse[0] == -math.inf).tolist() == [True, False, False] + [True] * 6


@pytest.mark.parametrize("ragged", [False, True])
def test_paged_decode_pads_with_zeros(device, ragged):
    cache = normal((2, 1, 2, 16, 8)), normal((2, 1, 2, 16, 8))
    batch = int32([[0], [1]]), int32([5, 9]), 1
    starts = int32([0, 1, 3]) if ragged else None
    out = written(device, aiter.pa_fwd_asm, normal((4, 2, 16)), *cache, *batch, qo_indptr=starts)
    assert out.flatten(1).any(1).tolist() == [True, True, ragged, False]


def test_mla_decode_gives_skipped_rows_an_empty_lse(device):
    tensors = normal((4, 2, 24)), normal((4, 1, 1, 24)), normal((4, 2, 16))
    batch = int32([0, 1, 3]), int32([0, 2, 4]), int32([0, 1, 2, 3]), int32([1, 1])
    _, lse = written(device, mla_decode_fwd, *tensors, *batch, 1, return_lse=True)
    assert (lse[:, 0] == -math.inf).tolist() == [False, True, True, True]


def test_a_key_without_a_slot_is_zeros(device):
    q, k, v = normal((3, 2, 1, 16))
    cache, slots = (normal((1, 4, 1, 16)), normal((1, 4, 1, 16))), torch.tensor([2, -1])
    rotation = torch.arange(2), normal((2, 8)), normal((2, 8))
    arguments = q, k, v, *cache, slots, *rotation, None, None, True, True
    k_out = written(device, fused_qk_rope_reshape_and_cache, *arguments)[1]
    assert k_out.flatten(1).any(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (quant.per_token_quant_hip, {}),
        (quant.per_group_quant_hip, {"group_size": 32, "transpose_scale": True}),
        (quant.per_1x32_f4_quant_hip, {"shuffle": True}),
    ],
)
def test_quantisers_clear_dead_rows(device, function, options):
    codes, _ = written(device, function, normal((3, 64)), num_rows=int32([2]), **options)
    assert codes.view(torch.uint8).any(1).tolist() == [True, True, False]


def test_the_expert_layer_clears_dead_tokens(device):
    weights, ids, live = torch.ones(3, 1), int32([[0], [1], [0]]), int32([2])
    layer = normal((3, 32)), normal((2, 64, 32)), normal((2, 32, 32)), weights, ids
    out = written(device, fused_moe, *layer, num_local_tokens=live, dtype=torch.bfloat16)
    assert out.any(1).tolist() == [True, True, False]
    lists = written(device, moe_sorting, ids, weights, 2, 32, torch.bfloat16, 4, num_local_tokens=live)
    assert lists[2].tolist() == [0, 1, -1]
