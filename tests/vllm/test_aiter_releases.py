"""Runs aiter_*paths.py on the Python of vLLM's newer releases, which is all that their AITER code needs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.vllm_releases.sources import SOURCES, is_complete


@pytest.mark.parametrize("version", ["0.35.0", "0.36.0"])
def test_the_default_paths(version):
    if not is_complete(SOURCES / version):
        pytest.skip("vLLM's sources are not here: `make test-vllm-releases` fetches them")
    path = os.pathsep.join(filter(None, [str((SOURCES / version).resolve()), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", *sorted(Path(__file__).parent.glob("aiter_*paths.py"))]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
