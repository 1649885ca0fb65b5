#!/usr/bin/env python3
"""Build Tenon for this machine's card, run the conformance suite and the benchmark, and write one report.

It runs on this interpreter's own PyTorch, and installs nothing into its environment. If TENON_LIBRARY_DIR is
set, the libraries there are used and nothing is built. The exit status is 1 if any step fails.
"""

import argparse
import collections
import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import platform
import shlex
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import venv
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
CORES = len(os.sched_getaffinity(0))
PACKAGES = {"pytest": "pytest>=9", "rich": "rich>=13", "numpy": "numpy"}  # None of them depends on PyTorch.
STATES = "passed", "failed", "skipped", "not run"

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


class Finished(NamedTuple):
    """A command's output, and how it failed: empty if it did not."""

    output: str
    problem: str
    status: int | None = None

    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2]


class Section(NamedTuple):
    """A step's part of the report."""

    passed: bool
    summary: str
    body: str = ""


@dataclasses.dataclass
class Report:
    path: Path
    facts: dict[str, str]
    sections: dict[str, tuple[Section, float]] = dataclasses.field(default_factory=dict)

    def passed(self) -> bool:
        return all(section.passed for section, _ in self.sections.values())

    def write(self) -> None:
        lines = [f"# Tenon validation: {'passed' if self.passed() else 'FAILED'}", ""]
        lines += [f"- {name}: {value}" for name, value in self.facts.items()]
        lines += ["", "| Step | Result | Seconds | Summary |", "|---|---|---|---|"]
        for name, (section, seconds) in self.sections.items():
            lines.append(
                f"| {name} | {'ok' if section.passed else 'FAILED'} | {seconds:.0f} | {section.summary} |"
            )
        for name, (section, _) in self.sections.items():
            if section.body:
                lines += ["", f"## {name}", "", section.body]
        self.path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def block(text: str, most_lines: int | None = None) -> str:
    """Return text as a Markdown block. Of a long one, the start and the end are kept."""
    lines = [line.rstrip() for line in text.strip().splitlines()]
    if most_lines and len(lines) > most_lines:
        half = most_lines // 2
        lines = [*lines[:half], f"[{len(lines) - 2 * half} lines left out]", *lines[-half:]]
    return "\n".join(["````", *lines, "````"])


class Runner:
    """Runs commands until the step's deadline, or until `stop` is set."""

    def __init__(self, timeout: float) -> None:
        self.stop = threading.Event()
        self.interpreter = sys.executable
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        paths = [ROOT / "python", ROOT / "tools", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
            "PYTHONFAULTHANDLER": "1",
            "NO_COLOR": "1",
        }

    def start_step(self) -> None:
        self._deadline = time.monotonic() + self._timeout

    def reason_to_stop(self) -> str:
        if self.stop.is_set():
            return "was interrupted"
        return f"ran past the step's {self._timeout:g} s" if time.monotonic() > self._deadline else ""

    def run(self, *command: str | Path, **variables: str) -> Finished:
        if problem := self.reason_to_stop():
            return Finished("", problem)
        with tempfile.TemporaryFile() as log:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=self.environment | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                return Finished("", f"could not start: {error}")
            while process.poll() is None and not (problem := self.reason_to_stop()):
                time.sleep(0.05)
            # Its children go too. A process that is stuck in the driver may never end.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(5)
            log.seek(0)
            output = log.read().decode(errors="replace")
        if problem:
            return Finished(output, problem)
        status = process.returncode
        if status < 0:
            return Finished(output, f"crashed ({signal.strsignal(-status)})", status)
        return Finished(output, f"ended with status {status}" if status else "", status)

    def python(self, *arguments: str | Path, **variables: str) -> Finished:
        return self.run(self.interpreter, *arguments, **variables)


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
    return facts


def get_packages(runner: Runner, missing: list[str], folder: Path) -> Section:
    """Lay an environment over this one. PYTHONPATH would not do: some tests start Python with their own."""
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    ours = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    lines = (f"import site; site.addsitedir({path!r})\n" for path in ours)
    (packages / "underlying.pth").write_text("".join(lines))
    done = runner.python("-m", "pip", "install", "--quiet", "--target", packages, *missing)
    runner.interpreter = str(folder / "bin/python")
    if done.problem:
        return Section(False, f"installing {', '.join(missing)} {done.problem}", block(done.output, 40))
    return Section(True, f"put {', '.join(missing)} in {folder}")


