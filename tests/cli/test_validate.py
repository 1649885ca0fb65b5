"""tools/validate.py: one report, whatever goes wrong."""

import argparse
import os
import signal
import subprocess
import sys

from tools import validate
from tools.validate import Report, Result, Runner

# Stands in for tests/conftest.py, which would import PyTorch in every process.
CONFTEST = """
import os, pathlib
def pytest_addoption(parser): parser.addoption("--backend")
def pytest_runtest_logfinish():
    if os.environ.get("PYTEST_XDIST_WORKER") is None: pathlib.Path(__file__).with_name("reported").touch()
"""
MIXED = """
import os, signal, sys, types, pytest
def test_right(request): assert request.config.getoption("backend") == "some"
def test_wrong(): assert 1 + 1 == 3, "the sum is off"
def test_crash(): os.kill(os.getpid(), signal.SIGSEGV)
def test_hang(): sum(range(10**18))  # It holds the GIL.
def test_lose_the_card():
    def synchronize(): raise RuntimeError("an illegal memory access")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    synchronize()
def test_in_a_new_process(): assert "torch" not in sys.modules
def test_skip(): pytest.skip("no such card")
"""
STOPPED = """
import pathlib, time
def test_first(): assert 1 + 1 == 3, "the sum is off"
def test_hang(): pathlib.Path(__file__).with_name("started").touch(); time.sleep(600)
def test_next(): assert time.time()
"""


def conformance(folder, runner=None, test_timeout=60, **files):
    for name, text in {"conftest": CONFTEST, **files}.items():
        (folder / f"{name}.py").write_text(text)
    args = argparse.Namespace(tests=[folder], jobs=1, test_timeout=test_timeout)
    return validate.conformance(runner or Runner(300), "some", args)


def test_no_failure_crash_hang_or_broken_file_loses_the_rest(tmp_path):
    done = conformance(tmp_path, test_timeout=3, test_mixed=MIXED, test_broken="import no_such_module")
    assert done.problem == "ended with status 1"
    # Losing the card counts twice: as a failure, and as a crash.
    assert "5 failed, 2 passed, 1 skipped, 1 error" in done.output
    for text in ("the sum is off", "Segmentation fault", "Timeout", "illegal memory", "No module named"):
        assert text in done.output
    for text in ("::test_crash'", "::test_hang'", "no such card"):
        assert text in done.output


def test_a_run_that_is_stopped_keeps_its_results_and_names_the_test(tmp_path):
    runner = Runner(300)
    signs = tmp_path / "reported", tmp_path / "started"
    runner.reason_to_stop = lambda: "ran too long" if all(map(os.path.exists, signs)) else ""
    runner.environment.pop("PYTEST_XDIST_WORKER", None)  # This test may be in a worker itself.
    before = signal.signal(signal.SIGINT, runner.interrupt)  # As in main(): pytest must not inherit SIG_IGN.
    done = conformance(tmp_path, runner, test_stopped=STOPPED)
    signal.signal(signal.SIGINT, before)
    assert done.problem == "ran too long"
    for text in ("[3 items]", "1 failed", "the sum is off", "in test_hang"):
        assert text in done.output


def test_a_command_is_stopped_at_the_deadline():
    done = Runner(0.2).run("sh", "-c", "echo begun; sleep 600")
    assert (done.output, done.problem) == ("begun\n", "ran past the step's 0.2 s")


def test_a_suite_in_which_nothing_ran_fails(tmp_path):
    assert conformance(tmp_path, test_some="").problem == "ended with status 5"
    skipped = "import pytest\ndef test_skip(): pytest.skip()"
    assert conformance(tmp_path, test_some=skipped).problem == "no test passed"


class Scripted(Runner):
    """Answers each command with the first reply whose key is in it, or else with success."""

    def __init__(self, replies):
        super().__init__(60)
        self.replies, self.commands = replies, []

    def run(self, *command, grace=0):
        self.commands.append(line := " ".join(map(str, command)))
        return next((reply for key, reply in self.replies.items() if key in line), Result(""))


def run_steps(tmp_path, replies):
    args = argparse.Namespace(
        build=tmp_path, only="bench", targets=["norm-small", "routing", "linear-cliffs"]
    )
    report = Report(tmp_path / "report.md", {"Back end": "hip", "Architecture": "gfx942:sramecc+:xnack-"})
    runner = Scripted(replies)
    validate.run_steps(args, runner, report)
    return report.path.read_text(), runner.commands


def test_a_failed_build_is_reported_and_ends_the_run(tmp_path, monkeypatch):
    monkeypatch.delenv("TENON_LIBRARY_DIR", raising=False)
    text, commands = run_steps(tmp_path, {"--build": Result("norm.cu:7: error", "ended with status 1")})
    assert text.startswith("# Tenon validation: FAILED") and "norm.cu:7: error" in text
    assert "-DTENON_GPU=hip -DTENON_HIP_ARCHITECTURES=gfx942 " in commands[1] + " " and len(commands) == 3


def test_libraries_without_the_cards_back_end_fail(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_LIBRARY_DIR", str(tmp_path))
    text, commands = run_steps(tmp_path, {"info": Result("hip cuda e4m3fn cannot run no device", "")})
    assert "| hip is not built, or cannot run |" in text and len(commands) == 1


def test_an_abort_in_aiter_costs_only_that_target(tmp_path, monkeypatch):
    (tmp_path / "aiter.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    monkeypatch.setenv("TENON_LIBRARY_DIR", str(tmp_path))
    replies = {
        "info": Result("hip cuda e4m3fnuz default MI300X", ""),
        "TARGETS": Result("norm-large norm-small routing", ""),
        "--aiter norm-small": Result("", "crashed (Aborted)"),
        "--aiter routing": Result("the routing table", ""),
    }
    text, _ = run_steps(tmp_path, replies)
    assert "| Benchmark | ok |" in text and "| norm-small crashed (Aborted) |" in text
    assert "the routing table" in text


def test_no_card_is_one_line(tmp_path):
    hidden = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"], "-1")
    command = [sys.executable, validate.__file__, "--build", tmp_path]
    done = subprocess.run(command, env=os.environ | hidden, capture_output=True, text=True, check=False)
    [line] = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1 and line.startswith("validate: no card found")
    assert list(tmp_path.iterdir()) == []
