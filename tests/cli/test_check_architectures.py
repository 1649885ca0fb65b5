"""`tenon check` on transformers' own default configs, and what it learns from each model."""

import json

import pytest
import torch
import transformers

from tenon._check.cases import Step, list_cases
from tenon._check.layers import (
    Activation,
    Attention,
    CacheWrite,
    Delta,
    Experts,
    Indexer,
    Mla,
    Norm,
    Rope,
    Routing,
    SparseMla,
)
from tenon._check.learn.model import read_model
from tenon._check.outcome import run_case

CPU = torch.device("cpu")
STEP = Step("decode", (1, 1), (3, 70))
LAYERS = 4
SHRUNK = {
    "vocab_size": 128,
    "vocab_size_per_layer_input": 128,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "q_lora_rank": 64,
    "num_hidden_layers": LAYERS,
    "sliding_window": 16,
}
WHOLE = """
cohere cohere2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 gemma gemma3_text glm glm4 glm4_moe glm4_moe_lite
gpt_oss granite granitemoe helium hunyuan_v1_dense llama llama4_text minimax_m2 ministral ministral3 mistral
mixtral olmo olmo2 olmo3 olmoe phi3 qwen2 qwen3 qwen3_moe seed_oss smollm3 stablelm
"""
K3 = {"hidden_act": "situ", "activation_situ_beta": 4, "linear_attn_config": {"gate_lower_bound": -5}}
# By architecture, the ends of the names of the layers that Tenon does not cover, beside the embeddings
GAPS = {name: set() for name in WHOLE.split()} | {
    "gemma2": {"(the model)"},  # It caps its logits.
    "phi": {"activation_fn"},
    "phimoe": {"mlp"},
    "gpt2": {"act"},
    "gpt_neox": {"act"},
    "starcoder2": {"act"},
    "bloom": {"self_attention", "gelu_impl"},
    "qwen2_moe": {"mlp"},  # Its shared expert has a gate.
    "qwen3_5_text": set(),
    "qwen3_5_moe_text": {"mlp"},
    "qwen3_next": {"mlp"},
    "deepseek_v32": set(),
    "mamba2": {"mixer", "norm", "conv1d"},
}