def build(runner: Runner, folder: Path, backend: str, architecture: str) -> Section:
    options = [f"-DTENON_GPU={backend if backend in ('cuda', 'hip') else 'none'}"]
    if backend == "hip":
        options.append(f"-DTENON_HIP_ARCHITECTURES={architecture.partition(':')[0]}")
    options += shlex.split(os.environ.get("CMAKE_FLAGS", ""))
    for command in (
        ["tools/require", "build"],
        ["cmake", "-S", ".", "-B", str(folder), "-G", "Ninja", *options],
        ["cmake", "--build", str(folder), "--parallel", str(CORES)],
    ):
        done = runner.run(*command)
        if done.problem:
            return Section(False, f"`{shlex.join(command)}` {done.problem}", block(done.output, 200))
    return Section(True, shlex.join(options))


def load(runner: Runner, backend: str) -> Section:
    done = runner.python("-m", "tenon", "info")
    if done.problem:
        return Section(False, f"`tenon info` {done.problem}", block(done.output, 60))
    rows = (line.split() for line in done.output.splitlines())
    runs = any(row[:1] == [backend] and row[3:4] in (["default"], ["available"]) for row in rows)
    return Section(
        runs, f"{backend} {'loads' if runs else 'is not built, or cannot run'}", block(done.output)
    )


def run_test_file(runner: Runner, path: Path, backend: str, threads: int) -> dict[str, tuple[str, str]]:
    """Return each test's state and message. After a crash, a new process takes the tests that remain."""
    results: dict[str, tuple[str, str]] = {}
    with tempfile.NamedTemporaryFile() as events:
        while True:
            done = runner.python(
                *("-m", "pytest", path, "-c", "pyproject.toml", f"--backend={backend}", "-q", "--tb=short"),
                *("-p", "no:cacheprovider", "-p", "validate_events", f"--events={events.name}"),
                OMP_NUM_THREADS=str(threads),
                PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
            )
            for line in events.read().split(b"\n")[:-1]:
                test, state, message = json.loads(line)
                if results.get(test, ("",))[0] != "failed":
                    results[test] = state, message
            ending = "failed", f"pytest {done.problem}\n{done.output}"
            unfinished = [test for test, (state, _) in results.items() if state == "running"]
            results |= dict.fromkeys(unfinished, ending)
            states = {state for state, _ in results.values()}
            if unfinished and "not run" in states and not runner.reason_to_stop():
                continue
            explained = unfinished or (done.status in (1, 2) and "failed" in states)
            if done.problem and not explained and done.status != 5:  # 5: no test is for this back end.
                results[os.path.relpath(path, ROOT)] = ending
            return results


def conformance(runner: Runner, paths: Sequence[Path], backend: str, jobs: int) -> Section:
    files = [file for path in paths for file in (path.rglob("test_*.py") if path.is_dir() else [path])]
    files.sort(key=lambda file: -file.stat().st_size)  # The long ones start first.
    results: dict[str, tuple[str, str]] = {}
    timings = []

    def run(file: Path) -> None:
        start = time.monotonic()
        found = run_test_file(runner, file, backend, max(CORES // jobs, 1))
        results.update(found)
        counts = collections.Counter(state for state, _ in found.values())
        seconds = time.monotonic() - start
        timings.append(
            " | ".join(["", file.name, *(str(counts[s]) for s in STATES), f"{seconds:.0f} |"]).strip()
        )
        print(f"  {file.name}: {tally(counts)} in {seconds:.0f} s", flush=True)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run, files))

    counts = collections.Counter(state for state, _ in results.values())
    body = [
        f"| File | {' | '.join(STATES)} | seconds |",
        "|---" * (len(STATES) + 2) + "|",
        *sorted(timings),
        "",
    ]
    skips = collections.Counter(message for state, message in results.values() if state == "skipped")
    body += [f"- {count} skipped: {reason}" for reason, count in skips.most_common()]
    failures = collections.defaultdict(list)  # One fault often fails many tests with one message.
    for test, (state, message) in sorted(results.items()):
        if state == "failed":
            failures[message].append(test)
    for message, tests in failures.items():
        body += ["", *(f"FAILED `{test}`  " for test in tests), block(message, 40)]
    passed = counts["passed"] > 0 and counts["failed"] == counts["not run"] == 0
    return Section(passed, tally(counts), "\n".join(body))


def tally(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]) or "no tests"


