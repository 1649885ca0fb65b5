"""`vllm serve` with a small DeepSeek-V3 on two ranks, which split its MLA, dense layers and experts."""

import pytest

from tests.transformers.models import save_tokenizer
from tests.vllm.checkpoints import write
from tests.vllm.prompts import FORCED, NEW_TOKENS, PROMPTS, VOCAB, largest_error, log_probabilities
from tests.vllm.runs import MLA, PACKED
from tests.vllm.serving import BLOCK, ask_together, start


def completion(prompt, token):
    return {
        "prompt": prompt,
        "max_tokens": NEW_TOKENS,
        "logprobs": VOCAB,
        "allowed_token_ids": [token],
        "return_tokens_as_token_ids": True,
    }


@pytest.mark.parametrize(
    ("scheme", "kernels"), [(None, MLA), ("gptq", MLA - {"moe"} | PACKED)], ids=["bf16", "gptq"]
)
def test_two_ranks_match_transformers(tmp_path, scheme, kernels):
    """In GPTQ, the two ranks share each group of an expert's down projection.

    vLLM cannot cut a dense layer's groups, so the shared experts have a whole one on each rank.
    """
    folder = tmp_path / "model"
    model = write(folder, "deepseek_v3", scheme, n_shared_experts=2)
    save_tokenizer(folder)
    options = ["--tensor-parallel-size=2", f"--max-logprobs={VOCAB}"]
    with start(str(folder), *options, tenon=True, log=tmp_path / "log") as server:
        rounded, exact = log_probabilities(model), log_probabilities(model.float())
        run = ask_together(server, "/v1/completions", [*map(completion, PROMPTS, FORCED)])

    steps = [step for answer in run.answers for step in answer["choices"][0]["logprobs"]["top_logprobs"]]
    rows = [[step[f"token_id:{token}"] for token in range(VOCAB)] for step in steps]
    assert largest_error(rows, exact) < 2 * largest_error(rounded, exact)
    assert run.metric("prefix_cache_hits_total") >= (len(PROMPTS) - 1) * BLOCK
    first, second = run.calls
    assert first == second
    assert set(first) == kernels
