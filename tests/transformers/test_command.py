"""`tenon generate`, on a small model in a folder, and its census."""

import re

import pytest
import torch
import transformers

import tenon
from tenon._census import kernel_name, tally
from tenon.cli import main
from tenon.transformers import accelerate
from tests.transformers.models import LAYERS, answer_of, build, save_tokenizer

BACKEND = max((b for b in tenon.backends() if b.devices), key=lambda b: b.device_type == "cuda")


def save_model(folder, chat_template=None):
    """The checkpoint is fp32 and asks for sampling and bans; the command overrides both."""
    save_tokenizer(folder, chat_template)
    model = build("llama", dtype=torch.float32)
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=9.0)
    model.generation_config.update(no_repeat_ngram_size=1, suppress_tokens=list(range(50)))
    model.save_pretrained(folder)
    return str(folder)


def assert_answers_as(model, prompt, count, folder, capsys, *options):
    """Run the command on the words w7 w8, which become `prompt`. Return its report."""
    assert main(["generate", "--model", str(folder), "--max-new-tokens", str(count), *options, "w7 w8"]) == 0
    answer, report = capsys.readouterr()
    assert answer.split() == answer_of(model, prompt, count)
    return report


@pytest.mark.parametrize(
    ("template", "prompt"),
    [(None, [7, 8]), ("w1 {{ messages[0].content }}{{ ' w2' if add_generation_prompt }}", [1, 7, 8, 2])],
    ids=["base", "chat"],
)
def test_the_answer_is_greedy_and_the_report_follows(tmp_path, capsys, template, prompt):
    model = accelerate(build("llama", BACKEND.device_type))
    report = assert_answers_as(model, prompt, 12, save_model(tmp_path, template), capsys)
    assert f"prompt: {len(prompt)} tokens" in report
    assert re.search(r"answer: 12 tokens, [\d.]+ tokens/s", report)
    assert f"back end: {BACKEND.name} " in report


@pytest.mark.parametrize("scheme", ["int8", "fp8", "fp8-tensor", "fp8-block"])
def test_quantize_runs_the_quantised_model(tmp_path, capsys, scheme):
    model = accelerate(build("llama", BACKEND.device_type), quantize=scheme)
    report = assert_answers_as(
        model, [7, 8], 12, save_model(tmp_path), capsys, "--census", "--quantize", scheme
    )
    assert re.search(r"^[cg]pu\.quantize", report, re.MULTILINE)


def test_a_deepseek_model_with_4_bit_experts_and_an_fp8_cache(tmp_path, capsys):
    build("deepseek_v3").save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    options = "--census", "--quantize", "mxfp4", "--kv-cache", "fp8"
    model = accelerate(build("deepseek_v3", BACKEND.device_type), quantize="mxfp4", kv_cache="fp8")
    report = assert_answers_as(model, [7, 8], 6, tmp_path, capsys, *options)
    assert f"torch.bmm, {2 * LAYERS} calls a decode step" in report


@pytest.mark.parametrize("steps", [1, 5])
def test_the_census_counts_every_step(tmp_path, capsys, steps):
    model = accelerate(build("llama", BACKEND.device_type))
    report = assert_answers_as(model, [7, 8], steps, save_model(tmp_path), capsys, "--census")
    calls = dict(re.findall(r"^[cg]pu\.(\w+) +(\d+) ", report, re.MULTILINE))
    assert int(calls["norm"]) == steps * (2 * LAYERS + 1)
    assert int(calls["rope"]) == steps * LAYERS


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--model", "{folder}/absent", "hi"], 1, "absent is not a folder with a config.json"),
        (["--model", "{folder}", "hi"], 1, "is not a folder with a config.json"),
        (["--model", "{folder}/broken", "hi"], 1, "broken cannot be loaded"),
        (["--model", "{folder}/gpt2", "hi"], 1, "is of type gpt2, expected llama or"),
        (["--model", "{folder}/no-weights", "hi"], 1, "model.safetensors"),
        (["--model", "not a name", "hi"], 1, "not a name cannot be loaded"),
        (["--model", "m", "--max-new-tokens", "0", "hi"], 2, "expected a positive whole number"),
        (["--model", "m", "--max-new-tokens", "many", "hi"], 2, "expected a positive whole number"),
        (["--model", "m", "--quantize", "int3", "hi"], 2, "invalid choice: 'int3'"),
        (["--model", "m", " "], 2, "PROMPT: is empty"),
        (["hi"], 2, "--model"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, complaint, arguments, status, message):
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/config.json").write_text("{")
    save_model(tmp_path / "no-weights")
    (tmp_path / "no-weights/model.safetensors").unlink()
    assert message in complaint("generate", *(x.format(folder=tmp_path) for x in arguments), status=status)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("void tenon::gpu::norm_kernel<tenon::Bf16, 8>(tenon::NormProblem)", "gpu.norm"),
        ("tenon::hopper::(anonymous namespace)::linear_stream_kernel(Params)", "hopper.linear_stream"),
        ("void at::native::reduce_kernel<512, at::native::ArgMaxOps<float>>(int)", "PyTorch: reduce_kernel"),
        ("Memcpy DtoD (Device -> Device)", "PyTorch: Memcpy DtoD"),
    ],
)
def test_device_functions_get_short_names(function, name):
    assert kernel_name(function) == name


def test_overlapping_launches_share_their_time():
    norm, rope = "tenon::gpu::norm_kernel()", "tenon::gpu::rope_kernel()"
    census = tally([(rope, 8, 14), (norm, 0, 10), (norm, 20, 25)])
    assert census == {"gpu.norm": (2, pytest.approx(15e-6)), "gpu.rope": (1, pytest.approx(4e-6))}
