"""The indexer, and attention over the keys that it chooses."""

import math

import pytest
import torch

import tenon
from tenon._testing.call import Call
from tenon._testing.judge import Near, Same
from tenon._testing.memory import BF16, FP16, FP32, filled, int32, placed, poisoned
from tenon._testing.sparse import (
    index_logits_call,
    select_keys_call,
    sparse_mla_call,
    top_keys_call,
    write_index_call,
    write_scaled_call,
)
from tests.support.cases import case, check_each, large

WRITES = [
    case(tokens=21, page=64, skips=True),
    case(std=1e-5, other=True),
    case(std=0.0, page=1, spare_tokens=2),
    case(pad=3, offset=1),
    large(tokens=8192, page=64),
]
test_write_scaled_mla_cache = check_each(write_scaled_call, WRITES)
test_write_index_cache = check_each(
    write_index_call, [*WRITES, case(tokens=40, page=32, shuffled=True, dtype=FP16)]
)

SCORES = [
    case(kv_lens=[300, 0, 17], heads=64, page=64),
    case(kv_lens=[70, 2], q_lens=3, heads=32, page=32, shuffled=True),
    case(kv_lens=[50, 33], q_lens=[4, 1], heads=33, page=None, other=True),
    case(kv_lens=[45], page=1, window=20),
    case(page=None, pad=3, offset=1),
    case(kv_lens=[400, 3, 150], q_lens=[11, 3, 6], heads=20, page=16),
    case(kv_lens=[20] * 3, q_lens=90, heads=1, window=5),
    large(kv_lens=[131_072, 900, 40_000], q_lens=2, heads=64, page=64),
    large(kv_lens=[6000, 3000], q_lens=[200, 100], heads=32, page=64),
]
test_index_logits = check_each(index_logits_call, SCORES)
test_select_keys = check_each(
    select_keys_call, [*SCORES, case(kv_lens=[0, 0]), large(kv_lens=[9000], q_lens=8, k=2048)]
)

test_top_keys = check_each(
    top_keys_call,
    [
        *(
            case(lens=[4500, 301, 300, 0], k=300, values=values)
            for values in ("normal", "crowded", "tied", "special")
        ),
        case(lens=[20_000], k=2048, margin=None),
        *(case(lens=[34_000, 9000, 40], k=50, values=values) for values in ("tied", "special")),
        case(lens=[64, 56], k=1, margin=8),
        case(lens=[700], k=699, pad=1, offset=1),
        *(
            large(lens=[131_072, 2049, 70_001], k=2048, values=values)
            for values in ("normal", "crowded", "tied")
        ),
    ],
)

test_sparse_mla_attention = check_each(
    sparse_mla_call,
    [
        *(case(kv_lens=[300, 0, 20], k=128, heads=16, page=64, scaled=scaled) for scaled in (False, True)),
        *(case(k=70, holes=True, table=False, scaled=scaled) for scaled in (False, "other")),
        case(kv_lens=[60, 9], q_lens=[3, 2], heads=20, counts=True, page=1),
        case(heads=3, dtype=FP16, holes=True),
        case(size=(72, 5), pad=3, offset=1, lse="transposed"),
        case(scaled=True, pad=3, offset=1, q_lens=2),
        case(k=0),
        *(case(kv_lens=[500], k=330, heads=70, holes=True, scaled=scaled) for scaled in (False, True)),
        *(large(kv_lens=[9000] * 8, k=2048, heads=heads, page=64, scaled=True) for heads in (8, 16, 128)),
        large(kv_lens=[3000], q_lens=300, k=2048, heads=16, page=64, counts=True),
    ],
)


def test_a_largest_code_needs_no_larger_scale(target):
    call = write_index_call(target.fp8_type, tokens=1)
    call["k"].fill_(448 / 32 if target.fp8 == torch.float8_e4m3fn else 224 / 32)
    call["slots"].zero_()
    target.check(call)
    assert call.expectations[0].value.flatten()[16 * 128 :][:4].view(FP32) == 1 / 32


def test_many_ties(target):
    logits = (torch.arange(5000) % 100 == 0).float().expand(3, -1)
    winners = sorted({*range(0, 5000, 100), *range(2019)})
    expected = int32([winners, [*range(5), *[-1] * 2043], [-1] * 2048])
    out = placed(torch.zeros_like(expected))
    target.check(
        Call(tenon.top_keys, placed(logits), int32([5000, 5, 0]), 2048, out=out).expect(Same(out, expected))
    )


def test_an_index_of_no_key_reads_no_slot(target):
    cache = poisoned((1, 16, 576), BF16)
    cache[0, 5], cache[0, 9] = 2, 4
    out, lse = poisoned((1, 2, 512), BF16), poisoned((2, 1), FP32)
    q = filled((1, 2, 512), 0), filled((1, 2, 64), 0)
    call = Call(
        tenon.sparse_mla_attention, *q, cache, int32([[5, -1, 9, *[-1] * 61]]), scale=1.0, out=out, lse=lse
    )
    target.check(call.expect(Near(out, 3.0), Near(lse, math.log(2), 1e-6)))


@pytest.mark.once_per_device
def test_the_logits_of_a_long_prompt_come_in_slices(target):
    """At 128k keys, those of all 2,100 tokens would be over 1 GiB. Only the last tokens see any keys."""
    call = select_keys_call(target.fp8_type, kv_lens=[20], q_lens=2100, heads=1, page=64, spare_pages=2047)
    plan = target.plan(call)
    assert len(plan.steps) == 6 and plan.workspace_bytes == 512 << 20
    if target.kind != "model":  # A block for each token is too slow there.
        target.check(call)
