"""`tenon check` builds a model with vLLM's classes if transformers has none for it."""

import json
import re

import pytest

from tenon._check.cases import Step
from tenon.cli import _check, main

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 256,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
}
INTERNLM = SIZES | {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "bias": False}
PANGU = SIZES | {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 1,
    "norm_topk_prob": False,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "model_type": "pangu_ultra_moe",
    "architectures": ["PanguUltraMoEForCausalLM"],
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "routed_scaling_factor": 2.5,
}


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_check, "steps", lambda device: [Step("decode", (1, 1), (3, 70))])
    (tmp_path / "own.py").write_text("raise SystemExit('the repository ran')")

    def check(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        status = main(["check", "--model", str(tmp_path), "--device", "cpu", "--tp", "2"])
        out, err = capsys.readouterr()
        return status, re.sub(" +", " ", out), err

    return check


@pytest.mark.parametrize(
    ("config", "rows"),
    [
        (INTERNLM, ["wqkv linear 256 x 256", "paged_attention 2/1 x 64", "gated_activation 256"]),
        (PANGU, ["moe 8 x 256 x 128, fp8 block", "route top 2 of 8", "mla_attention 2 x (512 + 64)"]),
    ],
)
def test_its_layers_are_checked(config, rows, check):
    status, out, err = check(config)
    assert status == 0, err
    assert f"built as vLLM's {config['architectures'][0]}" in out and "is not traced" in out
    assert "Tenon does not cover 2." in out
    assert [row for row in rows if row not in out] == []


def test_a_model_that_neither_has_is_one_line(check):
    status, out, err = check(SIZES | {"model_type": "novel", "architectures": ["NovelForCausalLM"]})
    [line] = err.splitlines()
    assert (status, out) == (1, "") and "no model of type novel, and vLLM cannot build it" in line
