"""`tenon bench serve` on the installed vLLM."""

import json
import os
import subprocess
import sys

import pytest
from vllm import ModelRegistry
from vllm.transformers_utils.config import get_config

from tenon._testing.models import DeltaHeads, Heads, Model, Moe
from tenon.bench.serve import results
from tenon.bench.serve.builtin import BUILT_IN

TINY = Model(
    *("tiny", 128, Heads(2, 1, 64, 64)),
    moe=Moe(4, 4, 128, 64, shared=1),
    layers=4,
    vocabulary=512,
    delta=DeltaHeads(1, 2),
)
CONFIG = BUILT_IN["qwen3.5-tp8"].config | TINY.config() | {"max_position_embeddings": 128}
OPTIONS = "--batches 2 --steps 4 --requests 4 --rounds 1 --disable rope --engine enforce_eager=true --census"


def test_a_config_alone_is_compared_with_the_plugin_off_and_on(tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(CONFIG))
    command = [sys.executable, "-m", "tenon", "bench", "serve", str(tmp_path / "tiny.json"), *OPTIONS.split()]
    done = subprocess.run(
        [*command, "--json", tmp_path / "out.json", "--logs", tmp_path],
        env=os.environ | {"OMP_NUM_THREADS": "1", "TORCH_COMPILE_DISABLE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr

    [model] = results.load(tmp_path / "out.json").models
    assert model.complete and model.plugin_table.splitlines()[0] in done.stdout
    assert [list(cell.seconds) for cell in model.cells] == [["stock", "tenon"]] * 3
    for engine in model.engines.values():
        assert 0 < engine.weight_bytes < engine.peak_bytes and engine.cache_tokens >= 128
    for step in ("prefill", "decode"):
        assert 0 < model.logprobs[step].mean < 0.02 and model.logprobs[step].same_top_token > 0.8
    kernels = {side: {kernel.name for kernel in census} for side, census in model.cells[0].census.items()}
    assert kernels["tenon"] - kernels["stock"]
    assert not kernels["tenon"] & {"tenon::rope", "gpu.rope"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_vllm_reads_each_built_in_config(name, tmp_path):
    fields = BUILT_IN[name].config
    (tmp_path / "config.json").write_text(json.dumps(fields))
    config = get_config(tmp_path, trust_remote_code=False)
    assert set(config.architectures) <= set(ModelRegistry.get_supported_archs())
    sizes = {key: size for key, size in fields.items() if type(size) is int}
    assert {key: getattr(config, key) for key in sizes} == sizes
