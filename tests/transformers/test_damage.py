"""A checkpoint with a missing, extra, misshapen or truncated part gets an error that names it."""

import functools
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tenon.cli import main
from tenon.transformers import load
from tests.transformers.checkpoints import FORMATS, Writer, save
from tests.transformers.models import LAYERS, build, save_tokenizer

DOWN, EXPERT = "model.layers.0.mlp.down_proj", "model.layers.1.mlp.experts.5.up_proj"
INDEX = "model.safetensors.index.json"


@functools.cache
def checkpoint(scheme):
    stock = build("deepseek_v3")
    with torch.no_grad():
        if scheme is not None:
            return stock, Writer(stock, scheme, "cpu").tensors
        unquantised = Writer(stock, "int8", "cpu", skipped=["model.layers.1.mlp.experts"]).tensors
    plain = {key: x for key, x in stock.state_dict().items() if ".experts." not in key}
    return stock, plain | {key: x for key, x in unquantised.items() if ".experts." in key}


def assert_refused(folder, scheme, changes, message):
    stock, tensors = checkpoint(scheme)
    tensors = {key: x for key, x in (tensors | changes).items() if x is not None}
    with pytest.raises(ValueError, match=re.escape(message)):
        load(save(folder, stock, tensors, FORMATS.get(scheme)))


@pytest.mark.parametrize("scheme", [None, *FORMATS])
def test_any_part_that_is_missing_or_misshapen(tmp_path, scheme):
    starts = (
        DOWN,
        EXPERT,
        "lm_head",
        "model.norm",
        "model.layers.1.mlp.gate.",
        "model.layers.0.self_attn.kv_b",
    )
    parts = {key: x for key, x in checkpoint(scheme)[1].items() if key.startswith(starts)}
    assert len(parts) >= 7
    for key, tensor in parts.items():
        assert_refused(tmp_path, scheme, {key: None}, f"{key} ")
        twice = torch.cat([tensor.view(torch.uint8)] * 2).view(tensor.dtype)
        assert_refused(tmp_path, scheme, {key: twice}, f"{key} has shape")


@pytest.mark.parametrize("scheme", [None, "fp8"])
@pytest.mark.parametrize(
    "key",
    [
        f"{DOWN}.bias",
        f"{DOWN}.lora_A.weight",
        f"{DOWN}.pre_quant_scale",
        "model.layers.1.mlp.experts.8.up_proj.weight",
        "model.layers.0.self_attn.indexer.wk.weight",
        f"model.layers.{LAYERS + 1}.input_layernorm.weight",
        "vision_model.class_embedding",
    ],
)
def test_an_extra_tensor(tmp_path, scheme, key):
    assert_refused(tmp_path, scheme, {key: torch.ones(64)}, f"{key} is in the checkpoint")


@pytest.mark.parametrize(
    ("scheme", "key", "value", "message"),
    [
        (
            None,
            f"{DOWN}.weight",
            torch.ones(64, 88).to(torch.float8_e4m3fn),
            "no quantisation settings cover it",
        ),
        (None, f"{DOWN}.weight_scale", torch.ones(1), "weight_scale is in the checkpoint"),
        (None, "model.norm.weight", torch.ones(64, dtype=torch.int32), "norm.weight has type torch.int32"),
        (None, "norm.weight", torch.ones(64), "norm.weight is also there as"),
        ("fp8", f"{DOWN}.weight", torch.ones(64, 88).to(torch.float8_e5m2), "has type torch.float8_e5m2"),
        ("fp8", f"{EXPERT}.weight", torch.ones(32, 64), f"{EXPERT}.weight has type torch.float32"),
        ("fp8", f"{EXPERT}.weight", torch.ones(32, 64).char(), f"{EXPERT}.weight has type torch.int8"),
        ("fp8", f"{EXPERT}.weight_scale", torch.ones(3), f"{EXPERT}.weight_scale has shape [3]"),
        ("fp8", f"{EXPERT}.weight", None, f"{EXPERT}.weight is missing"),
        ("fp8", f"{DOWN}.weight_scale", torch.ones(1), "weight_scale has shape [1]"),
        ("fp8", f"{DOWN}.weight_scale", torch.full((64, 1), torch.nan), "weight_scale holds NaN"),
        (
            "fp8-block",
            f"{DOWN}.weight_scale_inv",
            torch.full((1, 1), 255).byte(),
            "weight_scale_inv holds NaN",
        ),
        ("fp8-tensor", f"{DOWN}.input_scale", torch.zeros(1), "input_scale is 0.0"),
    ],
)
def test_a_tensor_that_its_format_cannot_have(tmp_path, scheme, key, value, message):
    assert_refused(tmp_path, scheme, {key: value}, message)


@pytest.fixture
def sharded(tmp_path):
    build("mixtral").save_pretrained(tmp_path, max_shard_size="300KB")
    return tmp_path


def test_a_missing_tensor_has_the_checkpoints_name(sharded, capsys):
    key = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    file = sharded / json.loads((sharded / INDEX).read_text())["weight_map"][key]
    save_file({name: x.clone() for name, x in load_file(file).items() if name != key}, file)
    with pytest.raises(ValueError, match=f"{key} is missing"):
        load(sharded)
    pytest.importorskip("lm_eval")
    save_tokenizer(sharded)
    assert main(["eval", "--model", str(sharded)]) == 1  # It compares with what transformers loads.
    assert f"{key} is missing" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["model-00002*", INDEX, "config.json", "generation_config.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file(sharded, pattern, kept):
    [file] = sharded.glob(pattern)
    data = file.read_bytes()
    file.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ValueError, match=f": {file.name} (cannot be read|is not JSON)"):
        load(sharded)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (INDEX, "{}", f"{INDEX}'s weight_map is missing"),
        (INDEX, '{"weight_map": {"a": "gone.safetensors"}}', "gone.safetensors is missing"),
        (INDEX, '{"weight_map": {"a": "../other.safetensors"}}', "expected one within the checkpoint"),
        (INDEX, None, "it has no weights"),
        ("hf_quant_config.json", '{"quantization": {', "hf_quant_config.json is not JSON"),
        ("hf_quant_config.json", "{}", "hf_quant_config.json's quant_algo is missing"),
        ("adapter_config.json", "{}", "expected the adapter to be merged"),
    ],
)
def test_a_file_that_is_wrong(sharded, file, text, message):
    (sharded / file).unlink() if text is None else (sharded / file).write_text(text)
    with pytest.raises(ValueError, match=re.escape(message)):
        load(sharded)


def test_a_config_that_transformers_cannot_build(sharded):
    file = sharded / "config.json"
    file.write_text(file.read_text().replace('"silu"', '"SILU"'))
    with pytest.raises(ValueError, match="cannot build mixtral: KeyError 'SILU'"):
        load(sharded)


def test_a_truncated_file_of_pytorchs(sharded):
    (sharded / INDEX).unlink()
    torch.save({"a": torch.ones(1000)}, file := sharded / "pytorch_model.bin")
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"pytorch_model\.bin cannot be read"):
        load(sharded)


@pytest.mark.parametrize(
    ("kind", "fields", "name"),
    [
        ("deepseek_v3", {"scoring_func": "sqrtsoftplus"}, "scoring_func"),
        ("deepseek_v3", {"index_topk": 2048}, "index_topk"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ],
)
def test_a_config_that_transformers_would_misread(tmp_path, kind, fields, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **fields}))
    with pytest.raises(ValueError, match=f"{name} is .* all that transformers' {kind} computes"):
        load(tmp_path)
