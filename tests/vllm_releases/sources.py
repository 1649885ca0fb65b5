"""Fetches the Python of each supported release: `python -m tests.vllm_releases.sources DIRECTORY`."""

import ast
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PYTHON = Path(__file__).parents[2] / "python"


def constant(name):
    """Read it from the plugin's _releases.py, which only an environment with vLLM can import."""
    for node in ast.parse((PYTHON / "tenon/vllm/_releases.py").read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return ast.literal_eval(node.value)
    raise LookupError(f"_releases.py has no {name}")


def is_complete(folder):
    return (folder / "complete").exists()


def fetch(version, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--python-version=3.12", *(f"--platform=manylinux_2_{n}_x86_64" for n in range(17, 50))]
    with tempfile.TemporaryDirectory(dir=folder) as download:
        subprocess.run([*command, "--dest", download, f"vllm=={version}"], check=True)
        with zipfile.ZipFile(next(Path(download).glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])
    (folder / "complete").touch()


if __name__ == "__main__":
    for release in constant("SUPPORTED"):
        if not is_complete(place := Path(sys.argv[1], release)):
            print(f"Fetching the Python of vLLM {release}", flush=True)
            fetch(release, place)
