"""`accelerate(quantize=...)`, judged against the same scheme in plain PyTorch."""

import collections
import copy
import pickle
import weakref

import pytest
import torch

import tenon
from tenon._control import count_calls
from tenon._testing.simulate import SCHEMES, simulate
from tenon.bench.draw import fp8_type
from tenon.transformers import _quantized, accelerate
from tests.transformers.models import (
    LAYERS,
    VOCAB,
    assert_as_close_to_simulation,
    assert_runs_as,
    build,
    calls_by_family,
    dequantized,
    logits_of,
    padding_mask,
    quantized_layers,
    stepwise,
    tokens,
)

# As in SmolLM2, q, k and v end inside a block of 128, and gate and up do not.
RAGGED = {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 3, "num_key_value_heads": 1}
ALIGNED = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
every_scheme = pytest.mark.parametrize("scheme", [*SCHEMES, "int4"])


@every_scheme
@pytest.mark.parametrize(
    ("kind", "dtype", "sizes"),
    [("qwen2", torch.bfloat16, RAGGED), ("qwen3", torch.float16, {"intermediate_size": 200})],
    ids=["qwen2", "qwen3"],
)
def test_weights_and_logits_match_the_simulation(device, scheme, kind, dtype, sizes):
    stock = build(kind, device, dtype, **sizes)
    ours = accelerate(copy.deepcopy(stock), quantize=scheme)
    simulated = simulate(copy.deepcopy(stock), scheme, fp8_type(device))
    assert len(quantized_layers(ours)) == 7 * LAYERS
    for name, layer in quantized_layers(ours).items():
        assert layer.code_type == {"int8": torch.int8, "int4": torch.uint8}.get(scheme, fp8_type(device))
        assert torch.equal(dequantized(layer), simulated.get_submodule(name).weight), name
    assert_runs_as(ours, simulated, stock, [17, 4, 1, 1, 1])


def test_a_padded_batch(device):
    stock, ids, mask = build("llama", device), tokens(3, 30, device), padding_mask([30, 2, 27], device)
    ours = accelerate(copy.deepcopy(stock), quantize="int8")
    simulated = simulate(copy.deepcopy(stock), "int8")
    assert_as_close_to_simulation(
        lambda model: stepwise(model, ids, [27, 1, 1, 1], mask)[mask.bool()], ours, simulated, stock
    )


@pytest.mark.parametrize(
    ("scheme", "sizes", "products", "input_scales"),
    [
        ("int8", RAGGED, 4, (3, 1)),
        ("fp8", RAGGED, 4, (3, 1)),
        ("fp8-tensor", RAGGED, 4, (1,)),
        ("fp8-block", RAGGED, 6, (3, 2)),
        ("fp8-block", {**ALIGNED, "intermediate_size": 256}, 4, (3, 2)),
    ],
)
def test_the_calls_of_a_step(device, monkeypatch, scheme, sizes, products, input_scales):
    model, shapes = accelerate(build("llama", device, **sizes), quantize=scheme), set()
    scaled_linear = tenon.scaled_linear

    def watched(x, *args, **kwargs):
        shapes.add(x.scales.shape)
        return scaled_linear(x, *args, **kwargs)

    monkeypatch.setattr(tenon, "scaled_linear", watched)
    with count_calls() as counts:
        model(tokens(1, 3, device))
    unfused = LAYERS if scheme == "fp8-tensor" else 0
    assert shapes == {input_scales}
    assert calls_by_family(counts) == collections.Counter(
        quantize=4 * LAYERS,
        linear=products * LAYERS + 1,
        norm=2 * unfused + 1,
        activation=unfused,
        rope=LAYERS,
        attention=LAYERS,
    )


