"""These tests need vLLM, which has an environment of its own: `make test-vllm` makes it and runs them."""

import importlib.util
import os

from benchmarks.vllm_server import PRIVATE

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ.update(PRIVATE)
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # Several engines share the cores.
