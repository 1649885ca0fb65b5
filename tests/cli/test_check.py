"""`tenon check`: its table, its verdict, and what it makes of good and bad configs."""

import functools
import json
import re
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch

import tenon
from tenon import _library
from tenon._check import cases
from tenon._check.cases import Step, list_cases, steps
from tenon._check.layers import AttentionResidual, Norm
from tenon._check.learn.model import read_model
from tenon._check.outcome import run_case
from tenon._testing.call import Call
from tenon._testing.models import DEEPSEEK_V3, KIMI_K3, QWEN3_8B, QWEN3_30B
from tenon.cli import _check, main
from tenon.transformers import accelerate
from tests.transformers import models
from tests.transformers.checkpoints import compressed_tensors

CPU = torch.device("cpu")
CONFIGS = Path(__file__).parent / "configs"
STEPS = [Step("decode", (1, 1), (3, 70)), Step("prefill", (9, 3), (9, 20))]

LLAMA = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 101,
}
DEEPSEEK = LLAMA | {
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 1,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "moe_intermediate_size": 128,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
}
LLAMA4 = LLAMA | {
    "model_type": "llama4_text",
    "head_dim": 32,
    "intermediate_size_mlp": 64,
    "no_rope_layer_interval": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 1,
}
GPT_OSS = LLAMA | {
    "model_type": "gpt_oss",
    "head_dim": 32,
    "num_local_experts": 4,
    "sliding_window": 9,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}
KIMI = LLAMA | {
    "model_type": "kimi_linear",
    "num_hidden_layers": 5,
    "num_key_value_heads": 4,
    "linear_attn_config": {"num_heads": 2, "head_dim": 32},
    "hidden_act": "situ",
    "activation_situ_beta": 4,
    "attn_res_block_size": 2,
    "routed_expert_hidden_size": 96,
    "latent_moe_use_norm": True,
    "moe_intermediate_size": 32,
    "num_experts": 16,
}
PHI = LLAMA | {"model_type": "phi"}
BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP8_CACHE = {"kv_cache_scheme": {"type": "float", "num_bits": 8}}


def quantized(config, settings):
    return config | {"quantization_config": settings}


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """Run the command on a config, in short steps. Return its status, output and errors."""
    monkeypatch.setattr(_check, "steps", lambda device: STEPS)

    def check(config, *options, modelopt=None):
        if modelopt is not None:
            (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": modelopt}))
        data = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "config.json").write_bytes(data)
        status = main(["check", "--model", str(tmp_path), "--device", "cpu", *options])
        out, err = capsys.readouterr()
        return status, re.sub(" +", " ", out), err

    return check


@pytest.mark.parametrize(
    ("config", "row"),
    [
        (LLAMA | {"torch_dtype": "float16"}, "llama in fp16"),
        (LLAMA | {"model_type": "mistral", "sliding_window": 8}, "4/2 x 32, window 8 cpu.attention"),
        (
            quantized(LLAMA4, compressed_tensors("int")),
            "experts moe 4 x 128 x 256, int8 token/channel cpu.moe",
        ),
        (
            quantized(LLAMA4, compressed_tensors("float", "tensor", "tensor", False)),
            "fp8 static/tensor cpu.moe",
        ),
        (quantized(LLAMA4, compressed_tensors("float", **FP8_CACHE)), "paged_attention 4/2 x 32, fp8 cache"),
        (quantized(DEEPSEEK, {"quant_method": "fp8"}), "moe 16 x 128 x 128, fp8 tensor/tensor"),
        (quantized(DEEPSEEK, BLOCK | FP8_CACHE), "mla_attention 4 x (64 + 16), fp8 cache cpu.mla"),
        (quantized(DEEPSEEK, {"quant_method": "mxfp4"}), "moe 16 x 128 x 128, mxfp4"),
        (quantized(LLAMA4, {"quant_method": "awq"}), "packed_moe 4 x 128 x 256, int4 16-bit/128 with zero"),
        (
            quantized(LLAMA, {"quant_method": "gptq", "bits": 8}),
            "qkv packed_linear 256 x 128, int8 16-bit/128",
        ),
        (quantized(DEEPSEEK, {"quant_algo": "NVFP4"}), "packed_moe 16 x 128 x 128, nvfp4"),
        (quantized(LLAMA, {"quant_method": "fbgemm_fp8"}), "qkv scaled_linear 256 x 128, fp8 token/channel"),
    ],
)
def test_a_sound_build_passes(config, row, check):
    status, out, err = check(config)
    assert (status, err) == (0, "")
    assert row in out and f"The {out.count(' ok')} calls match" in out


