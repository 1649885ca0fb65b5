"""Run a program, such as `vllm serve MODEL`, with Tenon as the `aiter` of all its Python processes."""

import argparse
import os
from pathlib import Path

# Each engine's use of AITER, less the default features that Tenon lacks.
ENGINE_SETTINGS = {
    "VLLM_ROCM_USE_AITER": "1",
    "VLLM_ROCM_USE_AITER_CUSTOM_AR": "0",
    "SGLANG_USE_AITER": "1",
    "SGLANG_USE_AITER_AR": "0",
    "SGLANG_USE_AITER_AG": "0",
    "SGLANG_DISABLE_AITER_GREEDY_SAMPLE": "1",
    "SGLANG_AITER_FP8_PREFILL_ATTN": "0",
}
_PATH = Path(__file__).parents[1] / "aiter" / "_path"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", help="the program to run")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its arguments")


def run(args: argparse.Namespace) -> int:
    path = os.pathsep.join(filter(None, [str(_PATH), os.environ.get("PYTHONPATH")]))
    environment = {**ENGINE_SETTINGS, **os.environ, "PYTHONPATH": path}
    try:
        os.execvpe(args.program, [args.program, *args.arguments], environment)
    except OSError as error:
        raise OSError(f"cannot run {args.program}: {error.strerror}") from None
