#!/usr/bin/env python3
"""Build Tenon for this machine's card, run the conformance suite and the benchmark, and write one report.

It runs on this interpreter's own PyTorch, and installs nothing into its environment. If TENON_LIBRARY_DIR is
set, the libraries there are used and nothing is built. The exit status is 1 if any step fails.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import shlex
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
CORES = len(os.sched_getaffinity(0))
SUITE = [ROOT / "tests/ops", ROOT / "tests/conformance"]
# Modules and their packages. None of them depends on PyTorch.
PACKAGES = {
    "pytest": "pytest>=9",
    "xdist": "pytest-xdist>=3.6",
    "hypothesis": "hypothesis",
    "rich": "rich>=13",
    "numpy": "numpy",
}

# These run in processes of their own, because a broken driver can crash whatever touches it.
DESCRIBE_CARD = """
import json, torch
facts = {"PyTorch": torch.__version__}
facts["PyTorch's ROCm" if torch.version.hip else "PyTorch's CUDA"] = torch.version.hip or torch.version.cuda
if torch.cuda.is_available():
    card = torch.cuda.get_device_properties(0)
    facts["Card"] = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, 1 of {torch.cuda.device_count()}"
    facts["Architecture"] = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    facts["Back end"] = "hip" if torch.version.hip else "cuda"
print("\\n" + json.dumps(facts))
"""
LIST_AITER_TARGETS = """
from tenon.bench.targets import TARGETS
print("\\n" + " ".join(name for name, target in TARGETS.items() if target.aiter))
"""


class Result(NamedTuple):
    """A command's or a step's output, and how it failed: empty if it did not."""

    output: str
    problem: str = ""


class Runner:
    """Runs commands until the step's deadline, or until it is interrupted."""

    def __init__(self, timeout: float) -> None:
        self.python = sys.executable
        self.timeout, self.step_start, self._interrupted = timeout, time.monotonic(), False
        paths = [ROOT / "python", ROOT / "tools", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
            "PYTHONFAULTHANDLER": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "NO_COLOR": "1",
        }

    def interrupt(self, *_: object) -> None:
        self._interrupted = True

    def reason_to_stop(self) -> str:
        if self._interrupted:
            return "was interrupted"
        late = time.monotonic() > self.step_start + self.timeout
        return f"ran past the step's {self.timeout:g} s" if late else ""

    def run(self, *command: str | Path, grace: float = 0) -> Result:
        """A command that must stop gets Ctrl-C, and `grace` seconds to print its results."""
        if problem := self.reason_to_stop():
            return Result("", problem)
        with tempfile.TemporaryFile() as log:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                return Result("", f"could not start: {error}")
            while process.poll() is None and not (problem := self.reason_to_stop()):
                time.sleep(0.05)
            # Its children go too. A process that is stuck in the driver may never end.
            for number, seconds in ((signal.SIGINT, grace), (signal.SIGKILL, 5)):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(seconds)
            log.seek(0)
            output = log.read().decode(errors="replace")
        if not problem and (code := process.returncode):
            problem = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"
        return Result(output, problem)


def describe_system(runner: Runner, backend: str) -> dict[str, str]:
    def ask(*command: str | Path, mark: str = "") -> str:
        done = runner.run(*command)
        lines = (line.strip() for line in done.output.splitlines() if mark in line and not done.problem)
        return next(lines, "unknown")

    facts = {
        "Commit": ask("git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"),
        "Date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "System": f"{platform.platform()}, {CORES} cores",
        "Python": platform.python_version(),
    }
    if backend == "cuda":
        facts["Driver"] = ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        facts["CUDA toolkit"] = ask(os.environ.get("CUDACXX", "nvcc"), "--version", mark="release")
    elif backend == "hip":
        # A driver that is part of the kernel has no version of its own.
        facts["Driver"] = ask("cat", "/sys/module/amdgpu/version").replace("unknown", "the kernel's")
        facts["ROCm"] = ask("cat", Path(os.environ.get("ROCM_PATH") or "/opt/rocm", ".info/version"))
    names = set(importlib.metadata.packages_distributions().get("aiter", []))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    return facts | {"AITER": (versions or "of unknown version") if find_spec("aiter") else "not installed"}


