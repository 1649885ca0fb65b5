"""Prefill, paged decode and the merge."""

import math

import pytest
import torch

from tenon import aiter, reference
from tenon._testing.memory import int32, normal
from tenon.aiter.ops.triton.unified_attention import unified_attention
from tests.aiter.forms import (
    BLOCKS,
    HEADS,
    KV_HEADS,
    PAGE,
    SIZE,
    assert_near,
    assert_same,
    dense_cache,
    laid_out,
    qkv,
)

pytestmark = pytest.mark.usefixtures("device")

# The softmax weights are rounded to bf16, by up to 2^-9 of each, and meet values of up to 4.
SLACK = 2**-7
UNWRITTEN = 7.0


def assert_attends(got, expected):
    """The reference has NaN in the rows that a call skips."""
    assert_near(got, expected.nan_to_num(UNWRITTEN), SLACK)


def unwritten(tokens):
    return torch.full((tokens, HEADS, SIZE), UNWRITTEN, dtype=torch.bfloat16)


def batch():
    """A block table whose rows are a slice of a wider one, and three lengths."""
    return int32([[4, 1, 6, -1], [2, -1, -1, -1], [0, 5, -1, -1]])[:, :3], int32([40, 5, 17])


def scales(fp8):
    """What AITER is given, and what a cache of that type then stands for."""
    given = torch.tensor(0.75), torch.tensor([0.5])
    return given, {"k_scale": given[0], "v_scale": given[1]} if fp8 else {}


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {}),
        ({"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
        ({"window_size": (3, 1), "logits_soft_cap": 1.5}, {"window": (3, 1), "soft_cap": 1.5}),
        ({"window_size": [2, 0, 0], "deterministic": True, "how_v3_bf16_cvt": 0}, {"window": (2, 0)}),
        ({"window_size": None, "min_seqlen_q": None}, {}),
        ({"min_seqlen_q": 1}, {"min_query_len": 2}),
        ({"min_seqlen_q": 2}, {"min_query_len": 3}),
    ],
)
def test_flash_attn_varlen_func(options, meaning):
    (q, k, v), starts, out = qkv(12), int32([0, 1, 10, 12]), unwritten(15)
    result = aiter.flash_attn_varlen_func(q, k, v, starts, starts, 9, 9, out=out[3:], **options)
    assert result.data_ptr() == out[3:].data_ptr()
    assert_attends(out[3:], reference.varlen_attention(q, k, v, starts, starts, **meaning))


def test_flash_attn_varlen_func_returns_the_lse():
    (q, k, v), q_starts, k_starts = qkv(12), int32([0, 4, 12]), int32([0, 7, 12])
    slopes, sinks, expected_lse = torch.rand(HEADS), torch.randn(HEADS), torch.empty(HEADS, 12)
    arguments = (q, k, v[..., :32], q_starts, k_starts)
    out, lse = aiter.flash_attn_varlen_func(
        *arguments, 8, 7, alibi_slopes=slopes, sink_ptr=sinks, return_lse=True
    )
    assert_attends(
        out, reference.varlen_attention(*arguments, alibi_slopes=slopes, sinks=sinks, lse=expected_lse)
    )
    assert_near(lse, expected_lse)


