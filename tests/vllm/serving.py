"""Starts `vllm serve` for a test, sends it concurrent requests, and reads what it did."""

import dataclasses
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch

from tests.vllm.server import Server

# vLLM's CPU build says so in its version.
ON_GPU = torch.cuda.is_available() and "cpu" not in version("vllm")
CHUNK = 64  # Tokens in a step: every prompt of the tests is longer.
BLOCK = 32
_OPTIONS = [
    "--gpu-memory-utilization=0.02" if ON_GPU else "--enforce-eager",
    *("--kv-cache-memory-bytes=128000000", "--max-model-len=256", "--max-num-seqs=8"),
    *("--enable-chunked-prefill", f"--max-num-batched-tokens={CHUNK}"),
    *("--enable-prefix-caching", f"--block-size={BLOCK}"),
    "--worker-extension-cls=tests.vllm.census.Census",
]


def start(model, *options, tenon, log):
    variables = {
        "VLLM_SERVER_DEV_MODE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", ".")]),
    }
    if not ON_GPU:  # A single rank then needs no worker process, and the sampler no C++ compiler.
        variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCH_COMPILE_DISABLE": "1"}
    return Server(model, *_OPTIONS, *options, tenon=tenon, log=log, **variables)


@dataclasses.dataclass
class Run:
    """`calls` has the kernels' counts for each worker."""

    answers: list
    calls: list
    metrics: str
    log: str

    def metric(self, name):
        return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", self.metrics, re.MULTILINE)[1])


def ask_together(server, path, bodies):
    def post(path, body):
        return json.loads(server.request(path, body))

    server.wait()
    post("/collective_rpc", {"method": "start_census"})
    with ThreadPoolExecutor(len(bodies)) as pool:
        answers = list(pool.map(lambda body: post(path, body), bodies))
    calls = post("/collective_rpc", {"method": "end_census"})["results"]
    return Run(answers, calls, server.request("/metrics"), server.log.read_text())


def table_rows(log):
    """Return the start-up table as {(family, who runs it): (count, detail)}."""
    rows = re.findall(r"(\w+) {2,}(Tenon|vLLM|either) {2,}(\d+|-) {2,}(.+?) {2,}\S", log)
    return {
        (family, owner): (0 if count == "-" else int(count), detail) for family, owner, count, detail in rows
    }
