"""What CMake makes of a ROCm. A script stands in for its compiler, and nothing is built."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not (shutil.which("cmake") and shutil.which("ninja")) or Path("/dev/nvidiactl").exists(),
    reason="this needs CMake and Ninja, and a machine where they would not look for CUDA",
)


def configure(folder, unknown_target, *options):
    """Return the exit status, the messages, and the targets of the HIP objects."""
    rocm = folder / "rocm"
    for name in ("include/hip/hip_runtime.h", "lib/libamdhip64.so", "llvm/bin/clang++"):
        (rocm / name).parent.mkdir(parents=True, exist_ok=True)
        (rocm / name).touch(0o755)
    (rocm / "llvm/bin/clang++").write_text(
        f'#!/bin/sh\ncase "$*" in *={unknown_target}*) echo "error: unknown target" >&2; exit 1;; esac\n'
    )
    result = subprocess.run(
        ["cmake", "-S", Path(__file__).parents[2], "-B", folder / "build", "-G", "Ninja", *options],
        env=os.environ | {"ROCM_PATH": str(rocm)},
        capture_output=True,
        text=True,
        check=False,
    )
    rules = (folder / "build/build.ninja").read_text() if result.returncode == 0 else ""
    assert result.returncode != 0 or f"--rocm-path={rocm}" in rules
    return result.returncode, " ".join(result.stderr.split()), set(re.findall(r"--offload-arch=(\w+)", rules))


def test_the_targets_follow_the_compiler(tmp_path):
    assert configure(tmp_path, "none") == (0, "", {"gfx942", "gfx950"})

    status, messages, targets = configure(tmp_path, "gfx950")
    assert (status, targets) == (0, {"gfx942"})
    assert "Building for gfx942 alone" in messages
    assert re.search(r'TENON_HIP_TARGETS=\\"gfx942\\"', (tmp_path / "build/build.ninja").read_text())

    for unknown, named, message in [
        ("gfx942", "auto", "cannot compile for gfx942"),
        ("gfx950", "gfx950", "cannot compile for gfx950"),
        ("none", "gfx90a", "names 'gfx90a', expected auto, gfx942 or gfx950"),
    ]:
        status, messages, _ = configure(tmp_path, unknown, f"-DTENON_HIP_ARCHITECTURES={named}")
        assert status != 0
        assert message in messages
