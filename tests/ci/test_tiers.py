"""What .ci/run chooses to run, in a copy of the tree where `make` and the installers only log calls."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COPIED = ".ci .gitignore CMakeLists.txt Makefile cmake docs include pyproject.toml python src tests tools"
STUB = """#!/usr/bin/env bash
echo "${0##*/} $*: $CMAKE_FLAGS $PYTEST_FLAGS $VLLM_CPU_FLAGS" >>calls
[[ "${0##*/} $*" != "$FAILS" ]]
"""
VLLM = "make --assume-old=build test-vllm"
GPU_BUILDS = {"sm_90a", "cuda_compilers", "gfx950", "amd_compilers"}
PARTS = GPU_BUILDS | {"model_gfx950", "planted", "vllm_starts", "sanitize", "install"}


def run(tree, *arguments, fails=""):
    """Return the exit status, and the parts of the second tier that the calls took in."""
    (tree / "calls").write_text("")
    environment = {"PATH": f"{tree / 'bin'}:{os.environ['PATH']}", "FAILS": fails}
    status = subprocess.call(["bash", ".ci/run", *arguments], cwd=tree, env=environment)
    calls = dict(line.split(": ") for line in (tree / "calls").read_text().splitlines())
    if status:
        return status, None
    assert all("-DTENON_WERROR=ON" in flags for flags in calls.values())
    assert {"make lint", VLLM} <= set(calls)
    assert calls["make test"].startswith(calls["make test-setup"].strip())
    assert "=80" in calls["make cuda"] and "gfx942" in calls["make amd"]
    ran = {
        "sm_90a": "90a" in calls["make cuda"],
        "cuda_compilers": "make cuda-compilers" in calls,
        "gfx950": "gfx950" in calls["make amd"],
        "amd_compilers": "make amd-compilers" in calls,
        "model_gfx950": "gfx950" not in calls["make test"],
        "planted": "asan" not in calls["make test"] and "planted" not in calls["make test"],
        "vllm_starts": "--ignore" not in calls[VLLM],
        "sanitize": "make sanitize" in calls,
        "install": "check-wheel " in calls,
    }
    return status, {part for part in ran if ran[part]}


@pytest.fixture
def tree(tmp_path):
    """A tree that has passed once, with no record before that."""
    subprocess.check_call(["cp", "-r", *COPIED.split(), tmp_path], cwd=ROOT)
    (tmp_path / "bin").mkdir()
    for name in ("bin/make", "bin/ccache", "tools/require", ".ci/check-wheel"):
        (tmp_path / name).write_text(STUB)
        (tmp_path / name).chmod(0o755)
    (tmp_path / ".ci/passed").unlink()
    assert run(tmp_path) == (0, PARTS)
    return tmp_path


def test_an_unchanged_tree_runs_the_second_tier_only_under_full(tree):
    assert run(tree) == (0, set())
    assert run(tree, "--full") == (0, PARTS)
    assert run(tree, "--fast") == (2, None)


def test_a_part_runs_when_its_inputs_change(tree):
    for path, parts in {
        "docs/new.md": set(),
        "python/tenon/__pycache__/new.pyc": set(),
        "src/hopper/new.cu": {"sm_90a", "cuda_compilers"},
        "src/gpu/new.cu": GPU_BUILDS | {"model_gfx950", "planted"},
        "src/ops/new.h": PARTS,
        "python/tenon/new.py": PARTS - GPU_BUILDS,
        "python/tenon/vllm/__init__.py": {"vllm_starts", "install"},
        "tests/vllm/new.py": {"vllm_starts"},
        "tools/sanitize": {"sanitize"},
    }.items():
        (tree / path).parent.mkdir(exist_ok=True)
        (tree / path).write_text("changed")
        assert run(tree) == (0, parts), path
    (tree / "src/ops/new.h").rename(tree / "src/ops/renamed.h")
    assert run(tree) == (0, PARTS)


@pytest.mark.parametrize("step", ["make sanitize", "make cuda", VLLM])
def test_a_run_that_fails_records_nothing(tree, step):
    (tree / "src/ops/new.h").touch()
    assert run(tree, fails=step) == (1, None)
    assert run(tree) == (0, PARTS)


def test_an_input_that_has_moved_is_an_error(tree):
    shutil.rmtree(tree / "tools/amd_code")
    assert run(tree) == (1, None)