@pytest.mark.parametrize(
    "config",
    [quantized(DEEPSEEK, BLOCK | FP8_CACHE), quantized(LLAMA4, compressed_tensors("float")), GPT_OSS, PHI],
)
def test_the_limits_hold_on_every_back_end(config, target, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = read_model(str(tmp_path), 1)
    with target.force():
        for step in STEPS:
            for case in list_cases(model, step, target.device):
                assert run_case(case, target.device).failure == "", case


def change_output(monkeypatch, operator, output, change):
    right = getattr(tenon, operator)

    @functools.wraps(right)
    def wrong(**arguments):
        right(**arguments)
        if not tenon._control.is_steered():  # `plan` writes nothing.
            change(Call(right, **arguments).tensors()[output])

    monkeypatch.setattr(tenon, operator, wrong)


def spoil(tensor):
    """Change the largest element alone."""
    values = tensor.float().nan_to_num()
    place = torch.unravel_index(values.abs().argmax(), tensor.shape)
    tensor[place] = (values[place] / 2).to(tensor.dtype)


@pytest.mark.parametrize(
    ("config", "operator", "output"),
    [
        *((LLAMA, name, "out") for name in ("rms_norm", "linear", "gated_activation", "paged_attention")),
        *((PHI, name, "out") for name in ("layer_norm", "add_layer_norm")),
        (LLAMA, "add_rms_norm", "residual_out"),
        *((LLAMA, "rope_and_cache", output) for output in ("q_out", "cache.v")),
        (quantized(LLAMA4, compressed_tensors("float", **FP8_CACHE)), "write_cache", "cache.k"),
        (quantized(LLAMA, BLOCK), "scaled_linear", "out"),
        (quantized(LLAMA, BLOCK), "quantize", "out.scales"),
        (quantized(LLAMA, BLOCK), "rms_norm_quantize", "out.codes"),
        (quantized(LLAMA, compressed_tensors("int")), "gated_activation_quantize", "out.codes"),
        *(
            (DEEPSEEK, name, "out")
            for name in ("mla_attention", "varlen_attention", "merge_attention", "moe")
        ),
        *((quantized(DEEPSEEK, BLOCK), name, "out") for name in ("batched_linear", "moe")),
        *((DEEPSEEK, name, "cache") for name in ("mla_prepare", "write_mla_cache")),
        (DEEPSEEK, "rope", "k_out"),
        (KIMI, "attention_residual", "out"),
        *((DEEPSEEK, "route", output) for output in ("weights", "ids")),
    ],
)
def test_one_wrong_element_fails_that_operator_alone(config, operator, output, check, monkeypatch):
    change_output(monkeypatch, operator, output, spoil)
    status, out, err = check(config)
    calls, layers = out.split("\nlayers\n")
    rows = [line for line in calls.splitlines() if line.rstrip().endswith((" ok", " FAILED"))]
    failed = [row for row in rows if "FAILED" in row]
    assert failed and failed == [row for row in rows if f" {operator} " in row]
    assert " FAILED" in layers and "calls match" not in out
    assert (status, err) == (1, f"tenon check: error: {len(failed)} of {len(rows)} calls failed\n")


@pytest.mark.parametrize(
    ("factor", "failure"),
    [(torch.nan, "is wrong"), (1.05, "is off by 4"), (1.005, "is off by more than round")],
)
def test_both_the_limit_and_the_judge_hold(factor, failure, check, monkeypatch):
    change_output(monkeypatch, "rms_norm", "out", lambda out: out.mul_(factor))
    status, out, _ = check(LLAMA)
    assert status == 1 and f"FAILED norm: out {failure}" in out


def test_weights_that_do_not_fit_are_not_drawn(check, monkeypatch):
    monkeypatch.setattr("tenon._check.outcome.free_memory", lambda device: 100_000)
    status, out, _ = check(LLAMA)
    assert status == 1 and re.search("FAILED gate, up: .* try a larger --tp", out)


def test_a_refused_call_is_shown_and_the_rest_run(check, monkeypatch):
    right = tenon.paged_attention
    monkeypatch.setattr(
        tenon, "paged_attention", functools.wraps(right)(lambda q, *a, **k: right(q[0], *a, **k))
    )
    status, out, _ = check(LLAMA)
    assert status == 1 and "FAILED attention: " in out and re.search("lm_head .* ok", out)


def test_fewer_experts_are_owned_up_to(check, monkeypatch):
    monkeypatch.setattr(cases, "_CPU_WEIGHTS", 5 * 3 * 128 * 128)
    status, out, _ = check(DEEPSEEK)
    assert status == 0 and "ran with 5 of its 16 experts" in out and "top 3 of 16" in out


@pytest.mark.parametrize("scheme", [None, "fp8-block"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", *models.SPARSE])
def test_it_covers_the_calls_of_the_accelerated_model(kind, scheme, check, monkeypatch):
    """Calls are compared by operator, options, types and the sizes that the model sets."""
    calls = set()
    options = {"groups", "renormalize", "weight_first", "window_left"}
    compared = {"weight", "bias", "q", "q_latent", "w1", "w2", "logits", "ids", "q_norm_weight"}

    def record(operator, *args):
        facts = []
        for argument, value in zip(operator._schema.arguments, args, strict=True):
            if isinstance(value, str) or argument.name in options:
                facts.append(value)
            elif torch.is_tensor(value) and argument.name in compared:
                first = argument.name not in ("weight", "bias", "w1", "w2")
                facts.append((argument.name, value.dtype, *value.shape[first:]))
        calls.add((operator._schema.name, *facts))
        _library.call(operator, *args)

    whole_blocks = {"intermediate_size": 128, "moe_intermediate_size": 128} if scheme else {}
    model = models.build(kind, sliding_window=5, **whole_blocks)
    config = json.loads(model.config.to_json_string())
    monkeypatch.setattr("tenon.ops._core.is_dynamo_compiling", lambda: True)  # So that each goes by `call`
    monkeypatch.setattr("tenon.ops._core.call", record)
    accelerate(model, quantize=scheme)
    calls.clear()
    model.generate(models.tokens(1, 6, CPU), max_new_tokens=2, do_sample=False)
    made = calls.copy()
    calls.clear()
    assert check(quantized(config, BLOCK) if scheme else config)[0] == 0
    assert made and made - calls == set()


@pytest.mark.parametrize(
    ("name", "tp", "shapes"),
    [
        ("llama-3.1-405b-int8", 4, ["32/2 x 128", "26624 x 16384, int8 token/channel", "32064 x 16384"]),
        ("llama-3.1-405b-int8", 16, ["8/1 x 128", "1280 x 16384, int8 token/channel"]),
        ("mistral-7b", 1, ["32/8 x 128, window 4096"]),
        ("qwen3-8b", 1, ["6144 x 4096", "24576 x 4096"]),
        ("qwen3-30b-a3b", 2, ["16/2 x 128", "top 8 of 128", "128 x 2048 x 384"]),
        ("mixtral-8x7b", 2, ["16/4 x 128", "8 x 4096 x 7168"]),
        ("llama-4-scout-fp8", 8, ["5/1 x 128", "16 x 5120 x 1024, fp8 token/channel"]),
        ("deepseek-v3", 8, ["2112 x 7168, fp8 block", "16 x (512 + 64)", "256 x 7168 x 256, fp8 block"]),
        ("kimi-k2", 8, ["8 x (512 + 64)", "384 x 7168 x 256, fp8 block"]),
        (
            "kimi-k3",
            8,
            ["12 x (512 + 64)", "896 x 3584 x 384, mxfp4", "8448 x 7168", "7168 x 768", "12/12 x 128"],
        ),
    ],
)
def test_the_shapes_of_real_models(name, tp, shapes, monkeypatch, tmp_path):
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(cases, "_CPU_WEIGHTS", 2**40)
    config = json.loads((CONFIGS / f"{name}.json").read_text())
    config.get("text_config", config)["num_hidden_layers"] = 5
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = read_model(str(tmp_path), tp)
    assert set(shapes) <= {case.shape for case in list_cases(model, steps(CPU)[0], CPU)}


@pytest.mark.parametrize(
    ("name", "model"), [("qwen3-8b", QWEN3_8B), ("qwen3-30b-a3b", QWEN3_30B), ("deepseek-v3", DEEPSEEK_V3)]
)
def test_the_sample_configs_have_the_listed_sizes(name, model):
    assert model.config().items() <= json.loads((CONFIGS / f"{name}.json").read_text()).items()


def test_kimi_k3s_sample_config_has_the_listed_sizes():
    listed, sample = KIMI_K3.config(), json.loads((CONFIGS / "kimi-k3.json").read_text())["text_config"]
    delta = listed.pop("linear_attn_config")
    assert listed.items() <= (sample | {"routed_scaling_factor": 1}).items()
    assert (len(delta["kda_layers"]), delta["num_heads"]) == (69, sample["linear_attn_config"]["num_heads"])


def test_kimi_k3s_residuals_are_mixed_and_its_latent_is_normed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(quantized(KIMI, BLOCK)))
    model = read_model(str(tmp_path), 1)
    operations = [x for layer in model.layers for x in layer.operations]
    mixes = [x for x in operations if isinstance(x, AttentionResidual)]
    assert [x.banked for x in mixes] == [0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3]
    assert [index for index, x in enumerate(mixes) if x.keeps] == [0, 4, 8]
    assert [index for index, x in enumerate(mixes) if not x.adds] == [0, 1, 5, 9]
    assert [x.normed for x in mixes] == [True] * 10 + [False]
    norms = {(x.width, x.adds_residual) for x in operations if isinstance(x, Norm)}
    assert (96, False) in norms and (128, False) in norms and (128, True) not in norms
    assert [layer.name for layer in model.layers if layer.gap] == ["model.embed_tokens"]
    # No mix quantises, so the product after it must.
    assert ("qkv", "128, fp8 block") in {(x.part, x.shape) for x in list_cases(model, STEPS[0], CPU)}


def test_a_layer_left_in_16_bits_is_checked_so_too(check):
    pytest.importorskip("compressed_tensors")
    ignored = ["re:.*self_attn", "model.layers.0.mlp.down_proj"]
    _, out, _ = check(quantized(LLAMA, compressed_tensors("int", ignore=ignored)))
    assert "qkv linear" in out and "qkv scaled_linear" not in out
    assert "down linear" in out and "down scaled_linear" in out


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(LLAMA).encode("utf-16"),
        LLAMA
        | {"quantization_config": None, "rms_norm_eps": 1e-6, "initializer_range": 1, "model_type": "Llama"},
        LLAMA | {"attn_implementation": "someone/kernel", "rope_theta": 500000, "use_cache": True},
        LLAMA | dict.fromkeys(["head_dim", "text_config", "torch_dtype", "hidden_act", "attention_bias"]),
        LLAMA | {"hidden_size": 128.0, "auto_map": {"AutoConfig": "never_imported.Config"}},
    ],
)
def test_a_config_saved_another_way_gives_the_same_table(data, check):
    assert check(data) == check(LLAMA)


