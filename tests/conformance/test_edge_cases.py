"""Kinds of fault that users have reported against libraries like this one, with results worked by hand.

With q = 0, attention gives the mean of the visible values and an LSE of ln(visible keys). That checks masks
and addresses; tests/ops has the same shapes of problem with random data.
"""

import math

import pytest
import torch

import tenon
from tenon import KvCache, Rotation
from tenon._testing import mla
from tenon._testing.attention import page_out, paged_call, varlen_call
from tenon._testing.cache import LAYOUTS
from tenon._testing.call import Call
from tenon._testing.gemm import linear_call
from tenon._testing.judge import ROUNDOFF, Near, Same
from tenon._testing.memory import BF16, FP16, FP32, Mirror, filled, int32, int64, placed, poisoned, scalar
from tenon._testing.rope import rope_and_cache_call
from tests.support.samples import CASES, SAMPLES

SLACK = 1e-5  # For a few fp32 operations on numbers below 40
LATENT = 576  # The width of a row of MLA's cache


def decode(cache, table, lengths, heads, size, queries=1, **options):
    """A call with q = 0, of `paged_attention` or, on a latent cache, of `mla_attention`."""
    q, batch = filled((len(lengths) * queries, heads, size), 0), (cache, table, int32(lengths))
    options["lse"] = poisoned((heads, len(q)), FP32)
    if isinstance(cache, KvCache):
        return Call(tenon.paged_attention, q, *batch, out=poisoned(q.shape, BF16), **options)
    out = poisoned((len(q), heads, 512), BF16)
    return Call(tenon.mla_attention, *q.split(512, -1), *batch, scale=0.1, out=out, **options)


def check_mean(target, call, mean, keys, slack=0.0):
    """The queries see so many keys, whose values have this mean. A query that sees none gets zeros."""
    keys = torch.as_tensor(keys).double()
    out = Near(call["out"], mean * keys.sign()[..., None, None], slack)
    target.check(call.expect(out, Near(call["lse"], keys.log(), SLACK)))


def paged(v, lengths, layout="nhd", page=16, window_left=-1, dtype=BF16):
    return page_out(torch.randn(v.shape), v, [1] * len(lengths), lengths, window_left, layout, dtype, page)


def constant(value, lengths, layout, page=16, dtype=BF16, kv_heads=2):
    """A cache in one of `LAYOUTS`, or a "latent" one, whose values are all the same; and its table."""
    if layout == "latent":
        return mla.page_out(filled((sum(lengths), LATENT), value, dtype), lengths, page)
    return paged(torch.full((sum(lengths), kv_heads, 128), value), lengths, layout, page, dtype=dtype)


