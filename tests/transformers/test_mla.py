"""DeepSeek's latent attention. These models have no experts, so nothing is pinned."""

import collections
import copy
import re

import pytest
import torch

import tenon
from tenon._testing.simulate import RoundedCache, simulate
from tenon.bench.draw import fp8_type
from tenon.transformers import _forward, _mla, accelerate
from tenon.transformers._forward import CACHE_FIELD
from tests.support.work import Work
from tests.transformers.models import (
    LAYERS,
    Trio,
    assert_as_close,
    assert_as_close_to_simulation,
    build,
    logits_of,
    padding_mask,
    quantized_layers,
    stepwise,
    tokens,
)

DENSE = {"first_k_dense_replace": LAYERS}
REAL_HEADS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# A prefill, one on its cache, a few tokens in absorbed form, and decode steps across the end of a page
CHUNKS = [37, 20, 5, 1, 1, 1, 1]


def yarn(**more):
    scaling = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
    return {"rope_parameters": {"rope_theta": 1e4, **scaling, **more}}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("deepseek_v2", {"q_lora_rank": None, **yarn(mscale=0.707, mscale_all_dim=0.707)}),
        ("deepseek_v2", {"attention_bias": True, "dtype": torch.float16}),
        ("deepseek_v3", {**REAL_HEADS, **yarn(mscale=1.0, mscale_all_dim=1.0)}),
        ("deepseek_v3", {"rope_interleave": False, **yarn()}),
        ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True}),
    ],
    ids=["v2-lite", "v2-fp16", "v3", "v3-halves", "v3-full-rank"],
)
def test_logits_match_stock(device, kind, settings):
    trio, ids = Trio(kind, device, **DENSE, **settings), tokens(3, sum(CHUNKS), device)
    ours, stock, exact = (stepwise(model, ids, CHUNKS) for model in (trio.ours, trio.stock, trio.exact))
    for columns in (slice(37), slice(37, 57), slice(57, None)):
        assert_as_close(ours[:, columns], stock[:, columns], exact[:, columns])


@pytest.mark.parametrize("chunk", [4096, 24])
def test_a_padded_batch_continues_over_chunks_of_context(device, monkeypatch, chunk):
    """One row has no context yet, and one no new tokens. Chunks of 24 end inside rows and pages."""
    monkeypatch.setattr(_mla, "_CONTEXT_CHUNK", chunk)
    ids, mask = tokens(4, 96, device), padding_mask([96, 20, 90, 61], device)
    mask[2, 70:90] = 0
    trio = Trio("deepseek_v3", device, **DENSE)
    trio.check(lambda model: stepwise(model, ids, [70, 20, 4, 1, 1], mask)[:, 70:][mask[:, 70:].bool()])


def test_an_fp8_cache_is_half_the_size_and_as_good_as_stock_on_rounded_latents(device):
    trio, ids = Trio("deepseek_v3", device, **DENSE, **REAL_HEADS), tokens(3, 66, device)
    chunks = [40, 20] + [1] * 6
    wide = stepwise(trio.ours, ids, chunks)
    before = _forward.prepare(trio.ours.model).pool.layers[0][0].nbytes
    model = copy.deepcopy(accelerate(trio.ours, kv_cache="fp8"))
    ours, stock = stepwise(model, ids, chunks), stepwise(trio.stock, ids, chunks, cache=RoundedCache())
    exact = stepwise(trio.exact, ids, chunks, cache=RoundedCache())
    assert 2 * _forward.prepare(model.model).pool.layers[0][0].nbytes == before
    for columns in (slice(40, 60), slice(60, None)):
        assert_as_close(ours[:, columns], stock[:, columns], exact[:, columns])
        assert (ours - exact)[:, columns].norm() < (wide - exact)[:, columns].norm()


@pytest.mark.parametrize("kv_cache", [None, "fp8"])
def test_beams_copy_their_pages(device, kv_cache):
    model, ids = accelerate(build("deepseek_v2", device, **DENSE), kv_cache=kv_cache), tokens(2, 9, device)
    caches = [model(rows)[CACHE_FIELD] for rows in (ids, ids[[1, 1]])]
    caches[0].reorder_cache(torch.tensor([1, 1]))
    new = ids[1:, :1].expand(2, 1)
    reordered, plain = (model(new, **{CACHE_FIELD: cache}).logits for cache in caches)
    assert torch.equal(reordered, plain)


@pytest.mark.parametrize("scheme", ["int8", "fp8", "fp8-tensor", "fp8-block"])
@pytest.mark.parametrize("rank", [None, 48])
def test_quantised_attention(device, scheme, rank):
    stock, ids = build("deepseek_v3", device, q_lora_rank=rank, **DENSE), tokens(4, 40, device)
    ours = accelerate(copy.deepcopy(stock), quantize=scheme)
    simulated = simulate(copy.deepcopy(stock), scheme, fp8_type(device))
    assert sum("kv_b_proj" in name for name in quantized_layers(ours)) == (scheme != "int8") * LAYERS
    assert_as_close_to_simulation(lambda model: stepwise(model, ids, [28, 12]), ours, simulated, stock)

    # The absorbed form rounds other values than the simulation does, so it must only lose no more.
    exact, *rest = (stepwise(m, ids, [28, 4] + [1] * 8)[:, 28:] for m in (stock.float(), ours, simulated))
    error, allowed = ((x - exact).norm(dim=-1) / exact.norm(dim=-1) for x in rest)
    assert error.mean() <= 1.25 * allowed.mean()
    assert error.max() <= 2 * allowed.max()


@pytest.mark.parametrize(
    ("scheme", "each_layer"),
    [
        (None, {"rms_norm": 2, "rms_norm_quantize": 1, "linear": 4, "gated_linear": 1, "bmm": 2}),
        (
            "fp8",
            {
                "rms_norm_quantize": 3,
                "scaled_linear": 5,
                "gated_activation_quantize": 1,
                "quantize": 1,
                "batched_linear": 2,
            },
        ),
    ],
)
def test_the_calls_of_a_decode_step(device, scheme, each_layer):
    model, ids = accelerate(build("deepseek_v3", device, **DENSE), quantize=scheme), tokens(2, 4, device)
    cache = model(ids)[CACHE_FIELD]
    with tenon.check_indices(), Work() as work:  # Checking rules out a graph.
        model(ids[:, :1], **{CACHE_FIELD: cache})
    want = collections.Counter(rms_norm=1, linear=1)
    for _ in range(LAYERS):
        want.update(each_layer, mla_prepare=1, mla_attention=1)
    called = (name for name in work.names if not name.startswith("aten") or "mm" in name)
    assert collections.Counter(re.split("::|[.]", name)[1] for name in called) == want


def test_what_is_refused():
    with pytest.raises(ValueError, match=re.escape("0.self_attn has kv_lora_rank 520, expected 1 to 512")):
        accelerate(build("deepseek_v3", kv_lora_rank=520))
    model = build("llama")
    want = logits_of(model)
    with pytest.raises(ValueError, match="kv_cache is 'fp8' for a llama model"):
        accelerate(model, quantize="int8", kv_cache="fp8")
    with pytest.raises(ValueError, match="kv_cache is 'int8', expected 'fp8' or None"):
        accelerate(model, kv_cache="int8")
    assert torch.equal(logits_of(model), want)
