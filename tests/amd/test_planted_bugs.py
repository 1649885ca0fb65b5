"""The suite fails on a kernel with a known bug. Each is planted in a copy of a source file, and one object of
the gfx942 model is rebuilt. The same cases pass on the model as it is, in tests/ops.
"""

import json
import re
import shlex
import subprocess
from typing import NamedTuple

import pytest

from tests.amd.suite import BUILD, built_model, run_cases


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
        "ops/gemm/test_scaled_gemm.py -k batched",
        r"gpu\.batched_linear: out: ",
    ),
    "missing barrier": Bug(
        "gemm/linear_tiled.cu",
        "__syncthreads();",
        "",
        "gemm/linear_tiled.cu",
        "ops/gemm/test_gemm.py --kernel linear_tiled",
        r"gpu\.linear_tiled: the order of blocks, waves or lanes changes out",
    ),
    "wrong DPP control": Bug(
        "arch/amd/wave.h",
        "kMirrorEight = 0x141",
        "kMirrorEight = 0x114",
        "norm/norm.cu",
        "ops/norm",
        r"gpu\.norm: out: ",
    ),
    "store past the end": Bug(
        "quant/recode.cu",
        "problem.out[i] = problem.byte(i);",
        "problem.out[i + 1] = problem.out[i] = problem.byte(i);",
        "quant/recode.cu",
        "ops/quant -k converts",
        r"AddressSanitizer: heap-buffer-overflow.*\nWRITE of size 1 .*\n(.*\n)?.*recode_kernel",
        model="asan",
    ),
}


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