def get_packages(runner: Runner, missing: list[str], folder: Path) -> Result:
    """Lay an environment over this one. PYTHONPATH would not do: some tests start Python with their own."""
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    ours = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    lines = (f"import site; site.addsitedir({path!r})\n" for path in ours)
    (packages / "underlying.pth").write_text("".join(lines))
    runner.python = str(folder / "bin/python")
    return runner.run(sys.executable, "-m", "pip", "install", "--target", packages, *missing)


def build(runner: Runner, folder: Path, backend: str, architecture: str) -> Result:
    options = [f"-DTENON_GPU={backend if backend in ('cuda', 'hip') else 'none'}"]
    if backend == "hip":
        options.append(f"-DTENON_HIP_ARCHITECTURES={architecture.partition(':')[0]}")
    options += shlex.split(os.environ.get("CMAKE_FLAGS", ""))
    for command in (
        ["tools/require", "build"],
        ["cmake", "-S", ".", "-B", str(folder), "-G", "Ninja", *options],
        ["cmake", "--build", str(folder), "--parallel", str(CORES)],
    ):
        if (done := runner.run(*command)).problem:
            return Result(done.output, f"`{shlex.join(command)}` {done.problem}")
    return Result(shlex.join(options))


def load(runner: Runner, backend: str) -> Result:
    done = runner.run(runner.python, "-m", "tenon", "info")
    runs = re.search(rf"(?m)^\s*{re.escape(backend)} +\S+ +\S+ +(default|available)\b", done.output)
    return done if done.problem or runs else Result(done.output, f"{backend} is not built, or cannot run")


def conformance(runner: Runner, backend: str, args: argparse.Namespace) -> Result:
    """xdist replaces a worker that crashes. faulthandler ends one that hangs, even while it holds the GIL."""
    done = runner.run(
        *(runner.python, "-m", "pytest", *args.tests, "-c", "pyproject.toml", f"--backend={backend}"),
        *("-p", "no:cacheprovider", "-p", "xdist.plugin", "-p", "validate_worker", "--tb=short"),
        *(f"--numprocesses={args.jobs}", "--max-worker-restart=100000", "--continue-on-collection-errors"),
        *("-o", f"faulthandler_timeout={args.test_timeout}", "-o", "faulthandler_exit_on_timeout=true"),
        grace=45,  # xdist waits 10 s for its workers before it kills them, and then waits again.
    )
    passed = re.search(r"(?m)^=+ .*\b\d+ passed", done.output)
    return done if done.problem or passed else Result(done.output, "no test passed")


def beside_aiter(runner: Runner, bench: list[str], chosen: list[str]) -> Result:
    """Each target has a process of its own, because AITER aborts on some shapes."""
    if (listed := runner.run(runner.python, "-c", LIST_AITER_TARGETS)).problem:
        return listed
    names = [name for name in listed.output.splitlines()[-1].split() if name in chosen or not chosen]
    runs = {name: runner.run(*bench, "--aiter", name) for name in names}
    problems = [f"{name} {done.problem}" for name, done in runs.items() if done.problem]
    return Result("\n".join(done.output for done in runs.values()), "; ".join(problems))