@pytest.mark.parametrize(
    ("config", "row"),
    [
        ({key: x for key, x in LLAMA.items() if key != "num_key_value_heads"}, "paged_attention 4/4 x 32"),
        (DEEPSEEK | {"routed_scaling_factor": 1, "model_type": "kimi_k2"}, "built as DeepseekV3ForCausalLM"),
        (LLAMA | {"model_type": "mine", "architectures": ["LlamaForCausalLM"]}, "built as LlamaForCausalLM"),
        ({"model_type": "mistral3", "text_config": LLAMA}, "paged_attention 4/2 x 32"),
        ({"model_type": "mine", "llm_config": LLAMA}, "paged_attention 4/2 x 32"),
        (
            LLAMA | {"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention"]},
            "window 4096",
        ),
        (LLAMA | {"model_type": "phi3"}, "gate, up linear 512 x 128"),  # Its padding token is not in range.
    ],
)
def test_an_ordinary_config_is_checked(config, row, check):
    status, out, err = check(config)
    assert (status, err) == (0, "") and row in out


def test_the_report_has_each_kind_of_layer_and_its_share(check):
    status, out, _ = check(LLAMA)
    total = 2 * (2 * 128 + 128 * (128 + 64 + 64 + 128) + 3 * 128 * 256) + 128 + 2 * 101 * 128
    assert f"layers.*.mlp.down_proj linear, 16-bit 2 {2 * 128 * 256 / total:.1%} checked" in out
    assert f"embed_tokens Embedding 1 {101 * 128 / total:.1%} not covered" in out
    assert status == 0 and f"cover {1 - 101 * 128 / total:.1%} of the weights" in out
    assert not re.search(r"\ball\b", out, re.IGNORECASE)


