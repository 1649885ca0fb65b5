"""Conformance cases on other builds of the gfx942 model: with AddressSanitizer, and with a known bug.

Each bug is planted in a copy of a source file, and one object of the model is rebuilt. The same cases pass on
the model as it is, in tests/ops.
"""

import json
import os
import re
import shlex
import subprocess
from typing import NamedTuple

import pytest

from tenon import _library
from tests.support.process import run_pytest

BUILD = _library.DIRECTORY.parent


class Bug(NamedTuple):
    file: str
    old: str
    new: str
    kernel: str
    cases: str
    symptom: str
    model: str = "gfx942"


BUGS = {
    "transposed accumulator": Bug(
        "arch/amd/wave.h",
        "{y.word[w], y.word[w + 1]}, {x[0].word[w], x[0].word[w + 1]}",
        "{x[0].word[w], x[0].word[w + 1]}, {y.word[w], y.word[w + 1]}",
        "gemm/batched_linear.cu",
        "tests/ops/gemm/test_scaled_gemm.py -k batched",
        r"gpu\.batched_linear: out: ",
    ),
    "missing barrier": Bug(
        "gemm/linear_tiled.cu",
        "__syncthreads();",
        "",
        "gemm/linear_tiled.cu",
        "tests/ops/gemm/test_gemm.py --kernel linear_tiled",
        r"gpu\.linear_tiled: the order of blocks, waves or lanes changes out",
    ),
    "wrong DPP control": Bug(
        "arch/amd/wave.h",
        "kMirrorEight = 0x141",
        "kMirrorEight = 0x114",
        "norm/norm.cu",
        "tests/ops/norm",
        r"gpu\.norm: out: ",
    ),
    "store past the end": Bug(
        "quant/recode.cu",
        "problem.out[i] = problem.byte(i);",
        "problem.out[i + 1] = problem.out[i] = problem.byte(i);",
        "quant/recode.cu",
        "tests/ops/quant -k converts",
        r"AddressSanitizer: heap-buffer-overflow.*\nWRITE of size 1 .*\n(.*\n)?.*recode_kernel",
        model="asan",
    ),
}


def built_model(name):
    path = _library.DIRECTORY / f"libtenon_model_{name}.so"
    if not path.is_file():
        pytest.skip(f"{path.name} is not built; it needs TENON_TESTS=ON and GCC")
    return path


def under_asan():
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
    return run_pytest(
        *(
            "-x",
            "--capture=sys",
            "--backend=model_gfx942",
            f"--model=model_gfx942={model}",
            *arguments.split(),
        ),
        prefix=under_asan() if asan else (),
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        timeout=1200,
    )


def test_a_tenth_of_the_cases_under_asan():
    """It also sees stray reads, and accesses to shared memory."""
    files = "tests/ops tests/conformance/test_edge_cases.py tests/conformance/test_indices.py"
    status, output = run_cases(built_model("asan"), f"{files} --one-in 10", asan=True)
    assert status == 0, output
    assert int(re.search(r"(\d+) passed", output)[1]) >= 150


def replaced(words, option, value):
    place = words.index(option) + 1
    return [*words[:place], str(value), *words[place + 1 :]]


def plant(bug, folder):
    """Build the model with the build's own commands, and return its path."""
    built_model(bug.model)
    if not (BUILD / "build.ninja").is_file():
        pytest.skip(f"{BUILD} is not a Ninja build tree, so the model cannot be relinked")
    target = f"tenon_model_{bug.model}"
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    (entry,) = (
        e for e in entries if f"/{target}.dir/" in e["command"] and e["file"].endswith(f"/{bug.kernel}")
    )
    sources = BUILD / entry["file"].removesuffix(bug.kernel)

    text = (sources / bug.file).read_text()
    assert bug.old in text, f"{bug.file} has changed; plant the bug in another way"
    copy = folder / "gpu" / bug.file
    copy.parent.mkdir(parents=True)
    copy.write_text(text.replace(bug.old, bug.new, 1))

    compiler, *flags = shlex.split(entry["command"])
    original, planted, module = flags[flags.index("-o") + 1], folder / "planted.o", folder / "planted.so"
    flags = replaced(replaced(flags, "-o", planted), "-c", copy if bug.file == bug.kernel else entry["file"])
    subprocess.check_call([compiler, f"-I{folder}", *flags, "-Og", "-w"], cwd=BUILD)

    query = ["ninja", "-t", "commands", "-s", f"lib/lib{target}.so"]
    line = subprocess.check_output(query, cwd=BUILD, text=True)
    linker, *inputs = shlex.split(next(part for part in line.split("&&") if " -shared " in part))
    inputs = [word for word in replaced(inputs, "-o", module) if "--dependency-file" not in word]
    inputs.remove(original)
    subprocess.check_call([linker, planted, *inputs], cwd=BUILD)  # The first copy of an inline function wins.
    return module


@pytest.mark.parametrize("name", BUGS)
def test_the_suite_finds(name, tmp_path):
    bug = BUGS[name]
    status, output = run_cases(plant(bug, tmp_path), bug.cases, asan=bug.model == "asan")
    assert status == 1, output
    assert re.search(bug.symptom, output), output
