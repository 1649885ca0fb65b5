"""Latent attention, its cache writers and the merge of many parts, against the reference."""

import math

import pytest
import torch

import tenon
from tenon import Rotation, Scheme, Shard
from tenon._testing.attention import starts, varlen_call
from tenon._testing.call import Call
from tenon._testing.judge import Anything, Near, Same
from tenon._testing.memory import BF16, FP16, FP32, Mirror, filled, int32, int64, placed
from tenon._testing.mla import merge_parts_call, mla_call, owners, page_out, prepare_call, write_mla_call
from tenon.reference._numbers import bits
from tests.support.cases import case, check_each, in_types, large

SMALL = (48, 16)

ATTENTION = [
    case(kv_lens=[1], heads=1),
    # Either side of the tiles of 16 and 64 query rows, and of 32 and 64 keys
    *(case(kv_lens=[33, 7], heads=heads, dtype=BF16) for heads in (3, 12, 16, 17, 64, 65)),
    case(kv_lens=[20], heads=128),
    case(kv_lens=[31, 32, 33, 63, 64, 65], heads=2),
    # Long enough to be split over workers, and to go round the stages of a pipeline
    case(kv_lens=[900], heads=3),
    case(kv_lens=[3, 450, 0, 1, 130], heads=2, page=64, dtype=BF16),
    case(kv_lens=[600, 20], heads=2, fp8=True),
    *(case(kv_lens=[700, 100], heads=50, fp8=fp8, dtype=BF16) for fp8 in (False, True)),
    case(kv_lens=[1, 2, 0, 3] * 10, heads=1, dtype=BF16),
    case(kv_lens=[2, 0, 1] * 100, heads=1, size=(8, 8), dtype=BF16),
    case(kv_lens=[0, 0]),
    # Several queries: the causal limit falls inside a tile, at its edge, and before the first key.
    case(kv_lens=[40, 66], q_lens=4, heads=5),
    case(kv_lens=[70, 3], q_lens=8, heads=12, dtype=BF16),
    case(kv_lens=[260], q_lens=8, heads=2, dtype=FP16),
    case(kv_lens=[40, 2], q_lens=3, heads=6, causal=False),
    case(kv_lens=[9, 70, 33, 0, 40], q_lens=[1, 5, 0, 2, 3], heads=7, spare_tokens=2),
    case(kv_lens=[9, 70, 33], q_lens=[2, 5, 1], max_query_len=2, dtype=BF16),
    case(kv_lens=[300, 70, 33], q_lens=[1, 20, 4], max_query_len=1, may_skip=False, dtype=BF16),
    case(kv_lens=[9, 50], q_lens=[2, 5], max_query_len=5, causal=False, dtype=FP16),
    case(kv_lens=[90], q_lens=[70], heads=1, dtype=BF16),
    *(case(kv_lens=[70, 130], page=page, dtype=BF16) for page in (1, 3, 48, 64, 256)),
    case(kv_lens=[70, 130], page=1, fp8=True, dtype=BF16),
    case(kv_lens=[64, 32], page=32, spare_pages=0, dtype=BF16),
    *(
        case(kv_lens=[33, 0, 96, 1], q_lens=2, table=form, page=page, dtype=BF16)
        for form in ("list", "last_page")
        for page in (1, 16)
    ),
    case(kv_lens=[40, 70], q_lens=[5, 1], heads=12, fp8=True),
    case(kv_lens=[40, 70], q_lens=2, heads=12, fp8=True, fp8_q=True, joined=True),
    case(fp8_q=True),
    case(fp8=True, fp8_q=True, scales=False, dtype=BF16),
    case(fp8="other", fp8_q=True, dtype=BF16),
    case(fp8=True, fp8_q="other", dtype=FP16),
    # A bf16 query keeps its range beside an fp8 cache.
    *(case(fp8=True, q_gain=gain, dtype=BF16) for gain in (1e-12, 1e12)),
    case(kv_lens=[200], q_std=60.0),
    case(scale=-0.05, lse=False, dtype=BF16),
    case(scale=0.0, q_lens=2, dtype=BF16),
    case(joined=True, lse="transposed", pad=8, cache_pad=16),
    case(pad=1, offset=1, cache_pad=1),
    case(fp8=True, fp8_q=True, pad=3, offset=1, cache_pad=5, dtype=BF16),
    *(
        case(kv_lens=[70, 5], q_lens=2, size=size)
        for size in ((1, 0), (20, 6), (128, 32), (512, 0), (511, 63))
    ),
    case(kv_lens=[700, 5], heads=18, size=(36, 64), fp8=True),
    # Shards: the newest keys, which a causal query may not see, are on this rank or on another.
    *(case(kv_lens=[70, 2, 9], q_lens=4, shard=(rank, 3, 1), dtype=BF16) for rank in range(3)),
    *(case(kv_lens=[67, 18, 3], q_lens=[6, 4, 1], shard=(rank, 2, 16), dtype=FP16) for rank in range(2)),
    case(kv_lens=[135, 22], q_lens=5, shard=(1, 4, 3), global_lens="summed", table="last_page", fp8=True),
    case(kv_lens=[70, 2], q_lens=2, shard=(2, 3, 1), global_lens=None, causal=False, dtype=BF16),
    case(q_lens=3, shard=(0, 1, 1), dtype=BF16),
    # One rank of DeepSeek-V3 and of Kimi-K3, and all of DeepSeek-V3's heads
    large(kv_lens=[8192] * 8, heads=16, page=64, dtype=BF16),
    large(kv_lens=[(613 * b) % 4096 for b in range(64)], heads=16, page=1, table="list", dtype=FP16),
    large(kv_lens=[100 + b for b in range(300)], heads=12, fp8=True, fp8_q=True, joined=True, dtype=BF16),
    large(kv_lens=[150000, 5, 3000], q_lens=4, heads=12, page=1, fp8=True, dtype=BF16),
    large(kv_lens=[4096] * 16, q_lens=2, heads=128, page=64, dtype=BF16),
    large(kv_lens=[9000, 300, 7, 4000], q_lens=[8, 1, 3, 5], heads=128, page=128, fp8=True, dtype=FP16),
    large(kv_lens=[20000, 300], q_lens=3, heads=20, size=(256, 32), pad=1, dtype=BF16),
    large(kv_lens=[2**20], q_lens=2, heads=16, page=64, fp8=True, dtype=BF16),
]