@pytest.mark.parametrize(
    ("config", "gaps", "absent"),
    [
        (
            DEEPSEEK | {"index_topk": 2048, "scoring_func": "sqrtsoftplus"},
            ["self_attn: index_topk adds an indexer", "mlp: scoring_func is sqrtsoftplus"],
            ["mla_attention", "varlen_attention", " route "],
        ),
        (
            LLAMA | {"[bold]novel": 3, "use_rope": False},
            ["[bold]novel, use_rope: LlamaForCausalLM does"],
            [],
        ),
        (
            LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.5}},
            ["partial_rotary_factor: LlamaForCausalLM does"],
            [],
        ),
        (LLAMA | {"architectures": ["MineForCausalLM"]}, ["MineForCausalLM: only what it shares"], []),
        (LLAMA | {"hidden_act": "relu"}, ["mlp.act_fn: its own code computes relu"], ["gated_activation"]),
        (LLAMA | {"head_dim": 576}, ["self_attn: the head size is 576"], ["paged_attention"]),
        (LLAMA | {"model_type": "phimoe"}, ["mlp: Tenon has no such rule"], [" route "]),
        (
            {"model_type": "llama4", "text_config": LLAMA4, "vision_config": {}},
            ["vision_config: it is not"],
            [],
        ),
    ],
)
def test_what_is_not_checked_is_named(config, gaps, absent, check):
    status, out, _ = check(config)
    assert status == 0 and [gap for gap in gaps if gap not in out] == []
    assert [operator for operator in absent if operator in out] == []