def shrunk(kind, **settings):
    """Return the default config with few layers, a small vocabulary, and at most 4 heads."""
    config = transformers.AutoConfig.for_model(kind).to_dict()
    layers, heads = config.get("num_hidden_layers"), config.get("num_attention_heads")
    config = {key: x[:LAYERS] if isinstance(x, list) and len(x) == layers else x for key, x in config.items()}
    config |= {key: x for key, x in SHRUNK.items() if config.get(key)}
    if heads and heads > 4:
        config |= {"hidden_size": 4 * (config["hidden_size"] // heads // 8 * 8), "num_attention_heads": 4}
        if config.get("num_key_value_heads"):
            config["num_key_value_heads"] = 4 if config["num_key_value_heads"] == heads else 2
    if kind == "mamba2":
        config |= {"hidden_size": 256, "num_heads": 8}
    return config | settings


@pytest.fixture
def learn(tmp_path):
    def learn(kind, **settings):
        (tmp_path / "config.json").write_text(json.dumps(shrunk(kind, **settings)))
        return read_model(str(tmp_path), 1)

    return learn


@pytest.mark.parametrize("kind", GAPS)
def test_a_default_config_is_checked(kind, learn):
    model = learn(kind)
    gaps = [x for x in model.layers if x.gap and x.kind != "multi-token prediction" and "lookup" not in x.gap]
    assert {layer.name.rpartition(".")[2] for layer in gaps} == GAPS[kind]
    cases = list_cases(model, STEP, CPU)
    failures = [(case.part, failure) for case in cases if (failure := run_case(case, CPU).failure)]
    assert len(cases) >= 4 and failures == []


@pytest.mark.parametrize(
    ("kind", "settings", "operation", "facts"),
    [
        ("gpt_oss", {}, Attention, {"window": 16, "sinks": True}),
        ("gpt_oss", {}, Experts, {"biased": True, "activation": {"activation": "swiglu", "limit": 7.0}}),
        ("gemma2", {}, Attention, {"soft_cap": 50.0, "scale": 1 / 16, "window": 0}),
        ("gemma2", {}, Norm, {"weight_offset": 1.0, "adds_residual": True}),
        ("gemma2", {}, Activation, {"options": {"activation": "gelu_tanh"}}),
        ("glm4", {}, CacheWrite, {"rope": Rope("gptj", 64)}),
        ("phi", {}, CacheWrite, {"rope": Rope("neox", 32)}),
        ("smollm3", {}, CacheWrite, {"rope": None}),
        ("qwen3", {}, CacheWrite, {"rope": Rope("neox", 128), "norm_eps": 1e-6}),
        ("cohere", {}, Norm, {"centred": True}),
        ("llama4_text", {}, Experts, {"weight_first": True}),
        (
            *("deepseek_v2", {"norm_topk_prob": True, "num_experts_per_tok": 2}, Routing),
            {"rule": {"scoring": "softmax", "renormalize": True, "scale": 1.0}},
        ),
        ("qwen3_5_text", {}, Delta, {"gates": "gdn", "function": "silu", "key_heads": 16, "value_heads": 32}),
        ("kimi_linear", {}, Delta, {"gates": "kda", "function": "sigmoid"}),
        ("kimi_linear", K3, Delta, {"gates": "bounded"}),
        ("deepseek_v32", {}, Indexer, {"heads": 64, "top_k": 2048}),
        ("deepseek_v32", {}, SparseMla, {"top_k": 2048}),
        ("deepseek_v3", {"rope_interleave": True}, Mla, {"style": "gptj"}),
        ("deepseek_v3", {"rope_interleave": False}, Mla, {"style": "neox"}),
        (
            "deepseek_v3",
            {},
            Routing,
            {
                "biased": True,
                "rule": {
                    "scoring": "sigmoid",
                    "renormalize": True,
                    "scale": 2.5,
                    "groups": 8,
                    "kept_groups": 4,
                },
            },
        ),
    ],
)
def test_options_are_learnt_from_what_the_model_computes(kind, settings, operation, facts, learn):
    found = [x for layer in learn(kind, **settings).layers for x in layer.operations if type(x) is operation]
    assert facts in [{key: getattr(each, key) for key in facts} for each in found]


@pytest.mark.parametrize(
    ("name", "change", "gap"),
    [
        ("LlamaRMSNorm.forward", lambda self, x: x * self.weight / x.abs().mean(-1, True), "no such norm"),
        ("rotate_half", lambda x: x.roll(1, -1), "not RoPE"),
        ("repeat_kv", lambda x, times: x.repeat_interleave(times, 1).flip(1), "other results"),
    ],
)
def test_a_layer_that_computes_something_else_is_not_passed(name, change, gap, learn, monkeypatch):
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", change)
    assert any(gap in layer.gap for layer in learn("llama").layers)


def test_another_recurrence_is_not_passed_as_the_delta_rule(learn, monkeypatch):
    monkeypatch.setattr("transformers.models.qwen3_5.modeling_qwen3_5.l2norm", lambda x, dim, eps: x / 64)
    layers = learn("qwen3_5_text").layers
    assert "linear attention" not in {layer.kind for layer in layers}
    assert any(layer.gap and layer.name.endswith("linear_attn") for layer in layers)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt_oss", "qwen3_5_moe_text", "deepseek_v32"])
def test_every_weight_is_counted_once(kind, learn):
    with torch.device("meta"):
        config = transformers.CONFIG_MAPPING[kind].from_dict(shrunk(kind))
        stock = transformers.AutoModelForCausalLM.from_config(config)
    assert sum(layer.weights for layer in learn(kind).layers) == stock.num_parameters()
