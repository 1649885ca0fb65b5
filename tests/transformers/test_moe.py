"""Mixture-of-experts models. The stock model is given Tenon's experts, and that choice is judged apart."""

import copy
import pickle
import re
import weakref

import pytest
import torch
import transformers

import tenon
from tenon._testing.simulate import SCHEMES, simulate
from tenon.bench.draw import fp8_type
from tenon.transformers import accelerate, load
from tests.transformers.models import (
    SPARSE,
    VOCAB,
    SameExperts,
    Trio,
    assert_as_close_to_simulation,
    assert_matches_stock,
    build,
    dequantized,
    logits_of,
    padding_mask,
    quantized_layers,
    stepwise,
    tokens,
)

every_kind = pytest.mark.parametrize("kind", SPARSE)
every_scheme = pytest.mark.parametrize("scheme", [*SCHEMES, "mxfp4", "int4"])

VARIANTS = [
    ("mixtral", {"sliding_window": 9}),
    ("qwen3_moe", {"norm_topk_prob": True, "dtype": torch.float16}),
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], "hidden_act": "gelu"}),
    ("deepseek_v2", {"topk_method": "group_limited_greedy"}),
    ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": None}),  # V2-Lite
    ("deepseek_v3", {}),
    ("deepseek_v3", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    ("llama4_text", {"attn_temperature_tuning": False}),  # Scout, and then Maverick
    ("llama4_text", {"interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 2}),
]


@pytest.mark.parametrize(("kind", "settings"), VARIANTS)
def test_a_padded_batch_matches_stock(device, kind, settings):
    ids, mask = tokens(3, 40, device), padding_mask([40, 7, 33], device)
    assert_matches_stock(Trio(kind, device, **settings), ids, [25, 12, 1, 1, 1], mask)


def test_a_wrong_choice_of_experts_is_not_hidden_by_pinning(device, monkeypatch):
    route = tenon.route
    monkeypatch.setattr(
        tenon, "route", lambda *args, **options: route(*args, **{**options, "kept_groups": 4})
    )
    with pytest.raises(AssertionError, match="not at a near-tie"):
        assert_matches_stock(Trio("deepseek_v3", device), tokens(3, 30, device), [30])


@pytest.mark.parametrize("chunks", [[150], [60, 1, 1, 1, 1, 1, 1, 84], [64, 62, 1, 1, 1, 1, 20]], ids=str)
def test_llama4_attends_within_chunks(device, chunks):
    ids, mask = tokens(3, 150, device), padding_mask([150, 148, 70], device)
    assert_matches_stock(Trio("llama4_text", device, attn_temperature_tuning=False), ids, chunks, mask)


def test_llama4_raises_the_temperature_without_rope(device):
    trio, ids = Trio("llama4_text", device, floor_scale=4, attn_scale=0.4), tokens(2, 30, device)
    assert_matches_stock(trio, ids, [14, 10] + [1] * 6)
    # Stock counts padding towards the temperature. Tenon does not, so a padded row is as it is alone.
    padded, mask = ids.roll(9, 1), padding_mask([30, 21], device)
    alone = stepwise(trio.ours, ids, [21, 9])[1, :21].float()
    errors = (stepwise(trio.ours, padded, [30], mask)[1, 9:] - alone).norm(dim=-1) / alone.norm(dim=-1)
    assert errors.median() < 0.02


@every_kind
def test_a_call_of_nothing_but_padding(device, kind):
    model, ids = accelerate(build(kind, device)), tokens(2, 15, device)
    mask = (torch.arange(15, device=device) >= 3).expand(2, 15)
    assert torch.equal(stepwise(model, ids, [3, 12], mask)[:, 3:], stepwise(model, ids[:, 3:], [12]))


@every_kind
def test_generate_follows_the_logits(device, kind):
    model, ids = accelerate(build(kind, device)), tokens(2, 10, device)
    mask = padding_mask([10, 4], device)
    output = model.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False, pad_token_id=0)
    mask = torch.nn.functional.pad(mask, (0, 5), value=1)
    assert torch.equal(
        stepwise(model, output[:, :-1], [10] + [1] * 5, mask)[:, 9:].argmax(-1), output[:, 10:]
    )


@every_scheme
@every_kind
def test_weights_and_logits_match_the_simulation(device, kind, scheme):
    inner = "moe_intermediate_size" if "moe_intermediate_size" in SPARSE[kind] else "intermediate_size"
    stock = build(kind, device, **({"hidden_size": 160, inner: 160} if scheme == "fp8-block" else {}))
    ours = accelerate(copy.deepcopy(stock), quantize=scheme)
    simulated = simulate(copy.deepcopy(stock), scheme, fp8_type(device))
    layers = quantized_layers(ours)
    assert any(".experts." in name for name in layers)
    assert all(".experts." in name for name in layers) == (scheme == "mxfp4")
    for name, layer in layers.items():
        owner, _, part = name.rpartition(".") if ".experts." in name else (name, "", "weight")
        assert torch.equal(dequantized(layer), getattr(simulated.get_submodule(owner), part)), name
    # The simulation has no absorbed form, whose fp8 is judged with the latent attention.
    decodes = not (kind.startswith("deepseek") and scheme.startswith("fp8"))
    run = SameExperts(ours, tokens(3, 30, device), [28, 1, 1] if decodes else [30])
    assert_as_close_to_simulation(run, ours, simulated, stock)


@every_scheme
@pytest.mark.parametrize("kind", ["deepseek_v3", "llama4_text"])
@pytest.mark.usefixtures("no_collector")
def test_the_16_bit_experts_are_freed(device, kind, scheme):
    model = accelerate(build(kind, device))
    logits_of(model)

    def expert_weights():
        return [p for name, p in model.named_parameters() if ".experts." in name]

    before = sum(p.nbytes for p in expert_weights())
    storages = [weakref.ref(p.untyped_storage()) for p in expert_weights()]
    accelerate(model, quantize=scheme)
    assert all(storage() is None for storage in storages)
    held = sum(p.untyped_storage().nbytes() for p in expert_weights())
    assert held < (0.33 if scheme.endswith("4") else 0.55) * before


@pytest.mark.parametrize("scheme", [None, "fp8-block", "mxfp4"])
@pytest.mark.parametrize("kind", ["deepseek_v3", "llama4_text"])
def test_copying_and_moving(device, kind, scheme):
    model = accelerate(build(kind, device), quantize=scheme)
    want = logits_of(model)
    assert torch.equal(logits_of(pickle.loads(pickle.dumps(model))), want)
    assert torch.equal(logits_of(accelerate(copy.deepcopy(model), quantize=scheme)), want)
    assert torch.equal(logits_of(model.to("cpu").to(device)), want)
    assert logits_of(model.half()).dtype == torch.float16


@every_kind
def test_saving_and_loading(device, tmp_path, kind):
    model, other = accelerate(build(kind, device)), build(kind, device, seed=1)
    logits_of(model)
    model.load_state_dict(other.state_dict())
    want = logits_of(accelerate(other))
    assert torch.equal(logits_of(model), want)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load(tmp_path, device=device)), want)