def benchmark(runner: Runner, arguments: list[str]) -> Section:
    done = runner.python("-m", "tenon", "bench", *arguments)
    summary = f"`tenon bench` {done.problem}" if done.problem else "every result is right"
    return Section(not done.problem, summary, block(done.output))


def beside_aiter(runner: Runner, device: list[str], chosen: list[str]) -> Section:
    """Each target has a process of its own, because AITER aborts on some shapes."""
    listed = runner.python("-c", LIST_AITER_TARGETS)
    if listed.problem:
        return Section(False, f"listing the targets {listed.problem}", block(listed.output, 40))
    names = [name for name in listed.last_line().split() if name in chosen or not chosen]
    runs = {name: runner.python("-m", "tenon", "bench", *device, "--aiter", name) for name in names}
    problems = [f"{name} {done.problem}" for name, done in runs.items() if done.problem]
    body = "\n\n".join(block(done.output, 120) for done in runs.values() if done.output)
    return Section(not problems, "; ".join(problems) or f"{len(names)} targets", body)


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
    add("--jobs", type=positive, default=min(max(CORES // 2, 1), 8), metavar="N", help="test files at once")
    add("--timeout", type=positive, default=3600, metavar="SECONDS", help="for each step (default 3600)")
    add("--only", choices=("tests", "bench"), help="leave the other out")
    add(
        "--tests",
        type=existing,
        nargs="+",
        default=[ROOT / "tests/ops", ROOT / "tests/conformance"],
        metavar="PATH",
        help="files or folders",
    )
    add("--targets", nargs="+", default=[], metavar="NAME", help="those of `tenon bench` (default: all)")
    return parser.parse_args()


def run_steps(args: argparse.Namespace, runner: Runner, report: Report) -> None:
    def step(name: str, work: Callable[[], Section]) -> bool:
        print(f"{name}...", flush=True)
        report.sections[name] = Section(False, "did not finish"), 0.0
        report.write()  # For the case that this process is killed.
        start = time.monotonic()
        runner.start_step()
        try:
            section = work()
        except Exception as error:
            section = Section(False, f"validate.py raised {error!r}")
        report.sections[name] = section, time.monotonic() - start
        print(f"{name}: {section.summary}", flush=True)
        return section.passed

    backend, folder = report.facts["Back end"], args.build.resolve()
    missing = [wanted for module, wanted in PACKAGES.items() if importlib.util.find_spec(module) is None]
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
        step("Conformance", lambda: conformance(runner, args.tests, backend, args.jobs))
    if args.only != "tests":
        device = ["--device", "cpu" if backend.startswith("cpu") else "cuda"]
        step("Benchmark", lambda: benchmark(runner, [*device, *args.targets]))
        if importlib.util.find_spec("aiter"):
            step("Beside AITER", lambda: beside_aiter(runner, device, args.targets))


def describe_aiter() -> str:
    if importlib.util.find_spec("aiter") is None:
        return "not installed"
    names = importlib.metadata.packages_distributions().get("aiter", [])
    return (
        ", ".join(f"{name} {importlib.metadata.version(name)}" for name in set(names)) or "of unknown version"
    )


def validate(args: argparse.Namespace, runner: Runner) -> int:
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"validate: {sys.executable} has no PyTorch; use the Python that has your card's")
    card = runner.python("-c", DESCRIBE_CARD)
    described = (line for line in card.output.splitlines() if line.startswith('{"PyTorch"'))
    facts = json.loads(next(described, "{}")) | ({"Back end": args.backend} if args.backend else {})
    if not card.problem and "Back end" not in facts:
        sys.exit(f"validate: no card found; PyTorch {facts['PyTorch']} of {sys.executable} sees no GPU")

    facts |= describe_system(runner, facts.get("Back end", "")) | {"AITER": describe_aiter()}
    report = Report(args.report or args.build / "report.md", facts)
    try:
        report.path.parent.mkdir(parents=True, exist_ok=True)
        report.path.write_text("")
    except OSError as error:
        sys.exit(f"validate: the report cannot be written: {error}")
    if card.problem:
        report.sections["Card"] = Section(False, f"PyTorch {card.problem}", block(card.output, 60)), 0.0
    else:
        run_steps(args, runner, report)
    report.write()
    print(f"{'Passed' if report.passed() else 'FAILED'}. The report is {report.path}")
    return 0 if report.passed() else 1


def main() -> int:
    args = parse_arguments()
    runner = Runner(args.timeout)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.stop.set())
    return validate(args, runner)


if __name__ == "__main__":
    sys.exit(main())
