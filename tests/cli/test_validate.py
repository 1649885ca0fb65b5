"""tools/validate.py: one report, whatever goes wrong."""

import argparse
import os
import subprocess
import sys

from tools import validate
from tools.validate import Finished, Report, Runner

# Stands in for tests/conftest.py, which would import PyTorch in every process.
CONFTEST = "def pytest_addoption(parser): parser.addoption('--backend')"
MIXED = """
import os, signal, pytest
def test_right(request): assert request.config.getoption("backend") == "some"
def test_wrong(): assert 1 + 1 == 3, "the sum is off"
def test_crash(): os.kill(os.getpid(), signal.SIGKILL)
def test_after_the_crash(): assert os.environ["OMP_NUM_THREADS"].isdecimal()
def test_skip(): pytest.skip("no such card")
"""


def conformance(folder, timeout=60, **files):
    for name, text in {"conftest": CONFTEST, **files}.items():
        (folder / f"{name}.py").write_text(text)
    return validate.conformance(Runner(timeout), [folder], "some", jobs=2)


def test_failures_crashes_and_broken_files_are_each_reported(tmp_path):
    section = conformance(tmp_path, test_mixed=MIXED, test_broken="import no_such_module")
    assert (section.passed, section.summary) == (False, "2 passed, 3 failed, 1 skipped")
    for text in ("the sum is off", "pytest crashed (Killed)", "No module named", "1 skipped: no such card"):
        assert text in section.body


def test_a_hang_is_named_and_what_follows_it_is_counted(tmp_path):
    hang = "import time\ndef test_hang(): time.sleep(600)\ndef test_next(): assert time.time()"
    runner, path = Runner(60), tmp_path / "test_hang.py"
    started = tmp_path / "started"
    path.write_text(hang.replace("time.sleep", f"open({str(started)!r}, 'w'); time.sleep"))
    (tmp_path / "conftest.py").write_text(CONFTEST)
    runner.reason_to_stop = lambda: "ran too long" if started.exists() else ""
    section = validate.conformance(runner, [path], "some", jobs=1)
    assert (section.passed, section.summary) == (False, "1 failed, 1 not run")
    assert "::test_hang`" in section.body and "pytest ran too long" in section.body


def test_a_command_is_stopped_at_the_deadline():
    done = Runner(0.2).run("sh", "-c", "echo begun; sleep 600")
    assert (done.output, done.problem) == ("begun\n", "ran past the step's 0.2 s")


def test_a_suite_in_which_nothing_ran_fails(tmp_path):
    section = conformance(tmp_path, test_empty="")
    assert (section.passed, section.summary) == (False, "no tests")


class Scripted(Runner):
    """Answers each command with the first reply whose key is in it, or else with success."""

    def __init__(self, replies):
        super().__init__(60)
        self.replies, self.commands = replies, []

    def run(self, *command, **variables):
        self.commands.append(line := " ".join(map(str, command)))
        return next((reply for key, reply in self.replies.items() if key in line), Finished("", ""))


def run_steps(tmp_path, replies):
    args = argparse.Namespace(
        build=tmp_path, only="bench", targets=["norm-small", "routing", "linear-cliffs"]
    )
    report = Report(tmp_path / "report.md", {"Back end": "hip", "Architecture": "gfx942:sramecc+:xnack-"})
    runner = Scripted(replies)
    validate.run_steps(args, runner, report)
    report.write()
    return report.path.read_text(), runner.commands


def test_a_failed_build_is_reported_and_ends_the_run(tmp_path, monkeypatch):
    monkeypatch.delenv("TENON_LIBRARY_DIR", raising=False)
    text, commands = run_steps(tmp_path, {"--build": Finished("norm.cu:7: error", "ended with status 1")})
    assert text.startswith("# Tenon validation: FAILED") and "norm.cu:7: error" in text
    assert "-DTENON_GPU=hip -DTENON_HIP_ARCHITECTURES=gfx942 " in commands[1] + " " and len(commands) == 3


def test_libraries_without_the_cards_back_end_fail(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_LIBRARY_DIR", str(tmp_path))
    text, commands = run_steps(tmp_path, {"info": Finished("hip cuda e4m3fn cannot run no device", "")})
    assert "| hip is not built, or cannot run |" in text and len(commands) == 1


def test_an_abort_in_aiter_costs_only_that_target(tmp_path, monkeypatch):
    (tmp_path / "aiter.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    monkeypatch.setenv("TENON_LIBRARY_DIR", str(tmp_path))
    replies = {
        "info": Finished("hip cuda e4m3fnuz default MI300X", ""),
        "TARGETS": Finished("norm-large norm-small routing", ""),
        "--aiter norm-small": Finished("", "crashed (Aborted)"),
        "--aiter routing": Finished("the routing table", ""),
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