def test_a_call_with_no_keys_gives_zeros_and_minus_infinity():
    q, k, v = qkv(3)
    out, lse = aiter.flash_attn_varlen_func(
        q, k[:0], v[:0], int32([0, 3]), int32([0, 0]), 3, 0, return_lse=True
    )
    assert not out.any() and (lse == -math.inf).all()


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("year", [2025, 2026])
def test_flash_attn_varlen_func_takes_every_argument_by_position(paged, year):
    (q, k, v), table, out = qkv(62), None, unwritten(6)
    if paged:
        (k, v, *_), table = dense_cache(), batch()[0]
    arguments = (q[:6], k, v, int32([0, 3, 4, 6]), int32([0, 40, 45, 62]))
    options = (3, 40, 0, 0.0, 0.2, 0.0, True, (-1, -1), None, None, False, False, False)
    rounding = () if year == 2025 else (1,)
    assert aiter.flash_attn_varlen_func(*arguments, *options, *rounding, table, out) is out
    assert_attends(out, reference.varlen_attention(*arguments, block_table=table, scale=0.2, causal=True))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dropout_p", 0.1),
        ("return_attn_probs", True),
        ("window_size", (4, 0, 2)),
        ("bias", None),
        ("cu_seqlens_q_padded", None),
        ("cu_seqlens_k_padded", None),
    ],
)
def test_flash_attn_varlen_func_refuses_what_it_lacks(name, value):
    starts, out = int32([0, 3]), unwritten(3)
    with pytest.raises(NotImplementedError, match=f"flash_attn_varlen_func: {name}"):
        aiter.flash_attn_varlen_func(*qkv(3), starts, starts, 3, 3, out=out, **{name: value or starts})
    assert_same(out, unwritten(3))


def v1(
    out, q, stored, starts=None, name="auto", layout="NHD", given=(None, None), slopes=None, cap=0.0, **rest
):
    (table, lengths), workspace = batch(), torch.empty(0, dtype=torch.uint8)
    options = 40, slopes, name, layout, cap, *given
    return aiter.paged_attention_v1(out, workspace, q, *stored, 0.2, table, starts, lengths, *options, **rest)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("name", ["auto", "fp8"])
@pytest.mark.parametrize(("window", "mtp"), [(0, 1), (1, 1), (6, 1), (0, 2)])
def test_paged_attention_v1(layout, name, window, mtp):
    q, out, dense, slopes = qkv(8)[0], unwritten(8), dense_cache(name == "fp8"), torch.rand(HEADS) / 8
    given, meant = scales(name == "fp8")
    stored = [side.view(torch.uint8) if name == "fp8" else side for side in laid_out(dense, layout)]
    assert v1(out, q, stored, None, name, layout, given, slopes, 2.0, sliding_window=window, mtp=mtp) is out

    options = {"scale": 0.2, "soft_cap": 2.0, "alibi_slopes": slopes, "window": (window - 1, -1)}
    assert_attends(
        out[: 3 * mtp], reference.paged_attention(q[: 3 * mtp], dense._replace(**meant), *batch(), **options)
    )
    assert_same(out[3 * mtp :], unwritten(8 - 3 * mtp))


@pytest.mark.parametrize(
    ("starts", "form"),
    [
        ([0, 1, 4, 5], "whole"),
        ([0, 1, 2, 3], "view"),
        ([0, 1, 2, 4], "view"),
        ([0, 3, 4, 5], "copy"),
        ([0, 1, 2, 5], "copy"),
    ],
)
def test_paged_attention_v1_skips_prefills_and_finds_the_last_length(starts, form):
    q, out, dense, starts = qkv(5)[0], unwritten(5), dense_cache(), int32([9, *starts])[1:]
    v1(out, q, dense[:2], {"whole": starts, "view": starts[:3], "copy": starts[:3].clone()}[form])
    assert_attends(
        out, reference.paged_attention(q, dense, *batch(), cu_seqlens_q=starts, max_query_len=1, scale=0.2)
    )


def test_paged_attention_v1_writes_fp8_bytes():
    q, dense, out_scale = qkv(3)[0], dense_cache(), torch.tensor([0.25])
    out = torch.zeros(3, HEADS, SIZE, dtype=torch.uint8)
    v1(out, q, dense[:2], fp8_out_scale=out_scale)
    assert_near(
        out.view(aiter.dtypes.fp8), 4 * reference.paged_attention(q, dense, *batch(), scale=0.2), 4 * SLACK
    )


def test_paged_attention_v1_refuses_bad_calls():
    q, out, stored = qkv(3)[0], unwritten(3), dense_cache()[:2]
    with pytest.raises(ValueError, match="kv_cache_layout is 'DHN'"):
        v1(out, q, stored, layout="DHN")
    with pytest.raises(ValueError, match="expected rows for 3 sequences of 2 queries"):
        v1(out, q, stored, mtp=2)
    with pytest.raises(NotImplementedError, match="mtp"):
        v1(out, q, stored, int32([0, 1, 2, 3]), mtp=2)
    assert_same(out, unwritten(3))


