"""Small seeded checkpoints in vLLM's engine: eight requests at once, chunked, and sharing a prefix.

Each is judged against transformers. Stock vLLM runs only some of them on every x86 CPU, and those are judged
against its run too.
"""

import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.transformers.models import LAYERS
from tests.vllm.checkpoints import write
from tests.vllm.prompts import PROMPTS, largest_error, log_probabilities
from tests.vllm.serving import BLOCK, table_rows

DENSE = {"norm", "linear", "rope", "attention", "activation"}
SPARSE = DENSE - {"activation"} | {"route", "moe"}
LATENT = DENSE | SPARSE | {"mla", "mla_prepare"}
QUANT = {"quantize"}
UNCHUNKED = {"max_num_batched_tokens": 256}
COMPILED = {"enforce_eager": False}
WITHOUT_GPU_PASSES = {"fuse_norm_quant": False, "fuse_act_quant": False}


@dataclasses.dataclass
class Case:
    """`kernels` are those that must run. Stock vLLM's rows must be within `stock`, if that is given.

    `slack` allows for a rounding that transformers does not do.
    """

    kind: str
    scheme: str | None
    kernels: set
    stock: float | None = None
    slack: float = 0.0
    options: dict = dataclasses.field(default_factory=dict)
    disable: str = ""
    as_on_a_gpu: str = ""
    caches_prefixes: bool = True


CASES = {
    "gemma2": Case("gemma2", None, DENSE, stock=0.04),
    "int8": Case("qwen2", "int8", DENSE | QUANT, stock=0.25),
    "fp8": Case("qwen2", "fp8", DENSE | QUANT, stock=0.2),
    "block-fp8": Case("qwen3", "fp8-block", DENSE | QUANT),
    "fp8-cache": Case("gemma2", None, DENSE, slack=0.1, options={"kv_cache_dtype": "fp8"}),
    "qwen3-moe": Case("qwen3_moe", None, SPARSE, stock=0.04),
    "qwen3-moe-fp8": Case("qwen3_moe", "fp8", SPARSE | QUANT),
    "qwen3-moe-static-fp8": Case("qwen3_moe", "fp8-tensor", SPARSE | QUANT),
    "qwen3-moe-static-fnuz": Case("qwen3_moe", "fp8-tensor", SPARSE | QUANT, as_on_a_gpu="fnuz"),
    "qwen3-moe-mxfp4": Case("qwen3_moe", "mxfp4", SPARSE),
    "gpt-oss-mxfp4": Case("gpt_oss", "mxfp4", SPARSE),
    "deepseek-v3": Case("deepseek_v3", None, LATENT, stock=0.06),
    "deepseek-v3-block-fp8": Case("deepseek_v3", "fp8-block", LATENT | QUANT),
    "deepseek-v3-static-fp8": Case("deepseek_v3", "fp8-tensor", LATENT | QUANT),
    "deepseek-v2-int8": Case("deepseek_v2", "int8", LATENT | QUANT),
    # vLLM makes the query fp8 too, and the result must then be fp16, which is not Tenon's default.
    "deepseek-v3-fp8-cache": Case(
        *("deepseek_v3", None, LATENT),
        slack=0.12,
        options={"kv_cache_dtype": "fp8", "dtype": "float16", **UNCHUNKED},
        caches_prefixes=False,
    ),
    "some-families-off": Case(
        *("deepseek_v3", None, {"activation", "rope", "route"}),
        options=UNCHUNKED,
        disable="norm, linear,mla,moe",
        caches_prefixes=False,
    ),
    "compiled": Case("qwen3", "fp8-block", DENSE - {"activation"} | QUANT, options=COMPILED),
    "compiled-deepseek": Case("deepseek_v3", None, LATENT, options=COMPILED),
    "compiled-as-on-a-gpu": Case(
        *("qwen3", "fp8-block", DENSE - {"activation"} | QUANT),
        options=COMPILED | {"compilation_config": {"pass_config": WITHOUT_GPU_PASSES}},
        as_on_a_gpu="compiler",
    ),
}
COMPARED = {name: case for name, case in CASES.items() if case.stock}


