"""A compiler that cannot build Tenon is refused before anything is compiled."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("compiler", "macro", "oldest"), [("g++", "__GNUC__", 12), ("clang++-22", "__clang_major__", 18)]
)
def test_the_release_before_the_oldest_is_refused(compiler, macro, oldest, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")

    def is_refused(version):
        """CMake reads a compiler's version from its macros."""
        options = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS=-w -U{macro} -D{macro}={version}"]
        command = ["cmake", "-S", ROOT, "-B", tmp_path / str(version), "-DTENON_GPU=none", *options]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode != 0 and "Tenon needs g++ 12 or clang 18" in done.stderr

    assert is_refused(oldest - 1)
    assert not is_refused(oldest)
