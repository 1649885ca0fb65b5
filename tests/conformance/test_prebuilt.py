"""Nothing is compiled, locked or written at run time, and the binary is not tied to one PyTorch."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tenon
from tenon import _library
from tests.support.samples import SAMPLES

# Checks every operator on the back end that its argument names, and prints their names.
WORKER = """
import sys
from tests.support import samples, targets
target = targets.Target(sys.argv[1])
for name, build in samples.SAMPLES.items():
    target.check(build(target.fp8_type))
    print(name, flush=True)
"""


@pytest.mark.once_per_device
@pytest.mark.large_on_gpu
def test_eight_processes_with_no_compiler_and_a_read_only_home(target, tmp_path):
    """One is killed midway, and the others must not notice."""
    home = tmp_path
    home.chmod(0o555)
    roots = [Path(tenon.__file__).parents[1], Path(__file__).parents[2]]
    environment = os.environ | {
        "PATH": str(home),  # No compiler
        "HOME": str(home),
        "TMPDIR": str(home),
        "XDG_CACHE_HOME": str(home),
        "PYTHONPATH": os.pathsep.join(map(str, roots)),
        "TENON_LIBRARY_DIR": str(_library.DIRECTORY),
        "OMP_NUM_THREADS": "1",
        "CUDA_CACHE_DISABLE": "1",  # The driver makes its cache folder whether or not it compiles.
    }
    command = [sys.executable, "-c", WORKER, target.name]
    with contextlib.ExitStack() as stack:
        workers = []
        for _ in range(8):
            worker = subprocess.Popen(command, env=environment, cwd=home, stdout=subprocess.PIPE, text=True)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        victim, *survivors = workers
        assert victim.stdout.readline().strip() == next(iter(SAMPLES))
        victim.kill()
        for worker in survivors:
            output, _ = worker.communicate(timeout=600)
            assert (worker.returncode, output.split()) == (0, list(SAMPLES))
    assert list(home.iterdir()) == []  # The superuser can write to a read-only folder.


def test_no_library_uses_the_cpp_abi_of_pytorch_or_python():
    libraries = list(_library.DIRECTORY.glob("libtenon*.so"))
    assert libraries
    for library in libraries:
        image = library.read_bytes()
        for mark in (b"_ZN3c10", b"_ZNK3c10", b"_ZN2at", b"_ZN5torch", b"PyObject_", b"libpython"):
            assert mark not in image, f"{library.name} mentions {mark}"