class Report:
    """The file is written again at every step, for the case that this process is killed."""

    def __init__(self, path: Path, facts: dict[str, str]) -> None:
        self.path, self.facts = path, facts
        self.steps: dict[str, tuple[Result, float]] = {}

    def passed(self) -> bool:
        return not any(result.problem for result, _ in self.steps.values())

    def record(self, step: str, result: Result, seconds: float = 0) -> None:
        self.steps[step] = result, seconds
        lines = [f"# Tenon validation: {'passed' if self.passed() else 'FAILED'}", ""]
        lines += [f"- {name}: {value}" for name, value in self.facts.items()]
        lines += ["", "| Step | Result | Seconds |", "|---|---|---|"]
        lines += [f"| {name} | {r.problem or 'ok'} | {took:.0f} |" for name, (r, took) in self.steps.items()]
        lines += [f"\n## {name}\n\n````\n{r.output.strip()}\n````" for name, (r, _) in self.steps.items()]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def run_steps(args: argparse.Namespace, runner: Runner, report: Report) -> None:
    def step(name: str, work: Callable[[], Result]) -> bool:
        print(f"{name}...", flush=True)
        report.record(name, Result("", "did not finish"))
        runner.step_start = time.monotonic()
        try:
            result = work()
        except Exception as error:
            result = Result("", f"validate.py raised {error!r}")
        report.record(name, result, time.monotonic() - runner.step_start)
        print(f"{name}: {result.problem or 'ok'}", flush=True)
        return not result.problem

    backend, folder = report.facts["Back end"], args.build.resolve()
    missing = [package for module, package in PACKAGES.items() if not find_spec(module)]
    if missing and not step("Packages", lambda: get_packages(runner, missing, folder / "packages")):
        return
    prebuilt = os.environ.get("TENON_LIBRARY_DIR")
    runner.environment["TENON_LIBRARY_DIR"] = os.path.abspath(prebuilt or folder / "lib")
    architecture = report.facts.get("Architecture", "")
    if not prebuilt and not step("Build", lambda: build(runner, folder, backend, architecture)):
        return
    if not step("Libraries", lambda: load(runner, backend)):
        return
    if args.only != "bench":
        step("Conformance", lambda: conformance(runner, backend, args))
    if args.only != "tests":
        device = "cpu" if backend.startswith("cpu") else "cuda"
        bench = [runner.python, "-m", "tenon", "bench", "--device", device]
        step("Benchmark", lambda: runner.run(*bench, *args.targets))
        if find_spec("aiter"):
            step("Beside AITER", lambda: beside_aiter(runner, bench, args.targets))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"is {text!r}, expected a positive whole number")
    return int(text)


def existing(text: str) -> Path:
    if not os.path.exists(text):
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--build", type=Path, default=ROOT / "build/validate", metavar="DIR", help="where to build")
    add("--report", type=Path, metavar="FILE", help="default: report.md in the build's folder")
    add("--backend", metavar="NAME", help="default: the card's; a CPU back end makes a dry run")
    add("--jobs", type=positive, default=min(max(CORES // 2, 1), 8), metavar="N", help="tests at once")
    add("--timeout", type=positive, default=3600, metavar="SECONDS", help="for each step (default 3600)")
    add("--test-timeout", type=positive, default=600, metavar="SECONDS", help="for each test (default 600)")
    add("--only", choices=("tests", "bench"), help="leave the other out")
    add("--tests", type=existing, nargs="+", default=SUITE, metavar="PATH", help="files or folders")
    add("--targets", nargs="+", default=[], metavar="NAME", help="those of `tenon bench` (default: all)")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    runner = Runner(args.timeout)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, runner.interrupt)
    if not find_spec("torch"):
        sys.exit(f"validate: {sys.executable} has no PyTorch; use the Python that has your card's")
    card = runner.run(runner.python, "-c", DESCRIBE_CARD)
    described = (line for line in card.output.splitlines() if line.startswith('{"PyTorch"'))
    facts = json.loads(next(described, "{}")) | ({"Back end": args.backend} if args.backend else {})
    if not card.problem and "Back end" not in facts:
        sys.exit(f"validate: no card found; PyTorch {facts['PyTorch']} of {sys.executable} sees no GPU")

    facts |= describe_system(runner, facts.get("Back end", ""))
    report = Report(args.report or args.build / "report.md", facts)
    try:
        if card.problem:
            report.record("PyTorch", card)
        else:
            run_steps(args, runner, report)
    except OSError as error:
        sys.exit(f"validate: the report cannot be written: {error}")
    print(f"{'Passed' if report.passed() else 'FAILED'}. The report is {report.path}")
    return 0 if report.passed() else 1


if __name__ == "__main__":
    sys.exit(main())
