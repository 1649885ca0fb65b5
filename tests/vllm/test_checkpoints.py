"""Small seeded checkpoints in vLLM's engine: eight requests at once, chunked, and sharing a prefix.

Each is judged against transformers. Stock vLLM runs only some of them on every x86 CPU, and those are judged
against its run too.
"""

import pytest

from tests.transformers.models import LAYERS
from tests.vllm.prompts import PROMPTS
from tests.vllm.runs import DENSE, MLA, MOE, PACKED, Case, Runs
from tests.vllm.serving import BLOCK, ON_GPU, table_rows

QUANT = {"quantize"}
PACKED_MOE = MOE - {"moe"} | PACKED
UNCHUNKED = {"max_num_batched_tokens": 256}
COMPILED = {"enforce_eager": False}
DELTA = DENSE | {"delta"}
SPARSE = (
    MLA - {"attention", "mla", "batched_linear"}
    | QUANT
    | {"mla_prepare", "scaled_write", "index_logits", "sparse_mla"}
)
KIMI = MLA - {"rope"} | {"mla_prepare", "delta"}
DRAFTS = {
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 2,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }
}
RELOAD = ("reload",)
WITHOUT_GPU_PASSES = {"fuse_norm_quant": False, "fuse_act_quant": False}


CASES = {
    "gemma2": Case("gemma2", None, DENSE, stock=0.04),
    "int8": Case("qwen2", "int8", DENSE | QUANT, stock=0.25, updates=RELOAD),
    "fp8": Case("qwen2", "fp8", DENSE | QUANT, stock=0.2),
    "block-fp8": Case("qwen3", "fp8-block", DENSE),
    "fp8-cache": Case("gemma2", None, DENSE, slack=0.1, options={"kv_cache_dtype": "fp8"}),
    # vLLM's blocks are as large as a state, and so longer than these prompts.
    "qwen3.5": Case("qwen3_5_text", None, DELTA, stock=0.04, updates=RELOAD, caches_prefixes=False),
    "qwen3-next": Case("qwen3_next", None, DELTA | MOE, caches_prefixes=False),
    "qwen3-moe": Case("qwen3_moe", None, MOE, stock=0.04),
    "qwen3-moe-fp8": Case("qwen3_moe", "fp8", MOE | QUANT),
    "qwen3-moe-static-fp8": Case("qwen3_moe", "fp8-tensor", MOE | QUANT, updates=RELOAD),
    "qwen3-moe-static-fnuz": Case("qwen3_moe", "fp8-tensor", MOE | QUANT, as_on_a_gpu="fnuz", updates=RELOAD),
    "awq": Case("qwen3_moe", "awq", PACKED_MOE, updates=RELOAD),
    "gptq": Case("qwen3_moe", "gptq", PACKED_MOE),
    "w4a16-zeros": Case("deepseek_v3", "w4a16-zeros", MLA - {"moe"} | PACKED, updates=RELOAD),
    "mxfp4": Case("qwen3_moe", "mxfp4-a16", PACKED_MOE),
    "nvfp4": Case("qwen3_moe", "nvfp4", PACKED_MOE),
    "modelopt": Case("qwen3_moe", "modelopt", PACKED_MOE, updates=RELOAD),
    "fp8-a16-block": Case("qwen3_moe", "fp8-a16-block", PACKED_MOE, settings={"head_dim": 64}),
    "fp8-a16-fnuz": Case("qwen3_moe", "fp8-a16-tensor", PACKED_MOE, as_on_a_gpu="fnuz"),
    "gpt-oss-mxfp4": Case("gpt_oss", "mxfp4", PACKED_MOE - {"packed_linear"}, updates=RELOAD),
    "gpt-oss": Case("gpt_oss", None, MOE, updates=("load_weights",)),
    "deepseek-v3": Case("deepseek_v3", None, MLA, stock=0.06),
    "deepseek-v3-block-fp8": Case("deepseek_v3", "fp8-block", MLA, updates=RELOAD),
    "deepseek-v3-static-fp8": Case("deepseek_v3", "fp8-tensor", MLA | QUANT, updates=RELOAD),
    "deepseek-v2-int8": Case("deepseek_v2", "int8", MLA | QUANT),
    # Beside a prompt vLLM makes the query fp8 too, and the result must then be fp16, not Tenon's default.
    "deepseek-v3-fp8-cache": Case(
        *("deepseek_v3", None, MLA),
        slack=0.12,
        options={"kv_cache_dtype": "fp8", "dtype": "float16", **UNCHUNKED},
        caches_prefixes=False,
    ),
    "deepseek-v3.2": Case("deepseek_v32", None, SPARSE, quantile=0.5, updates=RELOAD),
    "deepseek-v3.2-fp8-cache": Case(
        "deepseek_v32",
        None,
        SPARSE - {"mla_prepare"},
        quantile=0.5,
        options={"kv_cache_dtype": "fp8", **UNCHUNKED},
        caches_prefixes=False,
    ),
    # Every key is chosen, and the longest prompts take dense attention.
    "deepseek-v3.2-short": Case(
        *("deepseek_v32", None, SPARSE | {"attention"}),
        settings={"index_topk": 256},
        options=UNCHUNKED | {"enable_prefix_caching": False},
        caches_prefixes=False,
    ),
    "glm-5": Case("glm_moe_dsa", None, SPARSE, quantile=0.5),
    "kimi-linear": Case("kimi_linear", None, KIMI, as_on_a_gpu="streams", caches_prefixes=False),
    "kimi-k3": Case(
        "kimi_k3",
        None,
        KIMI | QUANT | {"gate", "attention_residual"},
        options={"enable_prefix_caching": False},
        as_on_a_gpu="streams",
        caches_prefixes=False,
    ),
    "some-families-off": Case(
        *("deepseek_v3", None, {"activation", "rope", "route"}),
        options=UNCHUNKED,
        disable="norm, linear,mla,moe",
        caches_prefixes=False,
    ),
    "compiled": Case("qwen3", "fp8-block", DENSE - {"activation"} | QUANT, options=COMPILED),
    "compiled-w8a16": Case("qwen2", "w8a16-zeros", DENSE | {"packed_linear"}, options=COMPILED),
    "compiled-deepseek": Case("deepseek_v3", None, MLA - {"activation"} | QUANT, options=COMPILED),
    "compiled-with-blas": Case("qwen3", None, DENSE, options=COMPILED, as_on_a_gpu="portable"),
    "compiled-as-on-a-gpu": Case(
        *("qwen3", "fp8-block", DENSE - {"activation"} | QUANT),
        options=COMPILED | {"compilation_config": {"pass_config": WITHOUT_GPU_PASSES}},
        as_on_a_gpu="compiler",
    ),
    # With drafts, vLLM's prefix caching of states needs Triton.
    "qwen3.5-drafts": Case(
        "qwen3_5_text", None, DELTA, options=DRAFTS | {"enable_prefix_caching": False}, caches_prefixes=False
    ),
}
COMPARED = [name for name, case in CASES.items() if case.stock]
UPDATED = [(name, update) for name, case in CASES.items() for update in case.updates]

