"""The seeded weights of `tenon bench serve`, and its comparison of log-probabilities."""

import math
import zlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tenon import Decay, ShortConv, reference
from tenon.bench.serve.logprobs import Score, Scores, compare
from tenon.bench.serve.results import Difference
from tenon.bench.serve.seeding import seed
from tenon.reference._delta import log_decay

CONFIG = SimpleNamespace(hidden_size=4096, tie_word_embeddings=False)
FP8 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def layer(**shapes):
    module = nn.Module()
    for name, (shape, dtype) in shapes.items():
        module.register_parameter(name, nn.Parameter(torch.ones(shape).to(dtype), requires_grad=False))
    return module


def experts(hidden, inner, activation, bias_dtype):
    """MXFP4 experts of 64 by 32, padded to `hidden` by `inner`."""
    module = layer(
        w13_weight=((2, 2 * inner, hidden // 2), torch.uint8),
        w13_weight_scale=((2, 2 * inner, hidden // 32), torch.uint8),
        w13_bias=((2, 2 * inner), bias_dtype),
        w2_weight=((2, hidden, inner // 2), torch.uint8),
        w2_bias=((2, hidden), bias_dtype),
    )
    module.moe_config = SimpleNamespace(
        hidden_dim=hidden,
        hidden_dim_unpadded=64,
        intermediate_size_per_partition=inner,
        intermediate_size_per_partition_unpadded=32,
        is_act_and_mul=True,
        activation=SimpleNamespace(value=activation),
    )
    return module


@pytest.mark.parametrize(
    ("name", "dtype", "gain"),
    [
        ("embed_tokens", torch.bfloat16, 1),
        ("lm_head", torch.bfloat16, 0.015),
        ("o_proj", torch.bfloat16, 0.008),
        ("o_proj", FP8, 1),
    ],
)
def test_a_matrix_is_drawn_from_its_name(name, dtype, gain):
    model = nn.ModuleDict({name: layer(weight=((32, 16), dtype))})
    seed(model, CONFIG)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name}.weight".encode()))
    expected = torch.randn((32, 16), generator=generator, dtype=torch.bfloat16) * gain
    assert torch.equal(model[name].weight.float(), expected.to(dtype).float())


@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "decode"),
    [
        (FP8, torch.float32, lambda codes, scale: codes.float() * scale),
        (FP8, torch.float8_e8m0fnu, lambda codes, scale: codes.float() * scale.float()),
        (torch.int8, torch.bfloat16, lambda codes, scale: codes.float() * scale),
        (torch.uint8, torch.uint8, lambda codes, scale: FP4[codes.long() & 7] * 2 ** (scale.float() - 127)),
        (torch.int32, torch.float16, lambda codes, scale: ((codes & 15) - 8).float() * scale),
    ],
)
def test_every_format_stands_for_values_of_the_same_size(dtype, scale_dtype, decode):
    model = layer(weight=((64, 64), dtype), weight_scale=((64, 1), scale_dtype))
    seed(model, CONFIG)
    size = decode(model.weight, model.weight_scale).square().mean().sqrt()
    assert 0.008 / 1.5 < size < 0.008 * 1.5


def test_small_parameters_are_neutral():
    vector = (8,), torch.float32
    model = layer(sinks=vector, e_score_correction_bias=vector, bias=vector, k_scale=((), torch.float32))
    model.k_scale.fill_(-1)
    seed(model, CONFIG)
    assert model.sinks.eq(1).all() and model.e_score_correction_bias.eq(0).all() and model.k_scale == -1
    assert 0 < model.bias.abs().max() < 0.05


def test_a_zero_centred_norm_is_neutral_too():
    norm = type("GemmaRMSNorm", (nn.RMSNorm,), {})(8)
    seed(norm, CONFIG)
    assert norm.weight.eq(0).all()


def delta_layer(heads, decays):
    module = layer(A_log=((heads,), torch.float32), dt_bias=((decays,), torch.float32))
    module.conv1d = layer(weight=((3 * heads * 128, 1, 4), torch.float32))
    module.o_norm = layer(weight=((128,), torch.bfloat16))
    return module


@pytest.mark.parametrize(("shape", "bound"), [((8,), 0.0), ((8, 128), -5.0)], ids=["GDN", "KDA"])
def test_linear_attention_remembers_and_is_not_drowned_by_its_norms_epsilon(shape, bound):
    module, tokens = delta_layer(8, math.prod(shape)), 32
    seed(module, CONFIG)
    torch.manual_seed(0)
    (q, k, v), a = torch.randn(3, tokens, 8, 128) / 2, torch.randn(tokens, *shape) / 2
    decay = Decay(module.A_log, module.dt_bias.view(shape), bound)
    rates = -log_decay(a, decay).mean(0)
    assert rates.min() < 0.01 and 0.03 < rates.max() < 2

    conv = ShortConv(module.conv1d.weight[:, 0], torch.zeros(1, 3, 3 * 8 * 128))
    b, state = torch.zeros(tokens, 8), torch.zeros(1, 8, 128, 128)
    out = reference.gated_delta_rule(q, k, v, a, b, state, conv=conv, decay=decay)
    assert out[-1].square().mean() > 1e-5


def test_the_copies_that_kimis_decode_reads_are_filled():
    module = delta_layer(1, 128)
    module.register_buffer("decode_conv1d_weight", torch.full((3, 4, 128), torch.nan), persistent=False)
    module.register_buffer("decode_norm_weight", torch.full((128,), torch.nan), persistent=False)
    seed(nn.Sequential(module), CONFIG)
    for copy, part in zip(module.decode_conv1d_weight, module.conv1d.weight.chunk(3), strict=True):
        assert torch.equal(copy, part[:, 0].T)
    assert module.decode_norm_weight.eq(1).all()


@pytest.mark.parametrize(
    ("activation", "rows"), [("silu", [*range(32), *range(64, 96)]), ("swigluoai", list(range(64)))]
)
def test_padded_experts_get_the_same_weights(activation, rows):
    plain, padded = experts(64, 32, activation, torch.bfloat16), experts(128, 64, activation, torch.float32)
    assert seed(plain, CONFIG) == seed(padded, CONFIG)
    assert torch.equal(padded.w13_weight[:, rows, :32], plain.w13_weight)
    assert torch.equal(padded.w13_bias[:, rows], plain.w13_bias.float())
    assert torch.equal(padded.w2_weight[:, :64, :16], plain.w2_weight)
    for name in ("w13_weight", "w13_bias", "w2_weight", "w2_bias"):
        assert getattr(padded, name).count_nonzero() == getattr(plain, name).count_nonzero()


@pytest.mark.parametrize("other", [((16, 32), torch.bfloat16), ((32, 16), FP8)])
def test_sides_with_different_weights_are_not_compared(other):
    stock, ours = (seed(layer(weight=each), CONFIG) for each in (((32, 16), torch.bfloat16), other))
    with pytest.raises(ValueError, match="differ in 1 tensors, such as weight"):
        compare(Scores({}, stock), Scores({}, ours))


def test_differences_are_summed_up():
    stock = Scores({"decode": [Score(-1.0, 5), Score(-2.0, 6)]}, {})
    ours = Scores({"decode": [Score(-1.25, 5), Score(-1.5, 7)]}, {})
    assert compare(stock, ours) == {"decode": Difference(2, mean=0.375, largest=0.5, same_top_token=0.5)}
    with pytest.raises(ArithmeticError, match="Tenon gave"):
        compare(stock, Scores({"decode": [Score(math.nan, 0)] * 2}, {}))
