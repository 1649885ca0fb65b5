"""The oracle against PyTorch's own operators and the layout formulas of the headers."""

import itertools
import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tenon import Experts, PageList, Quantized, Rotation, Scheme, Shard, reference
from tenon._testing.cache import empty_cache
from tenon._testing.memory import BF16, int32, scalar
from tenon.reference import _attention
from tenon.reference._quant import FP4, decode


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.fixture(autouse=True)
def seed():
    torch.default_generator.manual_seed(0)


def test_norms():
    x, residual, w, b = random(3, 20), random(3, 20), random(20), random(20)
    s = x + residual
    assert_close(
        reference.add_rms_norm(x, residual, w, 0.1, weight_offset=1),
        (functional.rms_norm(s, [20], w + 1, 0.1), s),
    )
    assert_close(
        reference.add_layer_norm(x, residual, w, b, x_bias=w),
        (functional.layer_norm(s + w, [20], w, b), s + w),
    )
    stepwise = functional.rms_norm(x.to(BF16).double(), [20], eps=1e-6).to(BF16) * w
    assert_close(reference.rms_norm(x.to(BF16), w, round_steps=True), stepwise)


def test_activations():
    x = random(3, 20) * 3
    g, u = x.chunk(2, -1)
    assert_close(reference.gated_activation(x), functional.silu(g) * u)
    assert_close(reference.gated_activation(x, "gelu"), functional.gelu(g) * u)
    assert_close(reference.gated_activation(x, "gelu_tanh"), functional.gelu(g, approximate="tanh") * u)
    pair = torch.tensor([9.0, -30.0])
    assert reference.gated_activation(pair, "swiglu", limit=7).item() == pytest.approx(
        -42 / (1 + math.exp(-11.914))
    )
    situ = 4 * math.tanh(9 / 4) / (1 + math.exp(-9)) * 25 * math.tanh(-30 / 25)
    assert reference.gated_activation(pair, "situ", beta=4, linear_beta=25).item() == pytest.approx(situ)


@pytest.mark.parametrize("interleave", [False, True])
def test_shuffle_offsets(interleave):
    weight = torch.arange(2 * 64 * 24, dtype=torch.int32).view(2, 64, 24)
    flat = reference.shuffle_weight(weight, interleave_halves=interleave).flatten(1)
    for row, k in itertools.product(range(64), range(24)):
        half, i = divmod(row, 32)
        n = 32 * (i // 16) + 16 * half + i % 16 if interleave else row
        assert torch.equal(
            flat[:, n // 16 * 16 * 24 + k // 4 * 16 * 4 + n % 16 * 4 + k % 4], weight[:, row, k]
        )


def test_linear_reads_a_shuffled_weight():
    x, weight, bias = random(3, 24), random(32, 24).to(BF16), random(32)
    shuffled = reference.linear(x, reference.shuffle_weight(weight), bias, layout="shuffled")
    assert_close(shuffled, functional.linear(x, weight.double(), bias))


def test_fp4_rounds_to_even_and_packs_the_low_nibble_first():
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.9, -0.26, -5.1, 0.0, 2.9]])
    codes, scales = reference.quantize(x, Scheme(FP4, 32, "round_down"))
    assert codes.view(torch.uint8).tolist() == [[0x20, 0x42, 0x64, 0x76, 0xF9, 0x50]]
    assert scales.view(torch.uint8).tolist() == [[127]]
    assert decode(codes).tolist() == [[0, 1, 1, 2, 2, 4, 4, 6, -0.5, -6, 0, 3]]