def rocm(out, q, stored, name="auto", given=(None, None), slopes=None, page=PAGE, **rest):
    scratch = torch.empty(3, 0)
    arguments = (out, *scratch, q, *stored, KV_HEADS, 0.2, *batch(), page, 40, slopes, name, *given)
    return aiter.paged_attention_rocm(*arguments, **rest)


@pytest.mark.parametrize("layout", ["classic", "shuffled"])
@pytest.mark.parametrize(
    ("name", "per_token", "mtp"), [("auto", False, 1), ("fp8", False, 2), ("fp8", True, 1)]
)
def test_paged_attention_rocm(layout, name, per_token, mtp):
    q, out, dense, slopes = qkv(3 * mtp)[0], unwritten(3 * mtp), dense_cache(name == "fp8"), torch.rand(HEADS)
    given, meant = scales(name == "fp8")
    if per_token:
        by_block = torch.rand(2, BLOCKS, KV_HEADS, PAGE)
        given, meant = by_block.transpose(1, 2).flatten(2), {"k_scale": by_block[0], "v_scale": by_block[1]}
    assert rocm(out, q, laid_out(dense, layout), name, given, slopes, mtp=mtp) is out
    assert_attends(
        out, reference.paged_attention(q, dense._replace(**meant), *batch(), scale=0.2, alibi_slopes=slopes)
    )


def test_paged_attention_rocm_refuses_bad_calls():
    q, stored = qkv(3)[0], laid_out(dense_cache(), "classic")
    with pytest.raises(ValueError, match="num_kv_heads and block_size"):
        rocm(unwritten(3), q, stored, page=32)
    with pytest.raises(NotImplementedError, match="q_scale is a tensor"):
        rocm(unwritten(3), q, stored, q_scale=torch.ones(1))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("tokens", "max_qlen", "starts"), [(3, 1, None), (3, 26, None), (6, 2, None), (6, 3, [0, 3, 4, 6])]
)
def test_pa_fwd_asm(fp8, tokens, max_qlen, starts):
    q, dense, starts = qkv(tokens)[0], dense_cache(fp8), starts and int32(starts)
    k_scale, v_scale = torch.rand(2, BLOCKS, KV_HEADS, PAGE)
    out = aiter.pa_fwd_asm(
        q, *laid_out(dense, "shuffled"), *batch(), 4, max_qlen, k_scale, v_scale[..., None], qo_indptr=starts
    )
    cache = dense._replace(k_scale=k_scale, v_scale=v_scale) if fp8 else dense
    assert_attends(out, reference.paged_attention(q, cache, *batch(), cu_seqlens_q=starts))


def test_pa_fwd_asm_takes_the_2025_keywords_and_checks_the_stride():
    q, dense, out, (table, lengths) = qkv(3)[0], dense_cache(), unwritten(3), batch()
    k, v = laid_out(dense, "shuffled")
    keywords = {"query": q, "key_cache": k, "value_cache": v, "block_tables": table, "context_lens": lengths}
    with pytest.raises(ValueError, match="block_tables_stride0 is 3"):
        aiter.pa_fwd_asm(**keywords, max_num_blocks=3)
    assert aiter.pa_fwd_asm(**keywords, max_num_blocks=4, out_=out, kernelName="") is out
    assert_attends(out, reference.paged_attention(q, dense, table, lengths))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("layout", ["classic", "shuffled"])
def test_paged_attention_common(fp8, layout):
    q, dense, (given, meant) = qkv(3)[0], dense_cache(fp8), scales(fp8)
    out = aiter.paged_attention_common(
        *(q, *laid_out(dense, layout), None, None, None, *batch(), 4, 0.2, 1, 40, *given),
        kv_cache_dtype="fp8" if fp8 else "auto",
    )
    assert_attends(out, reference.paged_attention(q, dense._replace(**meant), *batch(), scale=0.2))


