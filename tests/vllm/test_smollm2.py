"""`vllm serve` with SmolLM2's real weights, with the plugin on and off."""

import statistics
from importlib.metadata import version

import pytest

from tests.vllm.serving import BLOCK, CHUNK, ON_GPU, ask_together, start, table_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 30
NEW_TOKENS = 16
SYSTEM = (
    "You are a patient teacher at a small school by the sea. Your pupils are about ten years old, and they "
    "ask about everything that they see on the way to class. Answer each question in plain words, in one or "
    "two full sentences, and begin with the answer itself. If you do not know, say so, and tell the pupil "
    "where to look it up."
)
QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue during the day, and red in the evening?",
    "How many legs does a spider have?",
    "My brother says that the Moon makes the tides. Is he right, and how can it pull water from so far away?",
    "What do bees make?",
    "Which planet is closest to the Sun?",
    "Who wrote Romeo and Juliet?",
    "At what temperature does water freeze, and why does the sea stay liquid when the puddles are frozen?",
]
# Both runs round their logits to bf16, whose step is 1/8 from 16 to 32.
MEAN_TOLERANCE, TOLERANCE = 0.12, 0.75


def chat(question):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    return {
        "messages": messages,
        "temperature": 0,
        "max_tokens": NEW_TOKENS,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
        "return_tokens_as_token_ids": True,
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    logs = tmp_path_factory.mktemp("smollm2")
    with (
        start(MODEL, tenon=True, log=logs / "on.log") as on,
        start(MODEL, tenon=False, log=logs / "off.log") as off,
    ):
        return [ask_together(server, "/v1/chat/completions", [*map(chat, QUESTIONS)]) for server in (on, off)]


def test_log_probabilities_match_the_run_without_the_plugin(runs):
    errors, steps = [], 0
    for answers in zip(*(run.answers for run in runs), strict=True):
        for ours, stock in zip(*(a["choices"][0]["logprobs"]["content"] for a in answers), strict=True):
            found = {entry["token"]: entry["logprob"] for entry in ours["top_logprobs"]}
            errors += [abs(found[entry["token"]] - entry["logprob"]) for entry in stock["top_logprobs"][:5]]
            steps += 1
            if ours["token"] != stock["token"]:
                break  # A near-tie, or the errors say otherwise. The texts part here.
    print(f"{steps} steps: mean error {statistics.mean(errors):.3f}, largest {max(errors):.3f}")
    assert steps >= len(QUESTIONS) * NEW_TOKENS // 3
    assert statistics.mean(errors) < MEAN_TOLERANCE
    assert max(errors) < TOLERANCE


def test_requests_were_chunked_batched_and_shared_a_prefix(runs):
    for run in runs:
        assert min(answer["usage"]["prompt_tokens"] for answer in run.answers) > CHUNK
        assert run.metric("prefix_cache_hits_total") >= (len(QUESTIONS) - 1) * BLOCK
        assert run.metric("iteration_tokens_total_count") < len(QUESTIONS) * NEW_TOKENS / 2


@pytest.mark.skipif(ON_GPU, reason="the replays of a CUDA graph make no calls to count")
def test_tenon_ran_every_layer_of_every_step(runs):
    [calls] = runs[0].calls
    steps = calls["attention"] // LAYERS
    assert steps > NEW_TOKENS
    assert calls == {
        "norm": steps * (2 * LAYERS + 1),
        "linear": steps * (4 * LAYERS + 1),
        "rope": steps * 2 * LAYERS,  # The rotation, and the cache write
        "attention": steps * LAYERS,
        "activation": steps * LAYERS,
    }


def test_the_table_lists_every_layer(runs):
    """From 0.35, vLLM runs Llama on transformers' code, which has its own RoPE and shares one activation."""
    native = version("vllm").startswith("0.32.")
    assert {key: count for key, (count, _) in table_rows(runs[0].log).items()} == {
        ("norm", "Tenon"): 2 * LAYERS + 1,
        ("activation", "Tenon"): LAYERS if native else 1,
        ("linear", "Tenon"): 4 * LAYERS + 1,
        ("rope", "Tenon" if native else "vLLM"): 1,
        ("attention", "Tenon"): LAYERS,
        ("fusion", "Tenon" if ON_GPU else "vLLM"): 1,
    }


def test_the_plugin_is_inert_when_it_is_off(runs):
    assert runs[0].calls != [{}] == runs[1].calls
    assert "Tenon" not in runs[1].log
