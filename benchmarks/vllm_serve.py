"""`vllm bench serve` against `vllm serve`, with Tenon's plugin on and off. Run it in vLLM's environment.

Both servers stay up and take turns under the same random prompts, so that they see the same machine. Options
that are not listed here go to `vllm serve`. Exits with 1 if Tenon's median throughput is below vLLM's own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_server import HOST, PRIVATE, VLLM, Server

LEAST_SPEED_UP = 1.0
COLUMNS = {
    "output_throughput": "output tokens/s",
    "median_ttft_ms": "first token, ms",
    "median_tpot_ms": "each later token, ms",
}


def bench(server: Server, settings: argparse.Namespace, seed: int) -> dict[str, float]:
    result = server.log.with_suffix(".json")
    command = [
        *(VLLM, "bench", "serve", f"--model={settings.model}", f"--host={HOST}", f"--port={server.port}"),
        *("--dataset-name=random", f"--seed={seed}", "--ignore-eos", "--temperature=0", "--num-warmups=1"),
        *(f"--random-input-len={settings.input_tokens}", f"--random-output-len={settings.output_tokens}"),
        *(f"--num-prompts={settings.requests}", f"--max-concurrency={settings.concurrency}"),
        *("--save-result", f"--result-dir={result.parent}", f"--result-filename={result.name}"),
    ]
    run = subprocess.run(command, env=os.environ | PRIVATE, capture_output=True, text=True, check=False)
    figures: dict[str, float] = {} if run.returncode else json.loads(result.read_text())
    if figures.get("completed") != settings.requests:
        raise RuntimeError(f"vllm bench serve did not complete every request:\n{run.stdout}{run.stderr}")
    return figures


def compare(
    settings: argparse.Namespace, options: list[str], logs: Path
) -> dict[str, list[dict[str, float]]]:
    options = [
        f"--max-model-len={settings.input_tokens + settings.output_tokens + 16}",
        f"--kv-cache-memory-bytes={settings.cache_mib << 20}",
        *options,
    ]
    with (
        Server(settings.model, *options, tenon=False, log=logs / "off.log") as off,
        Server(settings.model, *options, tenon=True, log=logs / "on.log") as on,
    ):
        off.wait()
        on.wait()
        if "back end:" not in on.log.read_text():
            raise RuntimeError("vLLM logged no table from the plugin: is Tenon installed in its environment?")
        runs: dict[str, list[dict[str, float]]] = {"vLLM": [], "Tenon": []}
        for seed in range(settings.rounds):  # New prompts each round, or the prefix cache would answer.
            for name, server in (("vLLM", off), ("Tenon", on)):
                runs[name].append(bench(server, settings, seed))
                print_row(f"{name} {seed + 1}", runs[name][-1])
    return runs


def print_row(name: str, figures: dict[str, float]) -> None:
    print(
        f"{name:14}" + "".join(f"{figures[key]:10.1f} {title}" for key, title in COLUMNS.items()), flush=True
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--input-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache-mib", type=int, default=512, help="the size of each server's KV cache")
    settings, options = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as logs:
        runs = compare(settings, options, Path(logs))
    medians = {
        name: {key: statistics.median(run[key] for run in rounds) for key in COLUMNS}
        for name, rounds in runs.items()
    }
    for name, figures in medians.items():
        print_row(f"{name} median", figures)
    speed_up = medians["Tenon"]["output_throughput"] / medians["vLLM"]["output_throughput"]
    print(f"Tenon's throughput is {speed_up:.2f}x vLLM's; the target is {LEAST_SPEED_UP:.1f}x.")
    return int(speed_up < LEAST_SPEED_UP)


if __name__ == "__main__":
    sys.exit(main())