@pytest.mark.parametrize(
    ("rule", "exponents"),
    [
        ("round_up", [-127, 0, 0, 0, 1, 1, 1]),
        ("round_down", [-127, 0, 0, 0, 0, 0, 1]),
        ("ceil", [-127, 0, 1, 1, 1, 1, 1]),
        ("even", [-127, 0, 0, 0, 0, 1, 1]),
        ("nearest", [-127, 0, 0, 1, 1, 1, 1]),
    ],
)
def test_scale_rules(rule, exponents):
    x = torch.tensor([0, 4, 5.9, 6, 6.9, 7, 8])[:, None].expand(-1, 2)
    assert decode(reference.quantize(x, Scheme(FP4, 32, rule)).scales).log2().flatten().tolist() == exponents


def test_ragged_groups():
    x = torch.tensor([[127, 0.5, 1.5, -2.5, 0, 0, 0, 0, -254, 5]])
    codes, scales = reference.quantize(x, Scheme(torch.int8, 8))
    assert (codes.tolist(), scales.tolist()) == ([[127, 0, 2, -2, 0, 0, 0, 0, -127, 2]], [[1, 2]])


def test_block_scales_and_a_padded_shuffled_weight():
    x, weight = (random(*shape).to(torch.float8_e4m3fn) for shape in [(3, 130), (144, 160)])
    x_scale, weight_scale = random(3, 2), random(2, 2)
    expected = sum(
        x[:, k].double()
        @ weight[:, k].double().T
        * x_scale[:, b, None]
        * weight_scale[torch.arange(144) // 128, b]
        for b, k in enumerate([slice(0, 128), slice(128, 130)])
    )
    shuffled = Quantized(reference.shuffle_weight(weight), weight_scale)
    assert_close(reference.scaled_linear(Quantized(x, x_scale), shuffled, layout="shuffled"), expected)


@pytest.mark.parametrize("run", [0, 64])
def test_scale_shuffle_offsets(run):
    scales = torch.randint(127, (128, 11), dtype=torch.uint8)
    expected = torch.full((128 * 16,), 127, dtype=torch.uint8)
    for row, c in itertools.product(range(128), range(11)):
        half, i = divmod(row % 64, 32)
        n = row // 64 * 64 + 32 * (i // 16) + 16 * half + i % 16 if run else row
        offset = n // 32 * 32 * 16 + c // 8 * 256 + c % 4 * 64 + n % 16 * 4 + c // 4 % 2 * 2 + n // 16 % 2
        expected[offset] = scales[row, c]
    assert torch.equal(reference.shuffle_scales(scales, interleaved_rows=run), expected.view(128, 16))


@pytest.mark.parametrize("style", ["neox", "gptj"])
def test_rope_multiplies_complex_numbers(style):
    q, angles = random(3, 2, 10), random(5, 3)
    rotation = Rotation(
        torch.tensor([-4, 1, 9]),
        angles.cos(),
        angles.sin(),
        style,
        tail=True,
        offsets=torch.tensor([1, 1, 1]),
    )
    real, imaginary = (slice(4, 7), slice(7, 10)) if style == "neox" else (slice(4, 10, 2), slice(5, 10, 2))
    turned = torch.complex(q[..., real], q[..., imaginary]) * (1j * angles[[0, 2, 4], None]).exp()
    expected = q.clone()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    assert_close(reference.rope(q, q, rotation), (expected, expected))
    wide = angles.repeat(1, 2) if style == "neox" else angles.repeat_interleave(2, -1)
    assert_close(
        reference.rope(q, None, rotation._replace(cos=wide.cos(), sin=wide.sin(), width=6))[0], expected
    )


@pytest.mark.parametrize("layout", ["nhd", "hnd", "classic", "shuffled"])
def test_cache_layouts(layout):
    cache = empty_cache(layout, BF16, blocks=3, page=16, heads=2, size=24)
    k, v, slots = random(1, 2, 24).to(BF16), random(1, 2, 24).to(BF16), torch.tensor([16 + 11])
    reference.write_cache(k, v, cache, slots)
    for h, d in itertools.product(range(2), range(24)):
        k_index, v_index = {
            "nhd": [(11, h, d)] * 2,
            "hnd": [(h, 11, d)] * 2,
            "classic": [(h, d // 8, 11, d % 8), (h, d, 11)],
            "shuffled": [(h, d // 8, 11, d % 8), (h, 11 // 8, d, 11 % 8)],
        }[layout]
        assert (cache.k[1][k_index], cache.v[1][v_index]) == (k[0, h, d], v[0, h, d])
    assert cache.k.isfinite().sum() == cache.v.isfinite().sum() == 48
    assert_close(reference.read_cache(cache, slots), (k.double(), v.double()))


def test_scales_multiply_to_dequantise():
    cache = empty_cache("nhd", torch.float8_e4m3fn, blocks=1, page=1, heads=1, size=2, scales="token")
    cache, x, slots = cache._replace(k_scale=scalar(0.5)), torch.tensor([[[3.5, 896.0]]]), torch.tensor([0])
    reference.write_cache(x, x, cache, slots)
    assert (cache.k.float().flatten().tolist(), cache.v.float().flatten().tolist()) == ([7, 448], [1.75, 448])
    assert [side.flatten().tolist() for side in reference.read_cache(cache, slots)] == [
        [3.5, 224],
        [3.5, 896],
    ]


def test_attention_in_chunks_matches_pytorch(monkeypatch):
    monkeypatch.setattr(_attention, "_CHUNK_LOGITS", 100)
    q, k, v = random(5, 4, 8), random(9, 2, 8), random(9, 2, 6)
    mask = torch.ones(5, 9, dtype=torch.bool).tril(4).triu(2)
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    expected = functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)
    assert_close(
        reference.varlen_attention(q, k, v, int32([0, 5]), int32([0, 9]), causal=True, window=(2, 7)),
        expected,
    )


def test_attention_options_element_by_element():
    q, k, v, slopes, sinks, lse = (
        random(3, 2, 8),
        random(6, 1, 8),
        random(6, 1, 8),
        random(2),
        random(2),
        random(2, 3),
    )
    options = {"scale": 0.7, "soft_cap": 2.0, "window": (-1, 1), "alibi_slopes": slopes, "sinks": sinks}
    out = reference.varlen_attention(q, k, v, int32([0, 3]), int32([0, 6]), **options, lse=lse)
    for i, h in itertools.product(range(3), range(2)):
        keys = range(min(i + 5, 6))
        weights = [
            math.exp(2 * math.tanh(0.7 * q[i, h] @ k[j, 0] / 2) - slopes[h] * abs(i + 3 - j)) for j in keys
        ]
        total = sum(weights) + math.exp(sinks[h])
        assert_close(out[i, h], sum(weights[j] * v[j, 0] for j in keys) / total)
        assert lse[h, i].item() == pytest.approx(math.log(total))


def test_merging_two_parts_gives_the_whole():
    q, k, v = random(3, 2, 8), random(7, 2, 8), random(7, 2, 8)

    def attend(first, last):
        lse = random(2, 3)
        return reference.varlen_attention(q, k, v, int32([0, 3]), int32([first, last]), lse=lse), lse

    for cut in (0, 4):
        lse = random(2, 3)
        assert_close(
            (reference.merge_attention(*attend(0, cut), *attend(cut, 7), lse=lse), lse), attend(0, 7)
        )


def test_latent_attention_is_attention_over_expanded_heads():
    latents, k_rope, w_uk, w_uv = random(10, 12), random(10, 4), random(3, 6, 12), random(3, 5, 12)
    q, q_rope = random(2, 3, 6), random(2, 3, 4)
    k = torch.cat([latents @ w_uk.mT, k_rope.expand(3, -1, -1)], -1)
    visible = torch.ones(2, 10, dtype=torch.bool).tril(8)
    expected = functional.scaled_dot_product_attention(
        torch.cat([q, q_rope], -1).transpose(0, 1), k, latents @ w_uv.mT, visible, scale=0.1
    )

    cache = torch.full((3, 4, 16), math.nan, dtype=torch.float64)
    reference.write_mla_cache(latents, k_rope, cache, torch.tensor([8, 9, 10, 11, 0, 1, 2, 3, 4, 5]))
    absorbed = torch.einsum("thd,hdl->thl", q, w_uk)
    listed = PageList(int32([-1, 2, 0, 1]), int32([1, 4]), int32([2]))
    for batch in [(int32([[2, 0, 1]]), int32([10])), (listed, None)]:
        out = reference.mla_attention(absorbed, q_rope, cache, *batch, scale=0.1)
        assert_close(torch.einsum("thl,hdl->htd", out, w_uv), expected)


def test_a_shard_takes_its_causal_limit_from_the_global_length():
    """Of 11 keys in runs of 2, rank 1 of 2 holds 2, 3, 6, 7 and 10. The queries stand at 5 to 10."""
    q, cache, lse = torch.zeros(6, 1, 1), torch.tensor([2.0, 3, 6, 7, 10]).view(1, 5, 1), torch.empty(1, 6)
    shard = Shard(1, 2, int32([11]), 2)
    out = reference.mla_attention(
        q, q[..., :0], cache, int32([[0]]), int32([5]), scale=1, shard=shard, lse=lse
    )
    assert out.flatten().tolist() == pytest.approx([2.5, 11 / 3, 4.5, 4.5, 4.5, 5.6])
    assert lse.exp().flatten().tolist() == pytest.approx([2, 3, 4, 4, 4, 5])


def test_grouped_routing_row_by_row():
    logits, bias = random(20, 12), random(12) / 4
    options = {"scoring": "sigmoid", "bias": bias, "renormalize": True, "scale": 2.5}
    weights, ids = reference.route(logits, 3, groups=4, kept_groups=2, **options)
    for scores, row_weights, row_ids in zip(logits.sigmoid(), weights, ids, strict=True):
        keys = dict(enumerate((scores + bias).tolist()))
        runs = {g: sum(sorted(keys[e] for e in range(3 * g, 3 * g + 3))[1:]) for g in range(4)}
        kept = sorted(runs, key=runs.get)[2:]
        best = sorted((e for e in keys if e // 3 in kept), key=keys.get, reverse=True)[:3]
        assert row_ids.tolist() == best
        assert_close(row_weights, 2.5 * scores[best] / scores[best].sum())


def test_sorting_by_hand():
    ids, weights = int32([[3, 0], [1, 3], [3, -1], [0, 3]]), torch.arange(8.0).view(4, 2)
    result = reference.sort_experts(
        weights, ids, 4, block=2, expert_mask=int32([1, 0, 1, 1]), live_tokens=int32([3])
    )
    second, padding = 1 << 24, 2 << 24 | 4
    pairs = [second, padding, 0, second | 1, 2, padding]
    assert [x.tolist() for x in result] == [pairs, [1, 0, 0, 3, 4, 0], [0, 2, 2], [6, 3]]


@pytest.mark.parametrize("weight_first", [False, True])
def test_experts_token_by_token(weight_first):
    x, weights, ids = random(3, 8), random(3, 2), int32([[0, 2], [2, -1], [1, 0]])
    w1, w2 = Experts(random(3, 10, 8), bias=random(3, 10)), Experts(random(3, 8, 5), bias=random(3, 8))
    expected = torch.zeros_like(x)
    for t, j in (ids >= 0).nonzero():
        e, (before, after) = ids[t, j], (weights[t, j], 1) if weight_first else (1, weights[t, j])
        g, u = functional.linear(x[t] * before, w1.weight[e], w1.bias[e]).chunk(2)
        expected[t] += after * functional.linear(functional.silu(g) * u, w2.weight[e], w2.bias[e])
    assert_close(reference.moe(x, weights, ids, w1, w2, weight_first=weight_first), expected)
