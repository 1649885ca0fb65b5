"""MLA's decode, its plan, its cache writes, and moonmath's calls."""

import inspect
import math

import pytest
import torch

import tenon
from tenon import PageList, Rotation, Shard, aiter, reference
from tenon._testing.attention import starts
from tenon._testing.memory import BF16, int32, normal
from tenon.aiter import moonmath
from tenon.aiter.mla import get_meta_param, mla_decode_fwd
from tests.aiter.forms import assert_near, assert_same, tables
from tests.support.work import Work

pytestmark = pytest.mark.usefixtures("device")

HEADS, LATENT, ROPE, SLOTS = 12, 512, 64, 96
ROW = LATENT + ROPE
# The softmax weights are rounded to bf16, by up to 2^-9 of each, and meet values of up to 4.
SLACK = 2**-7
# Tensor cores sum fp8 products to about 13 bits, and the sums here are below 8.
LSE_SLACK = 2**-10
UNWRITTEN = 7.0


def dtype_of(fp8):
    return aiter.dtypes.fp8 if fp8 else BF16


def unwritten(*shape, dtype=BF16):
    return torch.full(shape, UNWRITTEN).to(dtype)


def decode_arguments(lens=(17, 40, 0), queries=(1, 3, 1), page=1, q_fp8=False, kv_fp8=False):
    """The eight positional arguments, with an index buffer that is too long, as vLLM's is."""
    pages = [-(-n // page) for n in lens]
    indices = torch.cat([torch.randperm(SLOTS // page)[: sum(pages)].int(), int32([-1] * 5)])
    return [
        normal((sum(queries), HEADS, ROW), dtype_of(q_fp8)),
        normal((SLOTS // page, page, 1, ROW), dtype_of(kv_fp8)),
        unwritten(sum(queries), HEADS, LATENT),
        *(starts(queries), starts(pages), indices, int32([(n - 1) % page + 1 for n in lens]), max(queries)),
    ]


def assert_decoded(arguments, lse=None, lens=(17, 40, 0), **meaning):
    q, cache, out, q_starts, page_starts, indices = arguments[:6]
    expected_lse = torch.empty(HEADS, len(q), dtype=torch.float64)
    expected = reference.mla_attention(
        *(q[..., :LATENT], q[..., LATENT:], cache[:, :, 0], PageList(indices, page_starts), int32(lens)),
        cu_seqlens_q=q_starts,
        lse=expected_lse,
        **meaning,
    )
    assert_near(out, expected, SLACK)
    if lse is not None:
        assert_near(lse, expected_lse.T, LSE_SLACK)


@pytest.mark.parametrize(("q_fp8", "kv_fp8"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("causal", [True, False])
def test_decode_as_vllm_calls_it(q_fp8, kv_fp8, causal):
    arguments = decode_arguments(q_fp8=q_fp8, kv_fp8=kv_fp8)
    q_scale, kv_scale = torch.tensor(0.75), torch.tensor([0.5])
    with Work() as work:
        _, lse = mla_decode_fwd(
            *arguments, sm_scale=0.03, q_scale=q_scale, kv_scale=kv_scale, causal=causal, return_lse=True
        )
    assert work.names == ["tenon::mla_attention"]
    assert lse.is_contiguous()
    scales = {"q_scale": q_scale if q_fp8 else None, "kv_scale": kv_scale if kv_fp8 else None}
    assert_decoded(arguments, lse, scale=0.03, causal=causal, **scales)


@pytest.mark.parametrize(
    ("positional", "keywords", "scale"),
    [
        ((), {}, ROW**-0.5),
        ((16, 1, 0.03), {}, 0.03),
        ((), {"sm_scale": 0.03, "page_size": 16}, 0.03),
        ((0.03,), {}, 0.03),
        ((0.03,), {"logit_cap": 0.0}, 0.03),
        ((0.03, 0.0, 4), {}, 0.03),
        ((None, 0.0, 4), {}, ROW**-0.5),
    ],
)
def test_the_ninth_argument_of_both_years(positional, keywords, scale):
    arguments = decode_arguments(page=16)
    assert mla_decode_fwd(*arguments, *positional, **keywords)[1] is None
    assert_decoded(arguments, scale=scale)


def test_decode_takes_bytes_and_oversized_buffers():
    arguments = decode_arguments(kv_fp8=True)
    q, cache, out, q_starts, page_starts, indices, _, longest = arguments
    # For pages of 1, some callers give whole lengths as those of the last page.
    buffers = torch.cat([page_starts, int32([-9])]), indices, int32([17, 40, 0, -9])
    mla_decode_fwd(q, cache.view(torch.uint8), out, q_starts, *buffers, longest)
    assert_decoded(arguments, scale=ROW**-0.5)


@pytest.mark.parametrize(("rank", "lens"), [(0, (6, 1)), (2, (5, 0))])
def test_decode_of_a_shard(rank, lens):
    arguments = decode_arguments(lens, (4, 2))
    _, lse = mla_decode_fwd(
        *arguments, return_lse=True, g_kv_indptr=int32([0, 17, 19, -9]), cp_world_size=3, cp_rank=rank
    )
    assert_decoded(arguments, lse, lens, scale=ROW**-0.5, shard=Shard(rank, 3, int32([17, 2])))


def test_the_plan_goes_through_as_in_vllm():
    arguments = decode_arguments()
    info = aiter.get_mla_metadata_info_v1(3, 3, HEADS, BF16, BF16, is_sparse=False, fast_mode=True)
    assert [dtype for _, dtype in info] == [torch.uint64] + [torch.int32] * 5
    assert [shape[1:] for shape, _ in info] == [(), (), (8,), (), (2,), ()]
    buffers = [torch.full(shape, -1).to(dtype) for shape, dtype in info]
    meta, work_starts, work, *reduce = buffers
    aiter.get_mla_metadata_v1(
        *(arguments[3], arguments[4], arguments[6], HEADS, 1, True, meta, work, work_starts, *reduce),
        page_size=1,
        kv_granularity=16,
        max_seqlen_qo=3,
        uni_seqlen_qo=-1,
        dtype_q=BF16,
    )
    assert not work_starts.any() and not reduce[0].any()

    splits, split_starts = get_meta_param(None, 3, 62, HEADS, 3, BF16)
    assert split_starts.dtype == torch.int32 and split_starts.tolist() == [0, splits, 2 * splits, 3 * splits]
    assert get_meta_param(5, 1, 62, HEADS, 3, BF16)[1].tolist() == [0, 5]
    mla_decode_fwd(*arguments, 1, 1, 0.03, 0.0, splits, split_starts, *buffers)
    assert_decoded(arguments, scale=0.03)

    with pytest.raises(NotImplementedError, match="topk is 2048"):
        aiter.get_mla_metadata_v1(*arguments[3:6], HEADS, 1, True, *buffers, topk=2048)


def test_vllm_finds_the_keywords_that_it_looks_for():
    names = list(inspect.signature(mla_decode_fwd).parameters)
    assert names[8] == "page_size" and {"q_scale", "kv_scale", "causal"} <= set(names)


@pytest.mark.parametrize(
    ("positional", "keywords", "error", "message"),
    [
        ((), {"logit_cap": 30.0}, NotImplementedError, "logit_cap is 30.0"),
        ((0.03, 30.0), {}, NotImplementedError, "logit_cap is 30.0"),
        ((1, 2), {}, NotImplementedError, "nhead_kv is 2"),
        ((), {"return_logits": True}, NotImplementedError, "return_logits"),
        ((16,), {}, ValueError, "page_size is 16"),
        ((0.03,), {"sm_scale": 0.03}, TypeError, "argument 9 is sm_scale"),
        ((0.03, 0.0, 1, None), {}, TypeError, "argument 9 is sm_scale"),
        ((), {"cp_world_size": 2}, ValueError, "global_lens is missing"),
        ((), {"cp_world_size": 2, "g_kv_indptr": [17, 40, 0]}, ValueError, r"g_kv_indptr has shape \[3\]"),
    ],
)
def test_decode_refuses(positional, keywords, error, message):
    arguments = decode_arguments()
    keywords = {key: int32(value) if isinstance(value, list) else value for key, value in keywords.items()}
    with pytest.raises(error, match=message):
        mla_decode_fwd(*arguments, *positional, **keywords)
    assert (arguments[2] == UNWRITTEN).all()


@pytest.mark.parametrize("name", ["auto", "fp8", "fp8_e4m3"])
def test_concat_and_cache_mla(name):
    fp8, scale, slots = name != "auto", torch.tensor(0.5), torch.tensor([5, -1, 33])
    latent, rope = normal((4, ROW)).split([LATENT, ROPE], 1)
    cache, expected = (unwritten(3, 16, ROW, dtype=dtype_of(fp8)) for _ in range(2))
    given = cache.view(torch.uint8) if name == "fp8" else cache
    with pytest.raises(ValueError, match="kv_cache_dtype"):
        aiter.concat_and_cache_mla(latent, rope, given, slots, "auto" if fp8 else "fp8", scale)
    assert_same(cache, expected)
    aiter.concat_and_cache_mla(latent, rope, given, slots, name, scale)
    reference.write_mla_cache(latent, rope, expected, slots, kv_scale=scale if fp8 else None)
    assert_same(cache, expected)


@pytest.mark.parametrize(("q_fp8", "kv_fp8"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize(("neox", "nope_first", "every"), [(True, True, False), (False, False, True)])
def test_fused_prepare(q_fp8, kv_fp8, neox, nope_first, every):
    """The fifth token has no slot, and so is padding. The keys and the cache come with their one head."""
    q, k = normal((5, HEADS, ROW)).split([LATENT, ROPE], 2), normal((5, 1, ROW)).split([LATENT, ROPE], 2)
    slots, positions, (cos, sin) = torch.tensor([5, -1, 33, 6]), torch.tensor([3, 0, 39, 7, 1]), tables(32)
    k_scale, q_scale = torch.tensor(0.5), torch.tensor(0.25)
    cache, expected_cache = (unwritten(3, 16, ROW, dtype=dtype_of(kv_fp8)) for _ in range(2))
    out, expected = (unwritten(5, HEADS, ROW, dtype=dtype_of(q_fp8)) for _ in range(2))
    with Work() as work:
        aiter.fused_qk_rope_concat_and_cache_mla(
            *(*q, *k, cache[:, :, None], out, slots, k_scale, q_scale, positions, cos, sin),
            *(neox, nope_first, every),
        )
    assert work.names == ["tenon::mla_prepare"]
    tenon.mla_prepare(
        *(x[:4] for x in q),
        *(x[:4, 0] for x in k),
        *(Rotation(positions[:4], cos, sin, "neox" if neox else "gptj"), expected_cache, slots),
        q_scale=q_scale if q_fp8 else None,
        kv_scale=k_scale if kv_fp8 else None,
        rope_first=not nope_first,
        all_queries=every,
        q_out=expected[:4],
    )
    assert_same(out, expected)
    assert_same(cache, expected_cache)
    assert bool((out[1].float() == UNWRITTEN).all()) != every


@pytest.mark.parametrize("heads", [1, 3, 12])
def test_a_one_row_table_rotates_nothing_in_a_mixed_batch(heads):
    """Two decodes, which have queries, come before a prefill."""
    q, k, one = normal((2, heads, ROW)), normal((4, ROW)), torch.tensor(1.0)
    out, cache, ones = unwritten(2, heads, ROW), unwritten(1, 4, ROW), torch.ones(1, 32, dtype=BF16)
    aiter.fused_qk_rope_concat_and_cache_mla(
        *(*q.split([LATENT, ROPE], 2), *k.split([LATENT, ROPE], 1), cache, out, torch.arange(4), one, one),
        *(torch.tensor([0, 900_000, 5, 6]), ones, torch.zeros_like(ones), True, True),
    )
    assert_same(out, q)
    assert_same(cache[0], k)


def test_moonmath_shards_merge_to_the_whole():
    """Two sequences of 21 and 2 tokens, with two queries each. The third rank holds nothing of the second."""
    q, pool, whole = normal((4, HEADS, ROW)), normal((23, 1, ROW), aiter.dtypes.fp8), int32([21, 2])
    q = [part.contiguous() for part in q.split([LATENT, ROPE], 2)]
    every = torch.arange(23, dtype=torch.int32)
    expected_lse = torch.empty(HEADS, 4, dtype=torch.float64)
    expected = reference.mla_attention(
        *(*q, pool, PageList(every, starts([21, 2])), whole),
        scale=0.05,
        kv_scale=torch.tensor(0.5),
        lse=expected_lse,
    )
    expected_lse = expected_lse.T / math.log(2)

    out, lse = unwritten(4, HEADS, LATENT), torch.empty(4, HEADS)
    moonmath.mla_decode_a16w8(*q, pool, out, int32([21, 2, -9]), every, starts([21, 2]), 0.05, 0.5, lse)
    assert_near(out, expected, SLACK)
    assert_near(lse, expected_lse, LSE_SLACK)

    parts, part_lse = unwritten(3, 4, HEADS, LATENT), torch.empty(3, 4, HEADS)
    for rank in range(3):
        lists = every[:21][rank::3], every[21:][rank::3]
        lens = [len(indices) for indices in lists]
        moonmath.mla_decode_a16w8(
            *(*q, pool, parts[rank], int32(lens), torch.cat(lists), starts(lens), 0.05, 0.5),
            lse=part_lse[rank],
            glen=int32([21, 2, -9]),
            cp_rank=rank,
            cp_world=3,
        )
    assert (part_lse[2, 2:] == -math.inf).all() and not parts[2, 2:].any()
    out, lse, before = unwritten(4, HEADS, LATENT), torch.empty(4, HEADS), part_lse.clone()
    moonmath.mla_dcp_lse_merge_ranks(parts, part_lse, out, lse)
    assert_near(out, expected, SLACK)
    assert_near(lse, expected_lse, LSE_SLACK)
    assert_same(part_lse, before)