@pytest.mark.parametrize("count", [0, None])
def test_a_model_may_have_no_shared_experts(count, check):
    status, out, _ = check(DEEPSEEK | {"n_shared_experts": count})
    assert status == 0 and "shared" not in out and "Tenon does not cover 1." in out


def test_fields_that_agree_with_the_model_are_no_gap(check):
    published = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    assert check(DEEPSEEK | published) == check(DEEPSEEK)


@pytest.mark.parametrize(
    ("settings", "modelopt", "name"),
    [
        (None, {"quant_algo": "W4A8_AWQ", "group_size": 128, "exclude_modules": ["lm_head"]}, "W4A8_AWQ"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, None, "weights in act-order"),
        (
            {"quant_method": "fp8", "weight_block_size": [1, 32]},
            None,
            "fp8 with a scale for each block of [1, 32]",
        ),
    ],
)
def test_a_format_that_tenon_lacks_is_named_and_the_rest_checked(settings, modelopt, name, check):
    status, out, err = check(quantized(LLAMA, settings), modelopt=modelopt)
    assert status == 1 and err.startswith(f"tenon check: error: Tenon has no kernel for {name}")
    assert re.search("q_proj linear 2 .* not covered", out) and "qkv" not in out and "paged_attention" in out


@pytest.mark.parametrize(
    ("config", "ignored", "rows"),
    [
        (
            LLAMA | {"model_type": "mixtral"},
            ["re:model.layers.0.block_sparse_moe.experts.*"],
            ["experts, 16-bit 1", "experts, fp8 token/channel 1"],
        ),
        (
            LLAMA | {"model_type": "mixtral"},
            [f"model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down")],
            ["experts, 16-bit 1", "experts, fp8 token/channel 1"],
        ),
        (
            {"model_type": "mistral3", "text_config": LLAMA},
            ["language_model.model.layers.0.mlp.down_proj", "model.language_model.layers.1.self_attn.o_proj"],
            ["down_proj linear, 16-bit 1", "o_proj linear, 16-bit 1"],
        ),
    ],
)
def test_layers_are_ignored_under_the_checkpoints_names(config, ignored, rows, check):
    pytest.importorskip("compressed_tensors")
    _, out, _ = check(quantized(config, compressed_tensors("float", ignore=ignored)))
    assert [row for row in rows if row not in out] == []