@every_scheme
@pytest.mark.parametrize("accelerated_first", [False, True])
@pytest.mark.usefixtures("no_collector")
def test_the_16_bit_weights_are_freed(device, scheme, accelerated_first):
    model = build("llama", device, tie_word_embeddings=True, **RAGGED)
    if accelerated_first:
        logits_of(accelerate(model))
    layers, embedding = model.model.layers, model.model.embed_tokens.weight
    before = sum(p.nbytes for p in layers.parameters())
    storages = [weakref.ref(p.untyped_storage()) for p in layers.parameters() if p.dim() == 2]
    assert all(storage() is not None for storage in storages)
    accelerate(model, quantize=scheme)
    assert all(storage() is None for storage in storages)
    held = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in layers.parameters()}
    assert sum(held.values()) < (0.28 if scheme == "int4" else 0.52) * before
    assert model.lm_head.weight is model.model.embed_tokens.weight is embedding
    assert model.dtype == embedding.dtype == torch.bfloat16


@every_scheme
def test_copying_moving_and_converting_keep_the_codes(device, scheme):
    def make():
        return accelerate(build("qwen2", device, **RAGGED), quantize=scheme)

    model = make()
    want = logits_of(model)
    assert torch.equal(logits_of(copy.deepcopy(model)), want)
    assert torch.equal(logits_of(pickle.loads(pickle.dumps(model))), want)
    assert torch.equal(logits_of(model.to("cpu").to(device)), want)
    assert logits_of(model.half()).dtype == torch.float16
    for layer, fresh in zip(*(quantized_layers(each).values() for each in (model, make())), strict=True):
        assert torch.equal(dequantized(layer), dequantized(fresh))
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    assert logits_of(model).shape[-1] == VOCAB + 3


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block"])
def test_a_back_end_with_the_other_flavour(monkeypatch, scheme):
    """A CPU back end takes both flavours, so it can stand in for a GPU that takes only e4m3fnuz."""
    moved = accelerate(build("llama", **RAGGED), quantize=scheme)
    want = [dequantized(layer) for layer in quantized_layers(moved).values()]
    amd = tenon.Backend("hip", "cuda", torch.float8_e4m3fnuz, ("gfx942",), "")
    monkeypatch.setattr(_quantized, "backend_of", lambda _: amd)
    moved = copy.deepcopy(moved)
    for model in (moved, accelerate(build("llama", **RAGGED), quantize=scheme)):
        assert logits_of(model).isfinite().all()
        assert {layer.code_type for layer in quantized_layers(model).values()} == {torch.float8_e4m3fnuz}
    assert all(map(torch.equal, map(dequantized, quantized_layers(moved).values()), want))


def test_what_needs_the_16_bit_weights_is_refused(device, tmp_path):
    model, other = accelerate(build("llama", device), quantize="int8"), build("llama", device, seed=1)
    want = logits_of(model)
    for attempt in (
        model.state_dict,
        lambda: model.save_pretrained(tmp_path),
        lambda: model.load_state_dict(other.state_dict(), strict=False),
    ):
        with pytest.raises(ValueError, match="the model is quantised, expected 16-bit weights"):
            attempt()
    with pytest.raises(ValueError, match="already quantised in another way"):
        accelerate(model, quantize="fp8")
    with pytest.raises(ValueError, match="quantised layer is called alone"):
        model.model.layers[0].mlp(torch.zeros(1, 64))
    assert not list(tmp_path.iterdir())
    assert torch.equal(logits_of(accelerate(accelerate(model), quantize="int8")), want)


@pytest.mark.parametrize(
    ("scheme", "value", "message"),
    [
        ("int3", 0, "quantize is 'int3', expected 'int8', 'fp8', .*, 'int4' or None"),
        (True, 0, "quantize is True"),
        ("int8", torch.nan, "model.layers.1.mlp.down_proj.weight holds NaN or infinity"),
        ("int4", torch.inf, "model.layers.1.mlp.down_proj.weight holds NaN or infinity"),
        ("fp8", -torch.inf, "model.layers.1.mlp.down_proj.weight holds NaN or infinity"),
    ],
)
def test_a_refusal_changes_nothing(device, scheme, value, message):
    model = build("llama", device)
    model.model.layers[1].mlp.down_proj.weight[3, 5] = value
    with pytest.raises(ValueError, match=message):
        accelerate(model, quantize=scheme)
    assert not quantized_layers(model)
    assert "forward" not in vars(model.model)
