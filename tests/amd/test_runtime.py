"""The HIP runtime layer: the real library with no card, and its source on made-up cards."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tenon import _library

ROOT = Path(__file__).parents[2]
ROCM = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
BOTH = "gfx942 and gfx950"

REPORT = """
import ctypes, sys, torch, tenon
for runtime in sys.argv[1:]:
    ctypes.CDLL(runtime)
(hip,) = (backend for backend in tenon.backends() if backend.name == "hip")
print(hip.devices, hip.problem)
x = torch.ones(1, 8, dtype=torch.bfloat16)
try:
    with tenon.force(backend="hip"):
        tenon.linear(x, x)
except RuntimeError as error:
    print(error)
print(tenon.linear(x, x).item())
"""


@pytest.fixture
def real_library(tmp_path, hip_library):
    """A folder with the build's libraries and libtenon_hip.so."""
    for library in {*_library.DIRECTORY.glob("libtenon*.so"), hip_library}:
        (tmp_path / library.name).symlink_to(library)
    return tmp_path


def report(directory, *runtimes):
    environment = os.environ | {"TENON_LIBRARY_DIR": str(directory)}
    # The runtime that `make amd` fetches needs the C++ library beside it, and PyTorch loads an older one.
    needed = subprocess.check_output(["ldd", directory / "libtenon_hip.so"], text=True)
    runtime = Path(re.search(r"libamdhip64\S* => (\S+)", needed)[1])
    if (beside := runtime.with_name("libstdc++.so.6")).is_file():
        environment["LD_PRELOAD"] = str(beside)
    command = [sys.executable, "-c", REPORT, *runtimes]
    return subprocess.check_output(command, env=environment, text=True, timeout=300).splitlines()


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD driver")
def test_with_no_card_the_library_loads_and_says_so(real_library):
    problem = "HIP finds no AMD GPU; it needs access to /dev/kfd and /dev/dri"
    assert report(real_library) == [f"() {problem}", f"linear: no back end can run (hip: {problem})", "8.0"]


def test_a_second_hip_runtime_is_refused(real_library):
    other = real_library / "libamdhip64.so.1"
    shutil.copy(next(real_library.glob("libtenon_cpu_portable.so")), other)  # Any library will do.
    listed, _, on_cpu = report(real_library, other)
    assert re.fullmatch(r"\(\) this process has two HIP runtimes, .* and .*; build Tenon with .*", listed)
    assert str(other) in listed
    assert on_cpu == "8.0"


@pytest.fixture(scope="module")
def describe(tmp_path_factory):
    if not any((prefix / "include/hip/hip_runtime.h").is_file() for prefix in (ROCM, Path("/usr"))):
        pytest.skip("HIP's headers are not installed; `make amd` installs them")
    program = tmp_path_factory.mktemp("cards") / "fake_cards"
    includes = [f"-I{path}" for path in (ROOT / "include", ROOT / "src", ROCM / "include")]
    source = Path(__file__).with_name("fake_cards.cpp")
    subprocess.check_call(
        [os.environ.get("CXX", "c++"), "-std=c++20", *includes, source, "-ldl", "-o", program]
    )
    return lambda *words: subprocess.check_output([program, *map(str, words)], text=True).splitlines()


def test_cards_and_their_partitions(describe):
    cards = {
        ("gfx942:sramecc+:xnack-", 304): "304 units, 8 dies, 64 KiB, fnuz",
        ("gfx942:sramecc+:xnack+", 228): "228 units, 6 dies, 64 KiB, fnuz",
        ("gfx942", 152): "152 units, 4 dies, 64 KiB, fnuz",
        ("gfx942", 38): "38 units, 1 dies, 64 KiB, fnuz",
        ("gfx942", 20): "20 units, 1 dies, 64 KiB, fnuz",
        ("gfx950:sramecc+:xnack-", 256): "256 units, 8 dies, 160 KiB, ocp",
        ("gfx950", 64): "64 units, 2 dies, 160 KiB, ocp",
    }
    for card, expected in cards.items():
        assert describe(BOTH, *card) == [expected]


def test_cards_that_cannot_run(describe):
    other = "device 0 (card 0) is gfx90a, expected gfx942 or gfx950 (AMD Instinct MI300 or MI350 series)"
    assert describe(BOTH, "gfx90a:xnack-", 104) == [f"no back end: {other}"]
    assert describe(BOTH, "gfx90a", 104, "gfx950", 256) == [
        f"refused: {other}",
        "256 units, 8 dies, 160 KiB, ocp",
    ]
    assert describe("gfx942", "gfx950", 256) == [
        "no back end: device 0 (card 0) is gfx950, but this build has code only for gfx942; "
        "rebuild with gfx950 in TENON_HIP_ARCHITECTURES, on ROCm 7 or later"
    ]