def test_the_text_model_of_a_llama4_checkpoint_is_loaded(tmp_path):
    text = build("llama4_text")
    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
    config = transformers.Llama4Config(text_config=text.config, vision_config=vision, dtype=torch.bfloat16)
    whole = transformers.Llama4ForConditionalGeneration(config)
    whole.language_model = text
    whole.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load(tmp_path)), logits_of(accelerate(text)))


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
REFUSED = {
    "0.self_attn has attention_chunk_size 40, expected a multiple of 64": (
        "llama4_text",
        {"attention_chunk_size": 40},
    ),
    "0.self_attn has a q/k norm after RoPE scaled by": ("llama4_text", {"rope_parameters": YARN}),
    "0.feed_forward.experts.act_fn is a torch.nn.modules.activation.ReLU": (
        "llama4_text",
        {"hidden_act": "relu"},
    ),
    "1.mlp has topk_method 'noaux_tc'": ("deepseek_v2", {"topk_method": "noaux_tc"}),
    "1.mlp keeps 2 of 3 groups": ("deepseek_v3", {"n_group": 3}),
    "1.mlp has top_k 3, expected at most the 2 experts": ("deepseek_v3", {"topk_group": 1}),
    "0.mlp.experts has hidden size 64 and intermediate size 40": ("mixtral", {"intermediate_size": 40}),
    "expected it only for a model with experts": ("llama", {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_served_is_named(message):
    kind, settings = REFUSED[message]
    model = build(kind, **settings)
    with pytest.raises(ValueError, match=re.escape(message)):
        accelerate(model, quantize="mxfp4")
    assert not quantized_layers(model)
    assert "forward" not in vars(model.model)


def test_hooks_router_logits_and_bad_weights_are_refused():
    model = accelerate(build("qwen3_moe"))
    with pytest.raises(ValueError, match="output_router_logits is set"):
        model(torch.randint(VOCAB, (1, 3)), output_router_logits=True)
    model.model.layers[1].mlp.experts.down_proj.data[5, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=re.escape("1.mlp.experts.down_proj holds NaN")):
        accelerate(model, quantize="int8")
    assert not quantized_layers(model)
    model.model.layers[1].mlp.gate.register_forward_hook(print)
    with pytest.raises(ValueError, match=re.escape("1.mlp.gate has a forward hook")):
        logits_of(model)