def identity_rotation(tokens, size):
    return Rotation(int64([0] * tokens), filled((1, size // 2), 1), filled((1, size // 2), 0))


@pytest.mark.parametrize(("heads", "kv_heads"), [(5, 1), (24, 4), (28, 4), (64, 4)])
def test_any_group_of_query_heads(target, heads, kv_heads):
    v = (torch.arange(kv_heads) + 1.0)[:, None].expand(33, kv_heads, 128)
    expected = torch.arange(heads) // (heads // kv_heads) + 1
    check_mean(target, decode(*paged(v, [33]), [33], heads, 128), expected[:, None], 33, SLACK)
    target.check(paged_call(target.fp8_type, kv_lens=[33], heads=(heads, kv_heads), size=128))


@pytest.mark.parametrize("page", [1, 16, 64])
@pytest.mark.parametrize("heads", [1, 3, 4, 8, 12, 32, 64])
def test_any_number_of_mla_heads(target, heads, page):
    rows = torch.arange(17, dtype=BF16).repeat(2)[:, None].expand(34, LATENT)
    check_mean(target, decode(*mla.page_out(rows, [17, 17], page), [17, 17], heads, LATENT), 8.0, 17, SLACK)


@pytest.mark.parametrize("heads", [16, 12])
@pytest.mark.parametrize("layout", ["nhd", "latent"])
def test_five_query_tokens_on_an_fp8_cache(target, layout, heads):
    (cache, table), half = constant(1.0, [40, 40], layout, dtype=target.fp8, kv_heads=1), scalar(0.5)
    if layout == "latent":
        call = decode(cache, table, [40, 40], heads, LATENT, 5, kv_scale=half)
    else:
        call = decode(cache._replace(k_scale=half, v_scale=half), table, [40, 40], heads, 128, 5)
    check_mean(target, call, 0.5, [*range(36, 41)] * 2, SLACK)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    ("operator", "dtype", "power"),
    [("paged_attention", BF16, -60), ("paged_attention", FP16, -26), ("mla_attention", BF16, -26)],
)
def test_a_faint_key_in_an_fp8_cache_still_counts(target, operator, dtype, power, queries):
    """Its weight is 2^power, which fp16 cannot hold, and its value is the whole result."""
    k, v = torch.zeros(64, 1, 64), torch.zeros(64, 1, 512)
    k[:, 0, 0] = -128
    k[3, 0, 0], k[9, 0, 0], v[9] = 0, power, 64
    q = filled((queries, 4, 64), 0, dtype)
    q[..., 0] = 1
    if operator == "paged_attention":
        inputs = q, *page_out(k, v[..., :64], [queries], [64], -1, "nhd", target.fp8, 16)
    else:
        rows = torch.cat([v, k], -1)[:, 0].to(target.fp8)
        inputs = filled((queries, 4, 512), 0), q, *mla.page_out(rows, [64], 64)
    out = poisoned(inputs[0].shape, dtype)
    call = Call(getattr(tenon, operator), *inputs, int32([64]), scale=math.log(2), out=out)
    target.check(call.expect(Near(out, 64 * 2.0**power)))


@pytest.mark.parametrize(("layout", "size"), [*((layout, 128) for layout in LAYOUTS), ("latent", LATENT)])
def test_a_padding_row_of_length_zero_does_not_spoil_a_tensor_scale(target, layout, size):
    lengths = [5, 9, 3, 0]
    call = decode(*constant(1.0, lengths, layout), lengths, 4, size)
    check_mean(target, call, 1.0, lengths)
    with target.force():
        result = call.operator(**Mirror(target.device)(call.arguments))
        scale = tenon.quantize(result.flatten(1), tenon.Scheme(target.fp8, "tensor")).scales
    assert scale.item() == pytest.approx(1 / torch.finfo(target.fp8).max)


def test_table_entries_of_minus_one_are_not_followed(target):
    """Each cache is the second block of its memory, so block -1 would be NaN."""
    k, v = poisoned((2, 2, 64, 1, 128), BF16)[:, 1:].fill_(1)
    table = int32([[0, -1], [-1, -1]])
    check_mean(target, decode(KvCache(k, v), table, [64, 0], 4, 128), 1.0, [64, 0])
    for dtype in (BF16, target.fp8):
        latents = poisoned((2, 64, LATENT), dtype)[1:].fill_(1)
        check_mean(target, decode(latents, table, [64, 0], 16, LATENT), 1.0, [64, 0])


def test_one_key_in_a_page_of_nan(target):
    for layout in LAYOUTS:
        check_mean(target, decode(*constant(3.0, [1], layout, 128), [1], 4, 128), 3.0, 1)
    for dtype in (BF16, target.fp8):
        check_mean(target, decode(*constant(3.0, [1], "latent", 128, dtype), [1], 16, LATENT), 3.0, 1)


@pytest.mark.parametrize("size", [32, 64, 80, 96, 256])
def test_a_sliding_window_at_any_head_size(target, size):
    v = torch.arange(40.0)[:, None, None].expand(40, 2, size)
    check_mean(target, decode(*paged(v, [40], window_left=7), [40], 4, size, window=(7, 0)), 35.5, 8)
    target.check(paged_call(target.fp8_type, kv_lens=[40], size=size, window=(7, 0)))


@pytest.mark.parametrize("fused", [False, True])
def test_padding_rows_are_not_stored(target, fused):
    q, k, v = filled((3, 4, 64), 1), filled((3, 2, 64), 2), filled((3, 2, 64), 3)
    q[1:] = k[1:] = v[1:] = math.nan
    cache, slots = KvCache(filled((2, 16, 2, 64), 7), filled((2, 16, 2, 64), 7)), int64([5, -1, -1])
    call = Call(tenon.write_cache, k, v, cache, slots)
    if fused:
        call = Call(tenon.rope_and_cache, q, k, v, identity_rotation(3, 64), cache, slots)
    target.check(call.expect(Near(cache.k[0, 5], 2.0), Near(cache.v[0, 5], 3.0)))


@pytest.mark.parametrize("fused", [False, True])
def test_padding_rows_are_not_stored_in_a_latent_cache(target, fused):
    q, kv, cache = filled((3, 2, LATENT), 1), filled((3, LATENT), 2), filled((2, 16, LATENT), 7)
    q[1:] = kv[1:] = math.nan
    rows, slots = kv.split(512, -1), int64([5, -1, -1])
    call = Call(tenon.write_mla_cache, *rows, cache, slots)
    if fused:
        q_out = filled(q.shape, 7)
        call = Call(tenon.mla_prepare, *q.split(512, -1), *rows, None, cache, slots, q_out=q_out)
        call.expect(Near(q_out[0], 1.0))
    target.check(call.expect(Near(cache[0, 5], 2.0)))


def test_the_packed_cache_of_vllm(target):
    kv = filled((3, 2, 16, 256), 0)
    q, k, v = filled((1, 4, 128), 5), filled((1, 2, 128), 1), filled((1, 2, 128), 2)
    cache = KvCache(*kv.chunk(2, -1), "hnd")
    call = Call(tenon.rope_and_cache, q, k, v, identity_rotation(1, 128), cache, int64([17]))
    target.check(call.expect(Near(kv[1, :, 1, :128], 1.0), Near(kv[1, :, 1, 128:], 2.0)))


def test_token_scales_of_a_zero_row_beside_large_padding(target):
    x = filled((2, 1, 16), 1e4)[..., :13]
    x[0], x[1] = 0, 1
    k, v = (poisoned((1, 2, 1, 13), target.fp8) for _ in range(2))
    cache = KvCache(k, v, "nhd", poisoned((1, 1, 2), FP32), poisoned((1, 1, 2), FP32))
    largest = torch.finfo(target.fp8).max
    codes = torch.tensor([0, largest])[:, None, None]
    scales = torch.tensor([1e-10, 1.0], dtype=torch.float64) / largest
    call = Call(tenon.write_cache, x, x, cache, int64([0, 1])).expect(Near(k, codes), Near(v, codes))
    target.check(call.expect(*(Near(scale, scales, 4 * ROUNDOFF * scales) for scale in cache[3:])))


@pytest.mark.parametrize("name", [name for name, cases in CASES.items() if cases.tokens])
def test_zero_tokens_launch_nothing(target, name):
    """A new empty tensor has a null pointer."""
    call = SAMPLES[name](target.fp8_type)
    for key, axis in CASES[name].token_axes().items():
        if key in call.tensors():
            call = call.with_field(key, call.tensors()[key].narrow(axis, 0, 0).clone())
    if "cu_seqlens_q" in call.arguments:
        call = call.but(cu_seqlens_q=int32([0, 0, 0]))
    assert target.plan(call).kernel == ""
    assert call.faults(target.run(call)) == []


def test_a_batch_of_no_sequences(target):
    cache, _ = paged(torch.ones(1, 2, 64), [1])
    call = decode(cache, torch.empty(0, 4, dtype=torch.int32), [], 4, 64).but(out=None)
    with target.force():
        assert call.operator(**Mirror(target.device)(call.arguments)).shape == (0, 4, 64)


def test_empty_sequences_round_a_live_one(target):
    call = varlen_call(q_lens=[0, 3, 0], causal=True)
    assert call["cu_seqlens_q"].tolist() == [0, 0, 3, 3]
    target.check(call)


def test_queries_with_no_keys_at_all(target):
    call = varlen_call(q_lens=[3, 20], kv_lens=[0, 0])
    call = call.but(k=call["k"].clone(), v=call["v"].clone())
    target.check(call.expect(Near(call["out"], 0.0), Near(call["lse"], -math.inf)))


def test_a_cache_with_no_blocks(target):
    """An engine makes such calls while it measures how much memory is left for the cache."""
    cache = KvCache(torch.empty(0, 16, 2, 64, dtype=BF16), torch.empty(0, 16, 2, 64, dtype=BF16))
    latents, table = torch.empty(0, 16, LATENT, dtype=BF16), int32([[0], [0]])
    check_mean(target, decode(cache, table, [0, 0], 4, 64), 0.0, 0)
    for pages in (table, tenon.PageList(int32([]), int32([0, 0, 0]))):
        check_mean(target, decode(latents, pages, [0, 0], 4, LATENT), 0.0, 0)
    whole = rope_and_cache_call(target.fp8_type, k_out=False)
    target.check(whole.but(cache=cache).expect(whole.expectations[0]))
    whole = mla.prepare_call(target.fp8_type, all_queries=True)
    target.check(whole.but(cache=latents).expect(whole.expectations[0]))


def flavours(target):
    return {target.fp8_type(), target.fp8_type(other=True)}


def read_codes(target, codes, dtype, scale, expected):
    """With one key, attention returns its value."""
    v = placed(torch.tensor(codes, dtype=torch.uint8)).view(dtype).view(1, 1, 1, -1)
    cache = KvCache(filled(v.shape, 0, dtype), v, v_scale=scalar(scale))
    call = decode(cache, int32([[0]]), [1], 1, len(codes)).but(lse=None)
    target.check(call.expect(Near(call["out"], expected)))


def test_fp8_bytes_are_read_in_their_own_flavour(target):
    stored = {
        torch.float8_e4m3fn: ([0x38, 0x80, 0x7E, 0xB8], 1.0),
        torch.float8_e4m3fnuz: ([0x38, 0x00, 0x7E, 0xB8], 2.0),
    }
    for dtype in flavours(target):
        codes, scale = stored[dtype]
        read_codes(target, codes * 4, dtype, scale, torch.tensor([1.0, 0.0, 448.0, -1.0] * 4))


def test_every_fp8_code_is_read_exactly(target):
    for dtype in flavours(target):
        values = torch.arange(256, dtype=torch.uint8).view(dtype).double()
        codes = [0 if value.isnan() else code for code, value in enumerate(values)]
        read_codes(target, codes, dtype, 1.0, values.nan_to_num(0))
        row = torch.tensor(codes * 3, dtype=torch.uint8)[:LATENT].view(dtype)
        call = decode(*mla.page_out(row[None], [1], 16), [1], 2, LATENT).but(lse=None)
        target.check(call.expect(Near(call["out"], row[:512].double())))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_16_bit_number_rounds_to_even_fp8_and_saturates(target, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    x = placed(x.masked_fill(x.isnan(), 1000).view(32, 8, 256))
    for fp8 in flavours(target):
        largest = {torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 240}[fp8]
        cache = KvCache(poisoned((1, *x.shape), fp8), poisoned((1, *x.shape), fp8))
        codes = x.float().clamp(-largest, largest).to(fp8)[None]
        call = Call(tenon.write_cache, x, x, cache, placed(torch.arange(32)))
        target.check(call.expect(Same(cache.k, codes), Same(cache.v, codes)))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_results_round_to_even(target, dtype):
    """Each exact result lies halfway between two numbers of the type."""
    step = torch.finfo(dtype).eps
    x = placed(
        torch.tensor([[1, step / 2], [1 + step, step / 2], [-1, -step / 2], [-1 - step, -step / 2]]), dtype
    )
    expected = torch.tensor([1, 1 + 2 * step, -1, -1 - 2 * step]).to(dtype)[:, None].expand(4, 16)
    padded = placed(torch.nn.functional.pad(x, (0, 62)))
    product = Call(tenon.linear, padded, filled((16, 64), 1, dtype), out=poisoned((4, 16), dtype))
    target.check(product.expect(Same(product["out"], expected)))
    first, second = (placed(column[:, None].expand(4, 16)) for column in x.T)
    norm = Call(tenon.add_rms_norm, first, second, None, residual_out=second)
    target.check(norm.expect(Same(second, expected)))


def test_a_long_sum_of_ones(target):
    """A 16-bit accumulator would stall at 256, and a lost split would fall short."""
    call = Call(tenon.linear, filled((4, 7168), 1), filled((384, 7168), 1), out=poisoned((4, 384), BF16))
    target.check(call.expect(Near(call["out"], 7168.0)))


@pytest.mark.large
@pytest.mark.parametrize(("n", "k"), [(7168, 5120), (5120, 17408)])
def test_shapes_that_no_table_lists(target, n, k):
    whole = linear_call(m=4097, n=n, k=k)
    [all_rows] = whole.expectations
    for m in (1, 17, 383, 384, 600, 4097):
        target.check(whole.but(x=whole["x"][:m], out=whole["out"][:m]).expect(all_rows[:m]))
