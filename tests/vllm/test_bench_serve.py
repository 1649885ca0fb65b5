"""`tenon bench serve` on the installed vLLM."""

import json
import os
import subprocess
import sys

from tenon.bench.serve import results

CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 512,
    "max_position_embeddings": 128,
}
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
