"""`tenon bench serve` from its arguments to its reports, with real processes in which vLLM is faked."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tenon.bench.serve import comparison, host, plot, results
from tenon.bench.serve.builtin import BUILT_IN
from tenon.bench.serve.kernel_names import readable_name
from tenon.cli import bench_serve, main

FAKE_ENGINE = [sys.executable, "-u", str(Path(__file__).with_name("fake_engine.py"))]
HOST = host.Host(on_gpu=True, card="Card $x$", has_floors=True, free_bytes=139 << 30, cores=16)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Return a function that runs the command in a folder with the configs a.json and b.json."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(comparison, "ENGINE", FAKE_ENGINE)
    monkeypatch.setattr(bench_serve, "find_host", lambda ranks: HOST)
    for name in "ab":
        Path(f"{name}.json").write_text(json.dumps(BUILT_IN["qwen3-8b"].config | {"model_type": name}))

    def serve(*arguments):
        try:
            return main(["bench", "serve", "--engine", "journal=journal", "--json", "out.json", *arguments])
        except SystemExit as stop:
            return stop.code

    return serve


def saved():
    return results.load(Path("out.json")).models


def journal():
    return [json.loads(line) for line in Path("journal").read_text().splitlines()]


def survivors():
    alive = []
    for pid in (pid for entry in journal() for pid in entry.get("pids", ())):
        with suppress(psutil.NoSuchProcess):
            alive += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return alive


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_run_gives_every_figure(serve, capsys):
    assert serve("qwen3-8b", "--census", "--disable", "norm,moe", "--plot", "out.svg") == 0
    [model] = saved()
    assert model.complete and not survivors() and not list(Path().glob("tenon-serve-*"))
    assert not model.notes
    assert [cell.ratio for cell in model.cells] == pytest.approx([2] * 6)
    assert model.cells[0].census["stock"] == [results.Kernel("[red]step", 1, pytest.approx(1500))]
    assert "2.00x" in Path("out.svg").read_text()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "Tenon 1, on its fake back end: without norm,moe",
        "decode step, batch 8, after 1,024 2.00 ms 1.00 ms 2.00 1.15 1.33",
        "tenon 1 1 2 1,000,000",
        "decode 1 0.2500 0.2500 100.0%",
        "[red]step 1 1,500.0 100.0%",
        "all of Tenon's 1 300.0 75.0%",
        "decode step, batch 8, after 1,024 1.50 ms 75% 0.40 ms 40% 3.75",
    } <= set(lines)


def test_all_warm_up_before_any_is_timed_and_the_sides_alternate(serve):
    assert serve("a.json", "--model", "b.json", "--skip", "decode,mixed", "--rounds", "3") == 0
    runs = [(entry["seeds"][0], entry["model"], entry["on"]) for entry in journal() if "seeds" in entry]
    assert {seed for seed, _, _ in runs[:4]} == {"prefill 0 0"}
    turns = [(-2, False), (-2, True), (1, False), (1, True), (2, True), (2, False), (3, False), (3, True)]
    assert runs[4:] == [(f"prefill {turn} 0", model, on) for model in "ab" for turn, on in turns]


def test_alone_the_sides_run_in_turn_for_as_many_rounds(serve):
    assert serve("a.json", "--alone", "--skip", "decode", "--answers", "3000") == 0
    sides = [entry["on"] for entry in journal()]
    assert sides == sorted(sides)
    [model] = saved()
    assert [[len(rounds) for rounds in cell.seconds.values()] for cell in model.cells] == [[12, 12], [1, 1]]
    assert model.complete and model.logprobs["decode"].mean == 0.25


def test_a_short_workload_gets_more_rounds(serve):
    assert serve("a.json", "--skip", "prefill,mixed", "--batches", "1") == 0
    [cell] = saved()[0].cells
    assert [len(rounds) for rounds in cell.seconds.values()] == [10, 10]


@pytest.mark.parametrize("sharing", [[], ["--alone"]])
@pytest.mark.parametrize(
    ("rounds", "halves"),
    [
        ([0, 0, 0, 0.064, 0, 0, 0, 0], None),  # Another even round is as quick as the odd ones.
        ([0, 0, 0, 0.064, 0, 0, 0, 0.064], "odd rounds give 2.00, and even ones 1.00"),
        ([0.1, 0, 0, 0, 0.1, 0, 0, 0], "odd rounds give no ratio, and even ones 2.00"),
    ],
)
def test_a_ratio_that_half_of_the_rounds_do_not_bear_out_is_noted(rounds, halves, sharing, serve, capsys):
    delays = [0, 0, 0, *rounds]  # After the warm-up and the prefix, each round has a short and a long answer.
    one_cell = ["--skip", "prefill,mixed", "--batches", "1", "--rounds", "4"]
    assert serve("a.json", *one_cell, *sharing, "--engine", f"delays={delays}") == 0
    [model] = saved()
    assert model.cells[0].ratio == pytest.approx(2)
    assert model.notes == [f"Unsteady decode 1: {halves}; try more `--rounds`."] * bool(halves)
    assert ("Unsteady" in capsys.readouterr().out) == bool(halves)


def test_a_batch_that_the_cache_cannot_hold_is_not_timed(serve):
    assert serve("a.json", "--engine", "capacity=40000") == 0
    [model] = saved()
    assert [cell.name for cell in model.cells if cell.ratio is None] == ["decode 128"]
    assert "too small" in model.notes[0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raises", "a worker failed (first error in its log: ValueError: no such [bold]layer)"),
        ("crashes", "ended by a signal (Killed)"),
        ("no plugin", "did not load Tenon's plugin"),
    ],
)
def test_a_failure_stops_its_own_pair_and_keeps_the_log(fault, cause, serve, capsys):
    assert serve("a.json", "b.json", "--engine", f"faults={json.dumps({'a': fault})}") == 1
    failed, other = saved()
    assert cause in failed.error and cause in capsys.readouterr().err.splitlines()[-1]
    assert Path(failed.error.rpartition("Its log is ")[2]).is_file()
    assert other.complete and not failed.complete and not survivors()


def test_a_silent_engine_is_given_up(serve):
    assert serve("a.json", "--timeout", "1", "--engine", 'faults={"a": "hangs"}') == 1
    assert "no answer in 1 s" in saved()[0].error


def test_a_killed_run_leaves_its_results_and_no_process(serve):
    script = f"""
