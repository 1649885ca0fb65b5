"""Rotary embedding, cache writes, and the two fused."""

import pytest
import torch

from tenon import Rotation, aiter, reference
from tenon._testing.memory import normal
from tenon.aiter.ops.triton.fused_kv_cache import fused_qk_rope_reshape_and_cache
from tenon.aiter.ops.triton.rope.rope import rope_cached_thd_positions_offsets_2c_fwd_inplace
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
    tables,
)

pytestmark = pytest.mark.usefixtures("device")

SLOTS = [37, -1, 0, 111, 38]


def scaled(cache):
    """Powers of two, so that dividing is exact."""
    return cache._replace(k_scale=torch.tensor(0.5), v_scale=torch.tensor([0.125]))


@pytest.mark.parametrize("tokens", [(6,), (2, 3), (0,)])
@pytest.mark.parametrize(("neox", "nope_first", "width"), [(True, False, 64), (False, True, 48)])
def test_rotary_embedding_fwd(tokens, neox, nope_first, width):
    positions, (cos, sin) = torch.randint(40, tokens), tables(width // 2)
    q, k, v = qkv(positions.numel())
    turn = Rotation(positions.flatten(), cos, sin, "neox" if neox else "gptj", tail=nope_first)
    expected, v_before = reference.rope(q, k, turn), v.clone()
    flat_q, flat_k = q.view(*tokens, HEADS * SIZE), k.view(*tokens, KV_HEADS * SIZE)
    aiter.rotary_embedding_fwd(positions, flat_q, flat_k, SIZE, cos, sin, neox, nope_first)
    assert_near(q, expected[0])
    assert_near(k, expected[1])
    assert_same(v, v_before)


@pytest.mark.parametrize(("s", "b", "batch_major"), [(3, 2, False), (3, 2, True), (2, 3, True), (1, 3, True)])
@pytest.mark.parametrize(("style", "reuse", "nope_first"), [(0, True, True), (1, False, False)])
def test_rope_of_sequence_by_batch(s, b, batch_major, style, reuse, nope_first):
    x, y = (
        normal((b, s, heads, SIZE)).transpose(0, 1) if batch_major else normal((s, b, heads, SIZE))
        for heads in (HEADS, KV_HEADS)
    )
    positions, (cos, sin) = torch.randint(40, (s, b)), tables(16)
    turn = Rotation(positions.flatten(), cos, sin, ("neox", "gptj")[style], 32 if reuse else 16, nope_first)
    expected = reference.rope(x.flatten(0, 1), y.flatten(0, 1), turn)
    cos, sin = cos[:, None, None], sin[:, None, None]
    aiter.rope_cached_positions_2c_fwd_inplace(x, y, cos, sin, positions, style, reuse, nope_first)
    assert_near(x.flatten(0, 1), expected[0])
    assert_near(y.flatten(0, 1), expected[1])


@pytest.mark.parametrize("transpose_output", [False, True])
@pytest.mark.parametrize(("style", "reuse", "nope_first"), [(0, True, True), (1, False, False)])
def test_rope_of_one_tensor(transpose_output, style, reuse, nope_first):
    x, positions, (cos, sin) = normal((3, 2, HEADS, SIZE)), torch.randint(40, (3, 2)), tables(16)
    turn = Rotation(positions.flatten(), cos, sin, ("neox", "gptj")[style], 32 if reuse else 16, nope_first)
    before, rest = x.clone(), (style, reuse, nope_first, transpose_output)
    got = aiter.rope_cached_positions_fwd(x, cos[:, None, None], sin[:, None, None], positions, *rest)
    assert_near(got.flatten(0, 1), reference.rope(x.flatten(0, 1), None, turn)[0])
    assert (got.transpose(0, 1) if transpose_output else got).is_contiguous()
    assert_same(x, before)
    with pytest.raises(ValueError, match=r"and positions \[2, 2\], expected"):
        aiter.rope_cached_positions_fwd(x, cos, sin, positions[:2], *rest)


@pytest.mark.parametrize("shifted", [False, True])
def test_rope_of_tokens(shifted):
    (x, y, _), (cos, sin) = qkv(5), tables(16)
    positions, offsets = torch.randint(20, (2, 5))
    expected = reference.rope(x, y, Rotation(positions + shifted * offsets, cos, sin, "gptj", tail=True))
    result = rope_cached_thd_positions_offsets_2c_fwd_inplace(
        x, y, cos, sin, positions, offsets if shifted else None, 1, True, True
    )
    assert result[0] is x and result[1] is y
    assert_near(x, expected[0])
    assert_near(y, expected[1])


def test_rope_refuses_what_it_lacks():
    (x, y, _), (cos, sin), positions = qkv(5), tables(16), torch.arange(5)
    with pytest.raises(ValueError, match="rotate_style is 2"):
        rope_cached_thd_positions_offsets_2c_fwd_inplace(x, y, cos, sin, positions, None, 2, True, True)
    with pytest.raises(NotImplementedError, match="transpose_output is True"):
        rope_cached_thd_positions_offsets_2c_fwd_inplace(x, y, cos, sin, positions, None, 0, True, True, True)
    with pytest.raises(ValueError, match=r"query has shape \[5, 256\], expected \[..., heads \* 48\]"):
        aiter.rotary_embedding_fwd(positions, x.flatten(1), y.flatten(1), 48, cos, sin, True, False)


@pytest.mark.parametrize("layout", ["NHD", "classic", "shuffled", "shuffled in the classic shape"])
@pytest.mark.parametrize(("name", "as_bytes"), [("auto", False), ("fp8", True), ("fp8_e4m3", False)])
def test_reshape_and_cache(layout, name, as_bytes):
    (_, k, v), slots, dense = qkv(7), torch.tensor(SLOTS), scaled(dense_cache(fp8=name != "auto"))
    stored = laid_out(dense, layout)
    key_cache, value_cache = (side.view(torch.uint8) if as_bytes else side for side in stored)
    if layout == "shuffled in the classic shape":
        value_cache = value_cache.view(BLOCKS, KV_HEADS, SIZE, PAGE)
    arguments = (k, v, key_cache, value_cache, slots, name, dense.k_scale, dense.v_scale)
    if layout == "NHD":
        aiter.reshape_and_cache_flash(*arguments)
    else:
        aiter.reshape_and_cache(*arguments, asm_layout=layout != "classic")

    reference.write_cache(
        k, v, dense._replace(k_scale=None, v_scale=None) if name == "auto" else dense, slots
    )
    for got, expected in zip(stored, laid_out(dense, layout), strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize("asm_layout", [False, True])
def test_reshape_and_cache_with_pertoken_quant(asm_layout):
    (_, k, v), slots, dense = qkv(5), torch.tensor(SLOTS), dense_cache(fp8=True)
    layout = "shuffled" if asm_layout else "classic"
    stored = laid_out(dense, layout)
    scales = torch.ones((2, BLOCKS, KV_HEADS, PAGE) if asm_layout else (2, KV_HEADS, BLOCKS * PAGE))
    aiter.reshape_and_cache_with_pertoken_quant(k, v, *stored, *scales, slots, asm_layout)

    expected = torch.ones(2, BLOCKS, KV_HEADS, PAGE)
    reference.write_cache(k, v, dense._replace(k_scale=expected[0], v_scale=expected[1]), slots)
    assert_near(scales, expected if asm_layout else expected.transpose(1, 2).flatten(2), slack=1e-8)
    for got, codes in zip(stored, laid_out(dense, layout), strict=True):
        assert_near(got, codes, slack=2**-9)


@pytest.mark.parametrize(("name", "fp8"), [("auto", True), ("fp8", False), ("fp8_e5m2", True)])
def test_the_cache_must_have_the_type_named(name, fp8):
    (_, k, v), dense = qkv(5), dense_cache(fp8)
    before = dense.k.clone()
    with pytest.raises(ValueError, match=f"reshape_and_cache_flash: kv_cache_dtype is '{name}'"):
        aiter.reshape_and_cache_flash(k, v, dense.k, dense.v, torch.tensor(SLOTS), name, None, None)
    assert_same(dense.k, before)


def test_a_writer_takes_only_its_own_kind_of_scale():
    (_, k, v), slots, stored = qkv(5), torch.tensor(SLOTS), laid_out(dense_cache(fp8=True), "shuffled")
    with pytest.raises(ValueError, match=r"k_scale has shape \[7, 2, 16\], expected one element"):
        aiter.reshape_and_cache(k, v, *stored, slots, "fp8", *torch.ones(2, BLOCKS, KV_HEADS, PAGE), True)
    with pytest.raises(ValueError, match="expected a scale for each token and head"):
        aiter.reshape_and_cache_with_pertoken_quant(k, v, *stored, *torch.ones(2, 1), slots, True)


@pytest.mark.parametrize("layout", ["NHD", "classic", "shuffled"])
@pytest.mark.parametrize(
    ("fp8", "apply_scale", "neox", "table_width"),
    [(False, False, True, SIZE // 2), (False, True, False, SIZE), (True, True, True, SIZE // 4)],
)
def test_fused(layout, fp8, apply_scale, neox, table_width):
    (q, k, v), (cos, sin), dense = qkv(5), tables(table_width), scaled(dense_cache(fp8))
    (positions, offsets), slots = torch.randint(20, (2, 5)), torch.tensor([*SLOTS, 5, 6])
    stored = laid_out(dense, layout)
    q_out, k_out, key_cache, value_cache, zeros = fused_qk_rope_reshape_and_cache(
        *(q, k, v, *stored, slots, positions, cos, sin, dense.k_scale, dense.v_scale),
        *(neox, layout == "NHD", apply_scale, offsets),
    )

    turn = Rotation(positions + offsets, cos, sin, "neox" if neox else "gptj", min(2 * table_width, SIZE))
    (q_turned, k_turned), live = reference.rope(q, k, turn), slots[:5] >= 0
    assert_near(q_out, q_turned)
    assert_near(k_out[live], k_turned[live])
    assert_same(zeros, torch.zeros_like(q))
    assert key_cache is stored[0] and value_cache is stored[1]
    written = dense if apply_scale else dense._replace(k_scale=None, v_scale=None)
    reference.write_cache(k_out, v, written, slots[:5])
    for got, expected in zip(stored, laid_out(dense, layout), strict=True):
        assert_same(got, expected)


def test_fused_in_place_on_vllms_packed_cache_with_head_norms():
    (q, k, v), (cos, sin), slots, positions = qkv(5), tables(32), torch.tensor(SLOTS), torch.arange(5)
    weights, dense = normal((2, SIZE)), dense_cache()
    packed = torch.cat(laid_out(dense, "HND"), -1)
    normed = (reference.rms_norm(x, w, 0.5).to(x.dtype) for x, w in zip((q, k), weights, strict=True))
    q_turned, k_turned = reference.rope(*normed, Rotation(positions, cos, sin))
    k_turned[1] = k[1]  # Its slot is skipped.

    results = fused_qk_rope_reshape_and_cache(
        *(q, k, v, *packed.transpose(1, 2).chunk(2, -1), slots, positions, cos, sin, None, None, True),
        flash_layout=True,
        q_out=q,
        k_out=k,
        output_zeros=False,
        q_norm_weight=weights[0],
        k_norm_weight=weights[1],
        norm_eps=0.5,
    )
    assert len(results) == 4 and results[0] is q and results[1] is k
    assert_near(q, q_turned, slack=2**-5)  # The norm, of up to 8, may round the other way.
    assert_near(k, k_turned, slack=2**-5)
    reference.write_cache(k, v, dense, slots)
    assert_same(packed, torch.cat(laid_out(dense, "HND"), -1))


def test_fused_returns_the_zeros_that_it_is_given():
    zeros, stored = normal((5, HEADS, SIZE)), laid_out(dense_cache(), "NHD")
    results = fused_qk_rope_reshape_and_cache(
        *(*qkv(5), *stored, torch.tensor(SLOTS), torch.arange(5), *tables(32), None, None, True, True),
        output_zeros=False,
        zeros_out=zeros,
    )
    assert len(results) == 5 and results[4] is zeros and not zeros.any()
