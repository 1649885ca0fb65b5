"""Fetches the Python of each supported engine: `python -m tests.vllm_releases.sources DIRECTORY`."""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PYTHON = Path(__file__).parents[2] / "python"
NAMED = os.environ.get("TENON_VLLM_SOURCES")  # Whoever names the sources wants a failure if they are absent.
SOURCES = Path(NAMED or PYTHON.parent / "build/vllm-sources")
SGLANG = "sglang-1.0.1"  # The folder of the release whose AITER calls the facade serves


def constant(name):
    """Read it from the plugin's _releases.py, which only an environment with vLLM can import."""
    for node in ast.parse((PYTHON / "tenon/vllm/_releases.py").read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return ast.literal_eval(node.value)
    raise LookupError(f"_releases.py has no {name}")


def is_complete(folder):
    return (folder / "complete").exists()


def fetch(requirement, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--python-version=3.12", *(f"--platform=manylinux_2_{n}_x86_64" for n in range(17, 50))]
    with tempfile.TemporaryDirectory(dir=folder) as download:
        subprocess.run([*command, "--dest", download, requirement], check=True)
        with zipfile.ZipFile(next(Path(download).glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])
    (folder / "complete").touch()


if __name__ == "__main__":
    wanted = {release: f"vllm=={release}" for release in constant("SUPPORTED")}
    for name, requirement in (wanted | {SGLANG: SGLANG.replace("-", "==")}).items():
        if not is_complete(place := Path(sys.argv[1], name)):
            print(f"Fetching the Python of {requirement}", flush=True)
            fetch(requirement, place)
