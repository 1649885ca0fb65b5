"""Runs refusals.py in a child process, which must neither crash nor hang."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.once_per_device
def test_invalid_calls_are_refused(target, request):
    tests = Path(__file__).with_name("refusals.py")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        tests,
        "--backend",
        target.name,
    ]
    patience = 120 + int(os.environ.get("TENON_CASES", "0")) / 4
    child = subprocess.run(
        command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=patience, check=False
    )
    if child.returncode != 0:
        pytest.fail(f"exit status {child.returncode}\n{child.stdout}{child.stderr}", pytrace=False)