WRITE = [
    case(tokens=1),
    case(tokens=70, page=1, joined=True),
    case(tokens=16, page=3, skips=True, spare_tokens=2),
    case(tokens=16, fp8=True, skips=True),
    case(fp8="other", scales=False, cache_pad=16),
    case(fp8=True, pad=1, offset=1, cache_pad=3),
    *(case(size=size, fp8=fp8) for size in ((1, 0), (20, 6), (511, 63)) for fp8 in (False, True)),
    large(tokens=8192, page=64, fp8=True, joined=True, dtype=BF16),
]

PREPARE = [
    *(case(heads=heads, tokens=3, dtype=BF16) for heads in (1, 12, 16, 33, 128)),
    *(case(fp8=fp8, fp8_q=fp8_q, joined=True) for fp8 in (False, True) for fp8_q in (False, True)),
    case(fp8="other", fp8_q=True, scales=False),
    case(turn=None),
    case(turn=None, fp8=True, fp8_q=True, rope_first=True),
    case(turn=None, size=(40, 0)),
    case(turn=None, size=(21, 7), fp8=True),
    case(turn={"style": "gptj", "table": FP32}, rope_first=True),
    case(turn={"offsets": True, "wild": True}, page=1),
    case(turn={"width": 32, "tail": True}),
    case(turn={"width": 20, "style": "gptj", "per_element": True}),
    case(size=(20, 6), fp8_q=True, rope_first=True),
    case(fp8=True, pad=1, offset=1, cache_pad=3),
    case(pad=8, cache_pad=8),
    # Padding, and decodes followed by prefills
    *(case(tokens=16, heads=2, skips=True, spare_tokens=2, all_queries=on) for on in (False, True)),
    case(tokens=40, queries=3, skips=True, turn={"offsets": True}),
    case(tokens=9, queries=0, fp8=True),
    case(tokens=0, spare_tokens=3, all_queries=True),
    large(tokens=128, heads=128, page=64, fp8=True, fp8_q=True, joined=True, dtype=BF16),
    large(tokens=8192, queries=200, heads=12, page=1, turn={"style": "gptj"}, skips=True, dtype=FP16),
]

MERGE = [
    *(case(shape=(3, 5, 3, size), empties=True) for size in (1, 20, 128, 512, 577)),
    *(case(shape=(parts, 4, 2, 64), empties=True) for parts in (1, 2, 8, 33, 70)),
    case(shape=(0, 4, 2, 64)),
    case(shape=(2, 70, 5, 80), lse=False),
    case(by_token=True, lse="transposed", pad=8, empties=True),
    case(pad=1, offset=1),
    case(lse_std=200.0),
    large(shape=(8, 256, 96, 512), empties=True, dtype=BF16),
]

test_mla_attention = check_each(mla_call, in_types(ATTENTION))
test_write_mla_cache = check_each(write_mla_call, in_types(WRITE))
test_mla_prepare = check_each(prepare_call, in_types(PREPARE))
test_merge_parts = check_each(merge_parts_call, in_types(MERGE, (BF16, FP16, FP32)))


