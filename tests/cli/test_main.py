"""The `tenon` command itself, and `tenon info`."""

import subprocess
import sys

import pytest
import torch

import tenon
from tenon._control import build_commit
from tenon.cli import info, main


@pytest.mark.parametrize(("argument", "expected"), [("--help", "generate"), ("info", "cpu_portable")])
def test_runs_as_a_module_without_optional_packages(argument, expected):
    script = (
        "import runpy, sys; sys.modules.update(transformers=None, matplotlib=None); "
        "runpy.run_module('tenon', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, argument], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tenon {tenon.__version__}\n"


@pytest.mark.parametrize("argv", [[], ["frobnicate"], ["info", "--frobnicate"], ["bench", "--json"]])
def test_a_usage_error_is_one_line(argv, complaint):
    line = complaint(*argv, status=2)
    assert "error:" in line and "--help" in line


@pytest.mark.parametrize(
    ("error", "status", "stderr"),
    [
        (ValueError("first\n  second"), 1, "tenon info: error: first second\n"),
        (KeyError("x"), 1, "tenon info: error: KeyError: 'x'\n"),
        (MemoryError(), 1, "tenon info: error: MemoryError\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_is_one_line(error, status, stderr, monkeypatch, capsys):
    def run(args):
        raise error

    monkeypatch.setattr(info, "run", run)
    assert main(["info"]) == status
    assert capsys.readouterr().err == stderr


def test_info_gives_the_commit_the_default_and_why_a_back_end_cannot_run(monkeypatch, capsys):
    backends = [
        tenon.Backend("wide", "cpu", torch.float8_e4m3fn, (), "needs [avx512]"),
        tenon.Backend("medium", "cpu", torch.float8_e4m3fn, ("Chip",), ""),
        tenon.Backend("narrow", "cpu", torch.float8_e4m3fnuz, ("Chip",), ""),
    ]
    monkeypatch.setattr(tenon, "backends", lambda: backends)
    assert main(["info"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].endswith(f"commit {build_commit()}")
    assert "wide cpu e4m3fn cannot run needs [avx512]" in lines
    assert "medium cpu e4m3fn default Chip" in lines
    assert "narrow cpu e4m3fnuz available Chip" in lines