class Engines:
    """Runs the cases in two processes at once, one with the plugin on and one with it off."""

    def __init__(self, folder):
        self._folder = folder
        checkpoints = {(case.kind, case.scheme) for case in CASES.values()}
        self._models = {key: write(self._checkpoint(*key), *key) for key in checkpoints}
        self._processes = {True: self._start(True, CASES), False: self._start(False, COMPARED)}

    def _checkpoint(self, kind, scheme):
        return self._folder / f"{kind}-{scheme}"

    def _start(self, tenon, cases):
        jobs = {
            str(self._folder / f"{name}.{tenon}.json"): {
                "model": str(self._checkpoint(case.kind, case.scheme)),
                **{field: getattr(case, field) for field in ("options", "disable", "as_on_a_gpu")},
            }
            for name, case in cases.items()
        }
        path = self._folder / f"jobs.{tenon}.json"
        path.write_text(json.dumps(jobs))
        variables = {
            "VLLM_USE_TENON": str(int(tenon)),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_DISABLE_COMPILE_CACHE": "1",
            "OMP_NUM_THREADS": "1",
        }
        with path.with_suffix(".log").open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "tests.vllm.engines", path],
                cwd=Path(__file__).parents[2],
                env=os.environ | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def result(self, name, tenon=True):
        assert self._processes[tenon].wait(1200) == 0, (self._folder / f"jobs.{tenon}.log").read_text()[
            -4000:
        ]
        result = json.loads((self._folder / f"{name}.{tenon}.json").read_text())
        assert "error" not in result, result["error"]
        return result

    @functools.cached_property
    def expected(self):
        """transformers' rows for each checkpoint, in bf16 and in fp32."""
        return {key: (log_probabilities(m), log_probabilities(m.float())) for key, m in self._models.items()}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    engines = Engines(tmp_path_factory.mktemp("checkpoints"))
    yield engines
    engines.close()


@pytest.mark.parametrize("name", CASES)
def test_it_is_about_as_near_to_fp32_as_transformers_is(engines, name):
    rounded, exact = engines.expected[CASES[name].kind, CASES[name].scheme]
    error, allowed = (largest_error(rows, exact) for rows in (engines.result(name)["rows"], rounded))
    print(f"{name}: {error:.3f}, and transformers {allowed:.3f}")
    assert allowed < 0.2, "the model is too chaotic to judge by"
    assert error < 2 * allowed + CASES[name].slack


@pytest.mark.parametrize("name", COMPARED)
def test_log_probabilities_match_the_run_without_the_plugin(engines, name):
    ours, stock = engines.result(name), engines.result(name, tenon=False)
    assert stock["calls"] == {}
    assert largest_error(ours["rows"], stock["rows"]) < CASES[name].stock


@pytest.mark.parametrize("name", CASES)
def test_tenon_did_the_work(engines, name):
    case, result = CASES[name], engines.result(name)
    assert set(result["calls"]) == case.kernels
    assert (result["cached_tokens"] >= (len(PROMPTS) - 1) * BLOCK) == case.caches_prefixes
    left = {family for family, owner in table_rows(result["log"]) if owner == "vLLM"}
    assert left - {"fusion"} == set(case.disable.replace(",", " ").split())


def test_an_embedding_that_serves_as_the_head_is_taken(engines):
    calls = engines.result("gemma2")["calls"]
    assert calls["linear"] == 4 * calls["attention"] + calls["attention"] // LAYERS


def test_the_table_says_why_a_layer_stayed(engines):
    rows = table_rows(engines.result("some-families-off")["log"])
    assert rows["mla", "vLLM"] == (2, "turned off by VLLM_TENON_DISABLE")
    assert rows["fusion", "vLLM"] == (1, "the model is not compiled")
    assert rows["routing", "Tenon"] == (1, "route (sigmoid, in groups)")


@pytest.mark.parametrize("name", ["compiled", "compiled-as-on-a-gpu"])
def test_the_pass_folds_norms_and_activations_into_the_quantisers(engines, name):
    eager, fused = engines.result("block-fp8")["calls"], engines.result(name)["calls"]
    layer_steps = eager["attention"]
    assert eager["activation"] == layer_steps
    del eager["activation"]
    assert fused == eager | {"norm": eager["norm"] - 2 * layer_steps}
    assert table_rows(engines.result(name)["log"])["fusion", "Tenon"] == (1, "FusionPass")