def test_nan_stays_in_its_sequence(target):
    """A tile of query rows, and a worker's share of the keys, may span sequences."""
    call = mla_call(target.fp8_type, kv_lens=[70, 40, 9], q_lens=2, heads=3, lse=False)
    [clean], out = call.expectations, call["out"]
    for b in (0, 2):
        pages = call["block_table"][b]
        call["cache"][pages[pages >= 0].long()] = math.nan
        call["q_latent"][2 * b : 2 * b + 2] = math.nan
    target.check(call.but().expect(clean[2:4], Anything(out[:2]), Anything(out[4:])))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("style", ["neox", "gptj"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
def test_prepare_writes_the_bytes_of_the_separate_operators(target, dtype, style, fp8):
    turn = {"style": style, "table": FP32}
    call = prepare_call(target.fp8_type, tokens=24, heads=3, dtype=dtype, fp8=fp8, fp8_q=fp8, turn=turn)
    mirror = Mirror(target.device)
    given = mirror(call.arguments)
    with target.force():
        q_rope, k_rope = tenon.rope(given["q_rope"], given["k_rope"][:, None], given["rotation"])
        tenon.write_mla_cache(
            given["kv_latent"], k_rope[:, 0], given["cache"], given["slots"], kv_scale=given["kv_scale"]
        )
        q = torch.cat([given["q_latent"], q_rope], -1)
        if fp8:
            scheme = Scheme(target.fp8, "tensor", static_scale=given["q_scale"])
            q = tenon.quantize(q.flatten(0, 1), scheme).codes.view(q.shape)
    target.check(
        call.but().expect(Same(call["q_out"], q.cpu()), Same(call["cache"], mirror.fetch(call["cache"])))
    )


@pytest.mark.parametrize("heads", [1, 12, 96])
def test_an_identity_table_of_one_row_rotates_nothing(target, heads):
    """Kimi-K3 has no RoPE, and passes its true positions with such a table."""
    call = prepare_call(target.fp8_type, tokens=3, heads=heads, turn=None).settled()
    call.arguments["rotation"] = Rotation(
        int64([0, 7, 10**6]), filled((1, 32), 1), filled((1, 32), 0), "gptj"
    )
    target.check(call)


def merged(target, calls, kernel=None):
    """Run calls of attention, and return a call of `merge_parts` on their results."""
    mirrors = [target.run(call, kernel) for call in calls]
    parts, part_lse = (
        torch.stack([mirror.fetch(call[name]) for call, mirror in zip(calls, mirrors, strict=True)])
        for name in ("out", "lse")
    )
    return Call(tenon.merge_parts, parts, part_lse, out=calls[0]["out"], lse=calls[0]["lse"])


def as_merged(call):
    """What a merge of parts of the call must give. Rounding the parts and their LSEs doubles the slack."""
    return [Near(e.tensor, e.value, 2 * e.slack) for e in call.expectations]


def shards(whole, ranks, interleave):
    """Yield each rank's part of a call."""
    cache, table, lens = whole["cache"], whole["block_table"], whole["kv_lens"].tolist()
    sequences = [bits(cache)[table[b].long()].flatten(0, 1)[:keys] for b, keys in enumerate(lens)]
    for rank in range(ranks):
        held = [
            rows[owner == rank]
            for rows, owner in zip(sequences, owners(lens, ranks, interleave), strict=True)
        ]
        local = [len(rows) for rows in held]
        part, pages = page_out(torch.cat(held).view(cache.dtype), local, cache.shape[1])
        shard = Shard(rank, ranks, whole["kv_lens"], interleave)
        yield whole.but(cache=part, block_table=pages, kv_lens=int32(local), shard=shard)


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize(
    "settings",
    [
        case(kv_lens=[50, 5], heads=96, size=SMALL),
        case(kv_lens=[70, 6], heads=3, fp8=True, interleave=4),
        large(kv_lens=[32768, 5, 1001, 4], heads=96, page=64),
        large(kv_lens=[32768, 70, 1026], heads=96, page=64, fp8=True, interleave=64),
    ],
)
def test_eight_shards_merge_to_the_whole(target, settings, queries):
    """The short sequences leave some ranks with nothing."""
    options = dict(settings)
    interleave = options.pop("interleave", 1)
    whole = mla_call(target.fp8_type, q_lens=queries, **options)
    calls = list(shards(whole, 8, interleave))
    assert 0 in calls[-1]["kv_lens"]
    for kernel in target.candidates(whole):
        target.check(merged(target, calls, kernel).expect(*as_merged(whole)))


@pytest.mark.parametrize(
    "settings",
    [
        case(q_lens=[20, 3, 9], context=[70, 0, 30], heads=2, chunk=32),
        large(q_lens=[2048, 1, 700], context=[9000, 5000, 0], heads=16, chunk=4096),
    ],
)
def test_prefill_with_chunked_context(target, settings):
    """Prefill expands the latents to heads of 192/128, a chunk of the cached context at a time."""
    q_lens, context, heads, chunk = settings.values()
    kv_lens = [old + new for old, new in zip(context, q_lens, strict=True)]
    whole = varlen_call(q_lens, kv_lens, (heads, heads), size=192, v_size=128, causal=True)

    def over(spans, causal):
        firsts = whole["cu_seqlens_k"].tolist()
        keys = torch.tensor([firsts[b] + j for b, span in enumerate(spans) for j in span])
        lens = starts([len(span) for span in spans])
        return whole.but(
            k=placed(whole["k"][keys]), v=placed(whole["v"][keys]), cu_seqlens_k=lens, causal=causal
        )

    calls = [over([range(old, total) for old, total in zip(context, kv_lens, strict=True)], True)]
    for first in range(0, max(context), chunk):
        calls.append(over([range(first, min(first + chunk, old)) for old in context], False))
    target.check(merged(target, calls).expect(*as_merged(whole)))