@pytest.mark.parametrize("fp8", [False, True])
def test_unified_attention(fp8):
    q, dense, (given, meant), out = qkv(6)[0], dense_cache(fp8), scales(fp8), unwritten(6)
    (table, lengths), starts, sinks = batch(), int32([0, 3, 4, 6]), torch.randn(HEADS)
    arguments = q, dense.k, dense.v, out, starts, 3, lengths, 40, 0.2, True, (9, 0), table, 5.0, None
    if fp8:
        with pytest.raises(NotImplementedError, match=r"k_descale has shape \[3, 2\]"):
            unified_attention(*arguments, *torch.ones(2, 3, KV_HEADS))
        assert_same(out, unwritten(6))
    unified_attention(*arguments, *(scale.expand(3, KV_HEADS) for scale in given), sinks=sinks)
    options = {"cu_seqlens_q": starts, "scale": 0.2, "window": (9, 0), "soft_cap": 5.0, "sinks": sinks}
    assert_attends(out, reference.paged_attention(q, dense._replace(**meant), table, lengths, **options))


def test_unified_attention_takes_fp8_queries():
    dense, (given, meant), out, (table, lengths) = dense_cache(True), scales(True), unwritten(6), batch()
    q, q_scale, starts = qkv(6)[0].to(aiter.dtypes.fp8), torch.tensor(1.5), int32([0, 3, 4, 6])
    options = 3, lengths, 40, 0.2, True, (-1, -1), table, 0.0
    unified_attention(q, dense.k, dense.v, out, starts, *options, q_scale, *given)
    meaning = {"cu_seqlens_q": starts, "scale": 0.2, "q_scale": q_scale}
    assert_attends(out, reference.paged_attention(q, dense._replace(**meant), table, lengths, **meaning))


def test_flash_attn_varlen_fp8_pertensor_func():
    codes, starts = [x.to(aiter.dtypes.fp8) for x in qkv(12)], int32([0, 1, 10, 12])
    descales = torch.tensor([1.5, 0.75, 0.5]).view(3, 1, 1, 1)
    out = aiter.flash_attn_varlen_fp8_pertensor_func(
        *codes, *descales, starts, starts, 9, 9, causal=True, window_size=(4, 0), softmax_scale=0.3
    )
    values = (x.double() * scale for x, scale in zip(codes, descales, strict=True))
    assert out.dtype == torch.bfloat16
    assert_attends(
        out, reference.varlen_attention(*values, starts, starts, causal=True, window=(4, 0), scale=0.3)
    )


def test_merge_attn_states_joins_chunks_of_context():
    q, k, v = qkv(9)
    prefix, suffix, whole = (
        aiter.flash_attn_varlen_func(
            q, k[j], v[j], int32([0, 9]), int32([0, len(k[j])]), 9, 9, return_lse=True
        )
        for j in (slice(4), slice(4, 9), slice(9))
    )
    out, lse = unwritten(9), torch.empty(HEADS, 9)
    aiter.merge_attn_states(out, *prefix, *suffix, output_lse=lse)
    assert_near(out, whole[0], 4 * SLACK)
    assert_near(lse, whole[1])


def test_merge_attn_states_copies_the_suffix_of_tokens_without_context():
    prefix, suffix, (prefix_lse, suffix_lse) = *normal((2, 4, HEADS, SIZE)), torch.zeros(2, HEADS, 4)
    prefix_lse[:, 0] = math.inf
    out = torch.zeros(4, HEADS, SIZE, dtype=torch.uint8)
    aiter.merge_attn_states(out, prefix, prefix_lse, suffix, suffix_lse, None, 2, torch.tensor([0.25]))
    expected = suffix.double()
    expected[1] = (expected[1] + prefix[1]) / 2
    assert_near(out.view(aiter.dtypes.fp8), 4 * expected, 2**-9)
