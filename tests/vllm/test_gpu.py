"""vLLM's CUDA build, with its default compilation and graphs: chunked requests that share a prefix."""

import pytest

from tenon.bench.serve.builtin import BUILT_IN
from tests.vllm.runs import PACKED, Case, Runs
from tests.vllm.serving import CHUNK, ON_GPU, table_rows

DENSE = {"norm", "linear", "rope", "attention"}
MOE = DENSE | {"route", "moe"}
MLA = MOE | {"mla"}
QUANT = {"quantiz"}  # Alone, or in a product
PACKED_MOE = MOE - {"moe"} | PACKED
TWO_LAYERS = {"num_hidden_layers": 2}
DEEPSEEK_HEADS = {"qk_nope_head_dim": 128, "v_head_dim": 128}
# For such a cache stock 0.36 would take FlashAttention-4, which needs the CuTe DSL.
FP8_CACHE = {"kv_cache_dtype": "fp8", "attention_config": {"flash_attn_version": 3}}
FULL_GRAPHS = {"compilation_config": {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 16, CHUNK]}}
SLEEPS = {"enable_sleep_mode": True}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
DELTA = {"norm", "linear", "attention", "delta"}
# vLLM's blocks are as large as a state, and so larger than a step. Its default prefill needs FlashInfer.
STATES = {"enable_prefix_caching": False, "gdn_prefill_backend": "triton"}

CASES = {
    "qwen3-8b": Case("qwen3-8b", None, DENSE, stock=0.04, settings=TWO_LAYERS),
    "qwen3-30b-fp8": Case("qwen3-30b-fp8", None, MOE | QUANT, stock=0.06, settings=TWO_LAYERS),
    "deepseek-tp8": Case("deepseek-tp8", None, MLA | QUANT, stock=0.2, settings=TWO_LAYERS),
    "fp8-cache": Case("qwen3", None, DENSE, stock=0.2, slack=0.1, options=FP8_CACHE),
    # Stock 0.35 is no reference here, nor for "gptq": it is 1.57 and 0.46 from transformers in fp32.
    "full-graphs": Case("qwen3", None, DENSE, options=FULL_GRAPHS),
    "n-gram": Case("qwen3", None, DENSE, stock=0.04, options={"speculative_config": DRAFTS}),
    "qwen3.5": Case("qwen3_5_text", None, DELTA, options=STATES, updates=("reload",)),
    "qwen3.5-n-gram": Case("qwen3_5_text", None, DELTA, options=STATES | {"speculative_config": DRAFTS}),
    "qwen3-next": Case("qwen3_next", None, DELTA | {"route", "moe"}, options=STATES),
    "gpt-oss-mxfp4": Case(
        *("gpt_oss", "mxfp4", PACKED_MOE - {"packed_linear"}),
        stock=0.06,
        options=SLEEPS,
        updates=("reload", "sleep", "deep_sleep"),
    ),
    "deepseek-v3-block-fp8": Case(
        *("deepseek_v3", "fp8-block", MLA | QUANT),
        settings=DEEPSEEK_HEADS,
        options=SLEEPS,
        updates=("reload", "deep_sleep"),
    ),
    "qwen3-moe-static-fp8": Case("qwen3_moe", "fp8-tensor", MOE | QUANT, updates=("reload",)),
    "qwen3-8b-int4": Case("qwen3-8b-int4", None, DENSE | {"packed_linear"}, stock=0.04, settings=TWO_LAYERS),
    "awq": Case("qwen3_moe", "awq", PACKED_MOE, stock=0.06, options=SLEEPS, updates=("reload", "deep_sleep")),
    "gptq": Case("qwen3_moe", "gptq", PACKED_MOE),
    "w4a16-zeros": Case(
        "deepseek_v3", "w4a16-zeros", PACKED_MOE | {"mla"}, settings=DEEPSEEK_HEADS, updates=("reload",)
    ),
    # Stock vLLM gives q, k and v one global scale, which is not these checkpoints' model.
    "modelopt": Case("qwen3_moe", "modelopt", PACKED_MOE, updates=("reload",)),
    "fp8-a16": Case("qwen3", "fp8-a16", DENSE | {"packed_linear"}, stock=0.04),
}

pytestmark = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU and vLLM's CUDA build")


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with Runs(CASES, tmp_path_factory.mktemp("gpu"), process_each=True) as runs:
        yield runs


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.stock])
def test_log_probabilities_match_the_run_without_the_plugin(engines, name):
    engines.assert_near_stock(name)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.kind not in BUILT_IN])
def test_it_is_about_as_near_to_fp32_as_transformers_is(engines, name):
    engines.assert_near_transformers(name)


@pytest.mark.parametrize(("name", "update"), [(n, u) for n, case in CASES.items() for u in case.updates])
def test_new_weights_and_sleep_give_the_results_of_a_fresh_start(engines, name, update):
    engines.assert_fresh_after(name, update)


@pytest.mark.parametrize("name", CASES)
def test_tenon_did_the_work(engines, name):
    """A graph's calls are made once, as it is captured. By default a mixed step's attention is in none."""
    result = engines.result(name)
    called = result["calls"] | result["at_start"]
    assert all(any(kernel.startswith(wanted) for kernel in called) for wanted in CASES[name].kernels)
    if name != "full-graphs":
        assert any(kernel.startswith("attention") for kernel in result["calls"])
    left = {family for family, owner in table_rows(result["log"]) if owner != "Tenon"}
    # Qwen's hybrid models fuse their norms and RoPE by hand, and are not compiled.
    assert left <= ({"norm", "rope", "fusion"} if "delta" in CASES[name].kernels else set())


def test_full_graphs_hold_the_mixed_steps(engines):
    assert not any(kernel.startswith("attention") for kernel in engines.result("full-graphs")["calls"])


@pytest.mark.parametrize("name", ["n-gram", "qwen3.5-n-gram"])
def test_drafts_were_verified(engines, name):
    assert engines.result(name)["accepted_drafts"] > 0