pytestmark = pytest.mark.skipif(
    ON_GPU, reason="these cases are for vLLM's CPU build; test_gpu.py has a GPU's"
)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with Runs(CASES, tmp_path_factory.mktemp("checkpoints"), process_each=False) as runs:
        yield runs


@pytest.mark.parametrize("name", CASES)
def test_it_is_about_as_near_to_fp32_as_transformers_is(engines, name):
    engines.assert_near_transformers(name)


@pytest.mark.parametrize("name", COMPARED)
def test_log_probabilities_match_the_run_without_the_plugin(engines, name):
    engines.assert_near_stock(name)


@pytest.mark.parametrize(("name", "update"), UPDATED)
def test_new_weights_give_the_results_of_a_fresh_start(engines, name, update):
    engines.assert_fresh_after(name, update)


@pytest.mark.parametrize("name", CASES)
def test_tenon_did_the_work(engines, name):
    case, result = CASES[name], engines.result(name)
    assert set(result["calls"]) == case.kernels
    assert (result["cached_tokens"] >= (len(PROMPTS) - 1) * BLOCK) == case.caches_prefixes
    left = {family for family, owner in table_rows(result["log"]) if owner == "vLLM"}
    assert left - {"fusion"} == set(case.disable.replace(",", " ").split())


def test_drafts_were_accepted(engines):
    assert engines.result("qwen3.5-drafts")["accepted_drafts"] > 0


def test_an_embedding_that_serves_as_the_head_is_taken(engines):
    calls = engines.result("gemma2")["calls"]
    assert calls["linear"] == 4 * calls["attention"] + calls["attention"] // LAYERS


def test_the_table_says_why_a_layer_stayed(engines):
    rows = table_rows(engines.result("some-families-off")["log"])
    assert rows["mla", "vLLM"] == (2, "turned off by VLLM_TENON_DISABLE")
    assert rows["fusion", "vLLM"] == (1, "the model is not compiled")
    assert rows["routing", "Tenon"] == (1, "route (sigmoid, in groups)")


@pytest.mark.parametrize("name", ["compiled", "compiled-as-on-a-gpu"])
def test_the_pass_folds_norms_and_activations_into_the_quantisers_and_rope(engines, name):
    eager, fused = engines.result("block-fp8")["calls"], engines.result(name)["calls"]
    layer_steps = eager["attention"]
    assert (eager.pop("activation"), eager["rope"]) == (layer_steps, 2 * layer_steps)
    assert fused == eager | {
        "norm": eager["norm"] - 4 * layer_steps,
        "quantize": 3 * layer_steps,
        "rope": layer_steps,
    }
    assert table_rows(engines.result(name)["log"])["fusion", "Tenon"] == (1, "FusionPass")


def test_an_mla_layer_with_a_shared_expert_makes_few_calls(engines):
    """Attention has three products, and one more at prefill. The dense MLP, router and head have four."""
    result = engines.result("compiled-deepseek")
    calls, steps = result["calls"], result["calls"]["moe"]
    assert calls["rope"] == calls["quantize"] == LAYERS * steps  # With the cache write; both latents' norms
    assert calls["norm"] == (2 * LAYERS + 1) * steps
    assert calls["linear"] <= (3 * LAYERS + 4) * steps + calls["attention"]
    assert table_rows(result["log"])["routing", "Tenon"][1].endswith("the shared expert runs with the routed")


def test_a_portable_card_sends_large_products_to_blas_and_says_so(engines):
    result = engines.result("compiled-with-blas")
    steps = result["calls"]["attention"] // LAYERS
    assert steps < result["calls"]["linear"] < steps * (4 * LAYERS + 1)  # The head always has few rows.
    assert table_rows(result["log"])["linear", "Tenon"][1] == "linear; the vendor's BLAS above 16 rows"