@pytest.mark.parametrize(
    ("config", "tp", "reason"),
    [
        (b"", 1, "config.json is not JSON"),
        (b'{"model_type": "llama",\n}', 1, "line 2"),
        (b"\x80\x81\x82\x83\x84", 1, "config.json is not JSON"),
        ([], 1, "not a JSON object"),
        ({}, 1, "model_type is missing"),
        ({"model_type": "novel"}, 1, "has no model of type novel"),
        ({"model_type": "t5"}, 1, "t5 has an encoder too"),
        ({"model_type": "vit"}, 1, "no causal language model of type vit"),
        (LLAMA | {"vocab_size": "many"}, 1, 'vocab_size is "many"'),
        (LLAMA | {"num_attention_heads": 0}, 1, "num_attention_heads is 0"),
        (LLAMA | {"num_key_value_heads": 3}, 1, "3 KV heads, expected a divisor"),
        (LLAMA | {"hidden_act": "novel"}, 1, "'novel'"),
        (LLAMA, 3, "--tp 3 does not divide the 4 attention heads"),
        (LLAMA | {"intermediate_size": 250}, 4, "--tp 4 does not divide the 250 columns"),
        (
            quantized(LLAMA, BLOCK),
            2,
            "64 columns of model.layers.0.self_attn.o_proj, expected a multiple of 128",
        ),
        (DEEPSEEK | {"n_group": 3}, 1, "does not run: in model.layers.1.mlp"),
        (quantized(LLAMA, {"quant_method": 8}), 1, "quantization_config.quant_method is 8"),
        (quantized(LLAMA, compressed_tensors("int", ignore=["re:("])), 1, "expected regular expressions"),
    ],
)
def test_a_bad_config_is_one_line(config, tp, reason, check):
    status, out, err = check(config, "--tp", str(tp))
    [line] = err.splitlines()
    assert (status, out) == (1, "") and line.startswith("tenon check: error: --model ") and reason in line


def test_without_transformers_it_says_what_to_install(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, err = check(LLAMA)
    assert status == 1 and "pip install 'tenon-kernels[transformers]'" in err


def test_of_a_model_on_the_hub_only_the_settings_are_fetched(monkeypatch, tmp_path, complaint):
    fetched = []

    def hf_hub_download(name, file):
        fetched.append(file)
        if name != "some/model":
            raise LookupError("404 Client Error\n\nRepository Not Found")
        if file != "config.json":
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return tmp_path / "blob"

    (tmp_path / "blob").write_text(json.dumps(LLAMA))
    monkeypatch.setattr(_check, "steps", lambda device: STEPS)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    assert main(["check", "--device", "cpu", "--model", "some/model"]) == 0
    assert fetched == ["config.json", "hf_quant_config.json"]
    for name, reason in (
        ("no/model", "404"),
        (tmp_path, "not a folder with"),
        (tmp_path / "blob", "is a file"),
    ):
        assert reason in complaint("check", "--device", "cpu", "--model", name)
