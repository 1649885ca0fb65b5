"""What Tenon cannot serve is named, and the refusal changes nothing."""

import re

import pytest
import torch
import transformers
from torch import nn

import tenon
from tenon.transformers import accelerate
from tenon.transformers._forward import CACHE_FIELD
from tests.transformers.models import build, interrupt, logits_of, stepwise, tokens


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer = base


class QuantisedLinear(nn.Linear):
    pass


class PackedWeight(nn.Parameter):
    pass


def wrap(model, name):
    model.set_submodule(name, Adapter(model.get_submodule(name)))


def last(model):
    return model.model.layers[-1]


def freeze_as_int8(layer):
    layer.weight = nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)


CHANGES = {
    "model.layers.1.self_attn.v_proj is a tests.": lambda m: wrap(m, "model.layers.1.self_attn.v_proj"),
    "Adapter, expected LlamaAttention or": lambda m: wrap(m, "model.layers.1.self_attn"),
    "model.layers.1 is a": lambda m: wrap(m, "model.layers.1"),
    "model.norm is a": lambda m: wrap(m, "model.norm"),
    "model.embed_tokens is a": lambda m: wrap(m, "model.embed_tokens"),
    "lm_head is a": lambda m: wrap(m, "lm_head"),
    "QuantisedLinear, expected Linear": lambda m: setattr(last(m).mlp, "down_proj", QuantisedLinear(88, 64)),
    "model.layers.1.mlp.up_proj.weight is torch.int8": lambda m: freeze_as_int8(last(m).mlp.up_proj),
    "weight is a PackedWeight": lambda m: setattr(
        last(m).mlp.up_proj, "weight", PackedWeight(last(m).mlp.up_proj.weight.data)
    ),
    "model.layers.1.mlp.act_fn is a torch.nn.modules.activation.ReLU": lambda m: setattr(
        last(m).mlp, "act_fn", nn.ReLU()
    ),
    "model.layers.1 has a forward hook": lambda m: last(m).register_forward_hook(print),
    "model.layers.1.self_attn.k_norm has a forward hook": lambda m: last(
        m
    ).self_attn.k_norm.register_forward_pre_hook(print),
    "model.layers.1.mlp has a replaced forward": lambda m: setattr(last(m).mlp, "forward", print),
    "gate_proj.weight is torch.bfloat16 on meta": lambda m: last(m).mlp.to("meta"),
    "model is on meta": lambda m: m.to("meta"),
    "model has type torch.float32, expected torch.bfloat16": lambda m: m.float(),
    "training mode": lambda m: m.train(),
    "config.is_causal is False": lambda m: setattr(m.config, "is_causal", False),
    "model.layers.1.self_attn.is_causal is False": lambda m: setattr(last(m).self_attn, "is_causal", False),
    "k_norm that differ in epsilon": lambda m: setattr(last(m).self_attn.k_norm, "variance_epsilon", 1.0),
    "in training mode with attention_dropout": lambda m: setattr(
        last(m).self_attn.train(), "attention_dropout", 0.5
    ),
}


def snapshot(model):
    modules = [(sorted(vars(module)), len(module._forward_pre_hooks)) for module in model.modules()]
    return modules, [parameter.data_ptr() for parameter in model.parameters()]


@pytest.mark.parametrize("message", CHANGES)
def test_an_unsupported_layer_is_named_before_the_model_changes(message):
    model = build("qwen3")
    CHANGES[message](model)
    before = snapshot(model)
    with pytest.raises(ValueError, match=re.escape(message)):
        accelerate(model)
    assert snapshot(model) == before


@pytest.mark.parametrize("message", CHANGES)
def test_the_same_change_made_afterwards_is_refused_too(message):
    model = accelerate(build("qwen3"))
    CHANGES[message](model)
    with pytest.raises(ValueError, match=re.escape(message)):
        model(tokens(1, 3, "cpu"))


@pytest.mark.parametrize(
    "message",
    [each for each in CHANGES if not each.startswith(("model.embed_tokens", "model is on", "model has"))],
)
def test_and_so_it_is_on_a_filled_cache(message):
    model = accelerate(build("qwen3"))
    cache = model(tokens(1, 3, "cpu"))[CACHE_FIELD]
    CHANGES[message](model)
    with pytest.raises(ValueError, match=re.escape(message)):
        model(tokens(1, 1, "cpu"), **{CACHE_FIELD: cache})
    assert cache.get_seq_length() == 3


@pytest.mark.parametrize(
    ("kind", "name", "attribute", "value", "message"),
    [
        ("deepseek_v3", "1.self_attn.kv_b_proj", "bias", 160, "kv_b_proj has a bias"),
        ("llama4_text", "1.feed_forward.router", "bias", 8, "has a router with a bias"),
        ("llama4_text", "0.self_attn", "use_rope", False, "has a q/k norm without RoPE"),
    ],
)
def test_what_no_config_makes_is_refused(kind, name, attribute, value, message):
    model = accelerate(build(kind))
    value = value and nn.Parameter(torch.ones(value, dtype=model.dtype))
    setattr(model.model.layers.get_submodule(name), attribute, value)
    with pytest.raises(ValueError, match=message):
        model(tokens(1, 3, "cpu"))


