"""Runs conformance cases in another process, on another build of the gfx942 model."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tenon import _library

ROOT = Path(__file__).parents[2]
BUILD = _library.DIRECTORY.parent


def built_model(name):
    path = _library.DIRECTORY / f"libtenon_model_{name}.so"
    if not path.is_file():
        pytest.skip(f"{path.name} is not built; it needs TENON_TESTS=ON and GCC")
    return path


def _under_asan():
    """A command prefix that preloads ASan, and the C++ library whose exceptions it intercepts."""
    compiler = os.environ.get("CXX", "c++")
    libraries = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=1073741824",
        "TENON_GUARD_BYTES": "0",  # ASan's guards, which also catch reads, then touch each tensor.
    }
    # GCC 12's runtime cannot start under the wide address randomisation of newer kernels.
    may_fix_addresses = subprocess.run(["setarch", "-R", "true"], capture_output=True, check=False)
    prefix = ["setarch", "-R"] if may_fix_addresses.returncode == 0 else []
    return [*prefix, "env", *(f"{name}={value}" for name, value in settings.items())]


def run_cases(model, arguments, asan=False):
    """Return the exit status and the output. Paths in `arguments` are relative to tests/."""
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", "-p", "no:cacheprovider"]
    command += ["--backend=model_gfx942", f"--model=model_gfx942={model}", *shlex.split(arguments)]
    result = subprocess.run(
        [*(_under_asan() if asan else []), *command],
        cwd=ROOT / "tests",
        env=os.environ | {"TENON_LIBRARY_DIR": str(_library.DIRECTORY), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
        check=False,
    )
    return result.returncode, result.stdout