from tenon.bench.serve import comparison
from tenon.bench.serve.host import Host
from tenon.cli import bench_serve, main
comparison.ENGINE, bench_serve.find_host = {FAKE_ENGINE}, lambda ranks: Host(True, "", True, 139 << 30, 2)
main("bench serve a.json b.json --json out.json --logs logs --engine journal=journal".split()
     + ["--engine", 'faults={{"b": "hangs"}}'])
"""
    with subprocess.Popen([sys.executable, "-c", script]) as command:
        try:
            wait_for(lambda: os.path.exists("journal") and Path("journal").read_text().count('"b"') == 2)
        finally:
            command.kill()
    wait_for(lambda: not survivors())
    assert [model.complete for model in saved()] == [True, False]


def test_saved_runs_make_one_chart_in_which_losses_show(serve):
    assert serve("a.json", "--kv-cache-dtype", "fp8") == 0
    [model] = saved()
    results.Report([model]).save(Path("first.json"))
    model.name, model.versions["vllm"] = r"$\frobnicate$", "0.1"
    model.cells[-1].set_figure("tenon", 0.8 * model.cells[-1].stock)
    results.Report([model]).save(Path("second.json"))

    assert serve("--from", "first.json", "second.json", "--plot", "out.png") == 0
    first, second = plot.draw(results.Report(saved())).axes
    assert first.get_title("left") == "a.json\nfp8 cache, seeded weights\nCard $x$, vLLM 0.0"
    gain, *_, loss = second.patches
    assert (gain.get_width(), loss.get_width()) == pytest.approx((1, -0.2))
    assert gain.get_facecolor() != loss.get_facecolor() and second.get_xlim()[0] < 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "expected either a MODEL"),
        ("a.json --from b.json", "expected either a MODEL"),
        ("--from a.json", "a.json is not a result"),
        ("--from wrong.json", '"x" where list was expected'),
        ("./missing", "neither a config file nor a folder"),
        ("a.json broken.json", "broken.json: its config is not JSON"),
        ("wrong.json", "neither `architectures` nor"),
        ("a.json --disable norms", "names 'norms'"),
        ("a.json --disable moe --enable moe", "both disabled and enabled"),
        ("a.json --batches 1,0", "positive whole number"),
        ("a.json --batches 16 --sequences 8", "at most --sequences"),
        ("a.json --prompts 9-3", "smaller number first"),
        ("a.json --prefill 4096", "such as 2x4096"),
        ("a.json --engine enforce_eager", "expected KEY=VALUE"),
        ("a.json --engine max-num-seqs=4", "use --sequences"),
        ("a.json --engine hf_overrides={", "is not JSON"),
        ("a.json --engine max_model_len=16", "expected at least 64"),
        ("a.json --plot out.txt", "no known suffix"),
        ("a.json --json a.json", "would replace"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(arguments, message, serve, capsys):
    Path("broken.json").write_text("{")
    Path("wrong.json").write_text('{"models": "x"}')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert serve(*arguments.split()) in (1, 2)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_it_needs_vllm(monkeypatch, complaint):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert "tenon bench serve: error: this command needs vLLM" in complaint("bench", "serve", "qwen3-8b")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("void tenon::gpu::norm_kernel<tenon::Bf16, 8>(tenon::NormProblem)", "gpu.norm"),
        ("void vllm::moe::topkGating<8, 128>(float const*)", "vLLM: topkGating"),
        ("void at::native::reduce_kernel<512, at::native::ArgMaxOps<float>>(int)", "PyTorch: reduce_kernel"),
        ("triton_red_fused_add_rms_norm_12", "Inductor: triton_red_fused_add_rms_norm"),
        ("nvjet_tst_64x8_64x16_4x1_v_bz_TNT", "cuBLAS: nvjet_tst_64x8_64x16_4x1_v_bz_TNT"),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 128u>(float*)", "DeepGEMM: sm90_fp8_gemm_1d2d_impl"),
        (
            "void cutlass::device_kernel<flash::enable_sm90<flash::FlashAttnFwdSm90<flash::Loop<2>>>>()",
            "FlashAttention: FlashAttnFwdSm90",
        ),
        (
            "_ZN7cutlass13device_kernelIN5flash16FlashAttnFwdSm90ILi2EEEEEv",
            "FlashAttention: FlashAttnFwdSm90",
        ),
        ("void _flash_kda_fwd_prepare<cute::TiledCopy<int>>(int)", "FlashKDA: _flash_kda_fwd_prepare"),
        ("fused_moe_kernel", "fused_moe_kernel"),
        ("Memcpy DtoD (Device -> Device)", "Memcpy DtoD"),
    ],
)
def test_kernels_get_readable_names(function, name):
    assert readable_name(function) == name
