"""Runs vLLM's engine on one checkpoint after another, in one process: its imports take longer than a run.

Usage: python -m tests.vllm.engines JOBS. That JSON file maps the path of each result to its job.
"""

import contextlib
import importlib
import io
import json
import logging
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.config import CompilationMode
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform
from vllm.v1.attention.selector import _cached_get_attn_backend

from tenon._control import count_calls
from tenon.bench.serve.seeding import seed
from tests.vllm.prompts import FORCED, NEW_TOKENS, PROMPTS, VOCAB
from tests.vllm.serving import BLOCK, CHUNK, ON_GPU
from tests.vllm.updates import UPDATES, addresses

OPTIONS = {
    "skip_tokenizer_init": True,
    "kv_cache_memory_bytes": 32 << 20,
    "max_model_len": 256,
    "max_num_seqs": len(PROMPTS),
    "max_num_batched_tokens": CHUNK,
    "block_size": BLOCK,
    "enable_prefix_caching": True,
    "max_logprobs": VOCAB,
    "disable_log_stats": False,
    **({"gpu_memory_utilization": 0.02} if ON_GPU else {"enforce_eager": True}),
}


def generate(model, options, updates=()):
    """Answer the requests at the start, and again after each of the named updates."""
    # vLLM would start a process to look at a class that it has not imported.
    [architecture] = json.loads((Path(model) / "config.json").read_text())["architectures"]
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())

    with count_calls() as at_start:
        engine = LLM(model, **OPTIONS | options)
    try:
        with count_calls() as calls:
            result = ask(engine)
        result["calls"], result["at_start"] = by_kernel(calls), by_kernel(at_start)
        accepted = [m.value for m in engine.get_metrics() if m.name == "vllm:spec_decode_num_accepted_tokens"]
        result["accepted_drafts"] = sum(accepted)
        result["after"] = {name: ask_after(name, engine) for name in updates}
    finally:
        engine.llm_engine.engine_core.shutdown()
    return result


def by_kernel(calls):
    return {kernel.partition(".")[2]: count for kernel, (count, _) in calls.items()}


def ask(engine):
    sampling = [
        SamplingParams(
            temperature=0, max_tokens=NEW_TOKENS, logprobs=VOCAB, allowed_token_ids=[token], detokenize=False
        )
        for token in FORCED
    ]
    answers = engine.generate([{"prompt_token_ids": ids} for ids in PROMPTS], sampling, use_tqdm=False)
    steps = [step for answer in answers for step in answer.outputs[0].logprobs]
    return {
        "rows": [[step[token].logprob for token in range(VOCAB)] for step in steps],
        "cached_tokens": sum(answer.num_cached_tokens for answer in answers),
    }


def ask_after(update, engine):
    """Also name the tensors that have moved, which a captured graph would go on reading where they were."""
    [before] = engine.apply_model(addresses)
    UPDATES[update](engine)
    [after] = engine.apply_model(addresses)
    engine.reset_prefix_cache()
    return ask(engine) | {"moved": sorted(name for name in before if after.get(name) != before[name])}


@contextlib.contextmanager
def fnuz_platform():
    """Have vLLM convert fp8 as it does for an AMD MI300. Tenon's CPU kernels take either flavour."""
    with mock.patch.multiple(
        type(current_platform),
        is_fp8_fnuz=classmethod(lambda cls: True),
        fp8_dtype=classmethod(lambda cls: torch.float8_e4m3fnuz),
    ):
        yield


@contextlib.contextmanager
def gpu_compiler():
    """Keep the compiler that vLLM uses on a GPU, with its pass manager. On a CPU it picks a simpler one."""
    update = current_platform.check_and_update_config

    def update_all_but_the_mode(config):
        update(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.compile_sizes = []

    with (
        mock.patch.object(current_platform, "check_and_update_config", update_all_but_the_mode),
        # This pass names operators of vLLM's that only a GPU build has.
        mock.patch("vllm.compilation.passes.pass_manager.FixFunctionalizationPass.__call__"),
    ):
        yield


def portable_card():
    return mock.patch("tenon.vllm._card.Card.is_portable", True)


@contextlib.contextmanager
def one_stream():
    """Let Kimi's constructors run, which make CUDA streams and events. With none, its layers take turns."""
    importlib.import_module("vllm.models.kimi_k3")  # Its annotations need the real classes.
    with (
        mock.patch.multiple("torch.cuda", Stream=lambda: None, Event=lambda: None),
        mock.patch("vllm.envs.VLLM_KIMI_K3_GEMM_AR", False),
    ):
        yield


AS_ON_A_GPU = {
    "fnuz": fnuz_platform,
    "compiler": gpu_compiler,
    "portable": portable_card,
    "streams": one_stream,
}


def load_seeded(loader, model, model_config):
    seed(model, model_config.hf_text_config)


def run(job):
    log = io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, VLLM_TENON_DISABLE=job["disable"]))
        stack.enter_context(
            mock.patch.object(logging.getLogger("vllm.tenon"), "handlers", [logging.StreamHandler(log)])
        )
        if job["as_on_a_gpu"]:
            stack.enter_context(AS_ON_A_GPU[job["as_on_a_gpu"]]())
        stack.enter_context(mock.patch.object(DummyModelLoader, "load_weights", load_seeded))
        stack.callback(_cached_get_attn_backend.cache_clear)
        stack.callback(cleanup_dist_env_and_memory)
        return generate(job["model"], job["options"], job["updates"]) | {"log": log.getvalue()}


if __name__ == "__main__":
    mock.patch("gc.collect").start()  # vLLM's collections would take most of the time.
    # On a CPU this searches every module, and trips over Kimi's, which a server imports only afterwards.
    current_platform.register_triton_kernel_overrides()
    mock.patch.object(type(current_platform), "register_triton_kernel_overrides").start()
    for path, job in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            result = run(job)
        except Exception:
            result = {"error": traceback.format_exc()}
        Path(path).write_text(json.dumps(result))
