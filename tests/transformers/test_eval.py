"""`tenon eval`, on small models in folders."""

import json

import pytest
import torch
import transformers

from tenon._accuracy.divergence import divergence, predictions, with_window
from tenon._accuracy.gsm8k import Gsm8k
from tenon._accuracy.problems import read_problems
from tenon.cli import main
from tenon.transformers import accelerate
from tests.transformers.models import VOCAB, build, save_tokenizer

PROBLEMS = [
    {"question": " ".join(f"w{(n * i) % VOCAB}" for i in range(12)), "answer": f"w{n}\n#### {n}"}
    for n in range(1, 9)
]
LINES = [json.dumps(problem) for problem in PROBLEMS]


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "problems.jsonl"
    path.write_text("\n".join(LINES))
    return path


def test_the_table_has_a_row_for_each_scheme(tmp_path, data, capsys):
    pytest.importorskip("lm_eval", reason="needs the eval extra")
    save_tokenizer(tmp_path)
    build("llama", max_position_embeddings=512, eos_token_id=0).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, eos_token="w0")
    tokenizer.save_pretrained(tmp_path)
    options = [
        "--limit",
        "2",
        "--fp32",
        "--quantize",
        "fp8",
        "--tokens",
        "100",
        "--json",
        str(tmp_path / "out"),
    ]
    assert main(["eval", "--model", str(tmp_path), "--data", str(data), *options]) == 0
    report = json.loads((tmp_path / "out").read_text())
    assert (report["problems"], report["tokens"]) == (2, 100)
    assert list(report["rows"]) == ["off, fp32", "bf16", "fp8"]
    off, ours, fp8 = report["rows"].values()
    assert 0 == off["kl"] < ours["kl"] < fp8["kl"] / 10 < 0.01
    long = report["long_context"]
    assert long["window"] < long["tokens"] / 2 and 0 < long["kl"] < 3 * ours["kl"]
    assert f"{fp8['kl']:.2e}" in capsys.readouterr().out


def script(monkeypatch, replies):
    """Have every model give these replies to lm-eval. The list gets each run's prompts."""
    huggingface = pytest.importorskip("lm_eval.models.huggingface", reason="needs the eval extra")
    from lm_eval.models.dummy import DummyLM

    prompts = []

    class Scripted(DummyLM):
        def generate_until(self, requests):
            prompts.append([request.args[0] for request in requests])
            return replies

    monkeypatch.setattr(huggingface, "HFLM", lambda *_, **__: Scripted())
    return prompts


def test_scores_and_prompts(monkeypatch):
    """The answers are scripted: two right in GSM8K's form, one right in prose, and one wrong."""
    prompts = script(monkeypatch, ["#### 1", "#### 2", "It is 3.", "#### 9"])
    gsm8k, model = Gsm8k(PROBLEMS, 4), build()
    for _ in range(2):
        strict, flexible = gsm8k.scores(model, None, 1)
        assert strict == pytest.approx((0.5, 12**-0.5)) and flexible == pytest.approx((0.75, 0.25))
    assert prompts[0] == prompts[1]
    for n, prompt in enumerate(prompts[0], 1):
        assert prompt.count("#### ") == 5 and f"#### {n}" not in prompt


def test_a_number_scores_however_it_is_written(monkeypatch, data):
    replies = dict.fromkeys(["#### 18\n", "#### 18 ", "####  18", "#### 18.0", "####18", "#### $18."], "18")
    replies |= {"#### 1,800": "1800", "#### 1800": "1,800.", "#### 2.50": "2.50", "#### \u2212.5": "-0.5"}
    lines = [json.dumps({"question": f"{n}?", "answer": f"So\n{end}"}) for n, end in enumerate(replies)]
    data.write_text("\n".join(lines))
    problems = read_problems(data)
    assert {problem["answer"] for problem in problems[:6]} == {"So\n#### 18"}
    script(monkeypatch, [f"#### {reply}" for reply in replies.values()])
    assert Gsm8k(problems, None).scores(build(), None, 1) == ((1, 0), (1, 0))


def test_a_checkpoint_whose_config_does_not_say_that_it_is_quantised(tmp_path, data, complaint):
    pytest.importorskip("lm_eval", reason="needs the eval extra")
    save_tokenizer(tmp_path)
    build().save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert "is already quantised" in complaint("eval", "--model", tmp_path, "--data", data)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_the_long_check_would_notice_a_wrong_window(kind, device, tmp_path):
    build(kind, max_position_embeddings=1024).save_pretrained(tmp_path)
    config, ids = transformers.AutoConfig.from_pretrained(tmp_path), torch.randint(VOCAB, (600,))

    def logits(window, change=lambda model: model):
        windowed = with_window(config, window)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, config=windowed).to(device)
        return predictions(change(model), ids, every=4)

    stock = logits(100, lambda model: model.float())
    assert 10 * divergence(stock, logits(100, accelerate)).kl < divergence(stock, logits(150, accelerate)).kl


@pytest.mark.parametrize(
    "content", ["\ufeff" + "\n".join(LINES), "\r\n".join(LINES) + "\r\n", "\n\n".join(LINES) + "\n \n"]
)
def test_files_as_editors_save_them(data, content):
    data.write_bytes(content.encode())
    assert read_problems(data) == PROBLEMS


NOT_NUMBERS = "", "eighteen", "18 eggs", "1/2", "1,5", "0,500", "1.2.3", "1 000", "nan", "18%", "10²"


def with_answer(text):
    return f'\n{{"question": "a", "answer": "#### {text}"}}'.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has 0 problems"),
        (b"\xff\xfe{\x00", "not UTF-8"),
        (LINES[0].encode() + b"\n{", "line 2: not JSON"),
        (b"[1]", "line 1"),
        (b'{"question": 1, "answer": "#### 1"}', 'line 1: no text under "question"'),
        (b'{"question": "a", "answer": ["#### "]}', "line 1"),
        (b'{"question": "a", "answer": "1"}', "line 1: the answer has no ####"),
        *((with_answer(text), f"line 2: the answer after #### is '{text}'") for text in NOT_NUMBERS),
    ],
)
def test_a_bad_file_gets_one_line(data, complaint, content, message):
    data.write_bytes(content)
    assert message in complaint("eval", "--model", "unused", "--data", data)


def test_the_results_do_not_overwrite_the_problems(data, complaint):
    assert "two files" in complaint("eval", "--model", "unused", "--data", data, "--json", data)
    assert read_problems(data) == PROBLEMS