def test_an_interrupted_quantisation_cannot_be_saved_and_can_be_finished(monkeypatch):
    model, want = build("llama"), logits_of(accelerate(build("llama"), quantize="int8"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, tenon, "quantize", after=2)
        accelerate(model, quantize="int8")
    with pytest.raises(ValueError, match="the model is quantised"):
        model.state_dict()
    assert torch.equal(logits_of(accelerate(model, quantize="int8")), want)


@pytest.mark.parametrize("columns", [1, 3])
def test_no_mask_on_a_padded_cache(columns):
    model = accelerate(build("llama"))
    cache = model(tokens(2, 4, "cpu"), ones(2, 4).triu())[CACHE_FIELD]
    with pytest.raises(ValueError, match="attention_mask is missing"):
        model(tokens(2, columns, "cpu"), **{CACHE_FIELD: cache})


def test_other_architectures_and_sizes():
    with pytest.raises(ValueError, match="GemmaForCausalLM, expected LlamaForCausalLM or"):
        accelerate(build("gemma", head_dim=16))
    with pytest.raises(ValueError, match="LlamaModel, expected LlamaForCausalLM or"):
        accelerate(build("llama").model)
    with pytest.raises(ValueError, match=r"model is a builtins\.str"):
        accelerate("a/name")
    with pytest.raises(ValueError, match="has head size 520, expected at most 512"):
        accelerate(build("llama", head_dim=520))


def ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def embeds(width, dtype=torch.bfloat16):
    return {"input_ids": None, "inputs_embeds": torch.zeros(2, 3, width, dtype=dtype)}


CALLS = {
    "output_attentions is set": {"output_attentions": True},
    "attention_mask has shape [2, 1, 3, 7], expected a 2-D": {"attention_mask": ones(2, 1, 3, 7)},
    "attention_mask has shape [2, 3], expected a 2-D padding mask [2, 7]": {"attention_mask": ones(2, 3)},
    "attention_mask changes in the 4 columns": {"attention_mask": ones(2, 7).triu()},
    "position_ids has shape [2, 7]": {"position_ids": ones(2, 7)},
    "the input has 3 rows, expected 2": {"input_ids": ones(3, 3)},
    "input_ids has shape [3], expected [batch, tokens]": {"input_ids": ones(3)},
    "input_ids has shape [2, 0]": {"input_ids": ones(2, 0)},
    "both given or both missing": {"input_ids": None},
    "inputs_embeds has shape [2, 3, 5], expected [batch, tokens, 64]": embeds(5),
    "inputs_embeds is torch.float32": embeds(64, torch.float32),
    "is_causal is False": {"is_causal": False},
    "cu_seq_lens_q marks packed": {"cu_seq_lens_q": ones(2)},
}


@pytest.mark.parametrize("message", CALLS)
def test_a_refused_call_leaves_the_cache_as_it_was(device, message):
    model, ids = accelerate(build("llama", device)), tokens(2, 7, device)
    cache = model(ids[:, :4])[CACHE_FIELD]
    bad = {name: x.to(device) if torch.is_tensor(x) else x for name, x in CALLS[message].items()}
    with pytest.raises(ValueError, match=re.escape(message)):
        model(**{"input_ids": ids[:, 4:], CACHE_FIELD: cache, **bad})
    assert torch.equal(model(ids[:, 4:], **{CACHE_FIELD: cache}).logits, stepwise(model, ids, [4, 3])[:, 4:])


def test_foreign_caches(device):
    model, ids = accelerate(build("llama", device)), tokens(1, 4, device)
    with pytest.raises(ValueError, match="holds 4 tokens from a model without Tenon"):
        model(ids, **{CACHE_FIELD: build("llama", device)(ids)[CACHE_FIELD]})
    with pytest.raises(ValueError, match="filled by another model"):
        model(ids, **{CACHE_FIELD: accelerate(build("llama", device))(ids)[CACHE_FIELD]})
    with pytest.raises(ValueError, match="the cache is a StaticCache"):
        model(ids, **{CACHE_FIELD: transformers.StaticCache(config=model.config, max_cache_len=8)})
    with pytest.raises(ValueError, match="no cache_implementation"):
        model.generate(ids, max_new_tokens=2, cache_implementation="static")


def test_packed_sequences(device):
    model, positions = accelerate(build("llama", device)), torch.tensor([[0, 1, 0, 1]], device=device)
    with pytest.raises(ValueError, match="position_ids mark packed sequences"):
        model(tokens(1, 4, device), position_ids=positions, use_cache=False)
