"""`tenon bench`, from its arguments to its files."""

import dataclasses
import json
import sys

import pytest

from tenon._control import build_commit
from tenon.bench.target import Peer, Setup
from tenon.bench.targets import GRIDS, TARGETS
from tenon.cli import bench, main

QUICK = ["bench", "--device", "cpu", "norm-small", "rope-cache"]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(monkeypatch, tmp_path, short_runs):
    monkeypatch.chdir(tmp_path)


def test_writes_the_table_the_json_and_the_plot(tmp_path, capsys):
    assert main([*QUICK, "--json", "out.json", "--plot", "out.png"]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["commit"] == build_commit()
    assert list(report["targets"]) == ["norm-small", "rope-cache"]
    target = report["targets"]["norm-small"]
    [shape] = target["shapes"]
    assert (target["peer"], target["floor"]) == ("PyTorch eager", None)
    assert (shape["shape"], shape["kernel"]) == ("8 x 7168", "cpu.norm")
    assert target["ratio"] == pytest.approx(shape["peer"]["us"] / shape["us"])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")

    out = capsys.readouterr().out
    assert report["card"] in out and f"{target['ratio']:.3f}" in out and "do not apply" in out
    assert max(map(len, out.splitlines())) <= 100


def test_a_grid_has_its_mean_and_its_worst_case_in_every_output(tmp_path, capsys):
    arguments = ["--seed", "7", "--jobs", "2", "--json", "out.json", "--plot", "out.svg"]
    assert main(["bench", "--device", "cpu", "row-grid", *arguments]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    grid, declared = report["targets"]["row-grid"], GRIDS["row-grid"]
    assert report["seed"] == 7
    assert [case["shape"] for case in grid["shapes"]] == list(map(declared.label, declared.cpu.shapes(7)))
    worst = min(grid["shapes"], key=lambda case: case["peer"]["ratio"])
    assert (grid["worst"]["shape"], grid["worst"]["ratio"]) == (worst["shape"], worst["peer"]["ratio"])
    assert worst["shape"] in (tmp_path / "out.svg").read_text()

    lines = capsys.readouterr().out.splitlines()
    [row] = [line for line in lines if line.startswith("row-grid  ")]
    assert f"{grid['worst']['ratio']:.3f}" in row and f"{grid['ratio']:.3f}" in row
    assert max(map(len, lines)) <= 100


def test_the_eager_target_is_judged_by_its_worst_operator(tmp_path):
    assert main(["bench", "--device", "cpu", "eager", "--json", "out.json"]) == 0
    eager = json.loads((tmp_path / "out.json").read_text())["targets"]["eager"]
    ratios = {shape["shape"]: shape["peer"]["us"] / shape["us"] for shape in eager["shapes"]}
    assert "linear" in ratios and eager["ratio"] == pytest.approx(min(ratios.values()))


def test_the_grids_run_only_when_they_are_named():
    assert bench._expand(["routing", "mla-grid", "grids"]) == list(
        dict.fromkeys(["routing", "mla-grid", *GRIDS])
    )
    assert not set(bench._DEFAULT) & set(GRIDS)


def test_an_interrupted_run_leaves_the_targets_that_were_done(monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tenon.bench.runner._time_case", interrupt)
    assert main(["bench", "--device", "cpu", "norm-small", "row-grid", "--json", "out.json"]) == 130
    assert list(json.loads((tmp_path / "out.json").read_text())["targets"]) == ["norm-small"]


def test_a_layer_is_shown_by_operator_and_in_all(tmp_path, capsys):
    assert main(["bench", "--device", "cpu", "layer-kimi", "--json", "out.json"]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["targets"], list(report["layers"])) == ({}, ["layer-kimi"])
    layer = report["layers"]["layer-kimi"]
    lines = capsys.readouterr().out.splitlines()
    for part in (*layer["operators"], layer["total"]):
        assert part["share"] == pytest.approx(
            part["bytes"] / part["us"] * 1e6 / report["ceilings"]["bytes_per_second"]
        )
        [row] = [line for line in lines if line.startswith(part["name"] + "  ")]
        assert row.split()[-1] == f"{part['share']:.0%}"
    assert max(map(len, lines)) <= 100


def test_a_layer_that_cannot_run_fails_the_command(capsys):
    assert main(["bench", "--device", "cpu", "layer-deepseek", "--kernel", "cpu.rope"]) == 1
    out, err = capsys.readouterr()
    assert "FAILED input norm: " in out and "layer-deepseek failed" in err


def test_one_failure_is_reported_and_the_rest_runs(monkeypatch, tmp_path, capsys):
    def refuse(inputs):
        raise RuntimeError("no kernel image\nmore detail")

    norm = TARGETS["norm-small"]
    broken = dataclasses.replace(norm, cpu=Setup(norm.cpu.fixed, Peer("rival", refuse)))
    monkeypatch.setitem(TARGETS, "norm-small", broken)
    assert main([*QUICK, "--json", "out.json", "--plot", "out.svg"]) == 1
    targets = json.loads((tmp_path / "out.json").read_text())["targets"]
    assert targets["norm-small"]["ratio"] is None
    assert targets["norm-small"]["shapes"][0]["errors"] == ["rival: no kernel image\nmore detail"]
    assert targets["rope-cache"]["ratio"] is not None
    assert "failed" in (tmp_path / "out.svg").read_text()
    out, err = capsys.readouterr()
    assert "FAILED 8 x 7168: rival: no kernel image\n" in out
    assert err.strip() == "tenon bench: error: norm-small failed"


def test_a_forced_kernel_runs_only_the_calls_that_it_can(tmp_path):
    assert main([*QUICK, "--kernel", "cpu.rope", "--json", "out.json"]) == 1
    report = json.loads((tmp_path / "out.json").read_text())
    [norm], [rope] = (target["shapes"] for target in report["targets"].values())
    assert (report["forced_kernel"], rope["kernel"], rope["errors"]) == ("cpu.rope", "cpu.rope", [])
    assert norm["us"] is None and "cpu.rope" in norm["errors"][0]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("norm-small norm", 2, "unknown target 'norm', expected one of norm-large, "),
        ("--json missing/out.json", 2, "the folder missing does not exist"),
        ("--seed -1", 2, "expected a whole number from 0 up"),
        ("--jobs 0", 2, "expected a positive whole number"),
        ("--json .", 2, "is a folder"),
        ("--plot out.txt", 2, "out.txt has no known suffix"),
        ("--plot out", 2, "out has no known suffix"),
        ("--json out.png --plot ./out.png", 1, "expected two files"),
        ("layer-kimi --plot out.png", 1, "a layer has none"),
        ("--sweep layer-kimi", 1, "a layer makes many"),
        ("--sweep --jobs 2", 1, "no peer"),
        ("--sweep --aiter", 1, "no peer"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, status, message, tmp_path, complaint):
    assert message in complaint("bench", *arguments.split(), status=status)
    assert not list(tmp_path.iterdir())


def test_a_plot_without_matplotlib_says_what_to_install(monkeypatch, complaint):
    monkeypatch.delitem(sys.modules, "tenon.bench.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert "pip install matplotlib" in complaint("bench", "--plot", "out.png", status=2)
