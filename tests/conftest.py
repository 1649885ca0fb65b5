"""Runs each test that takes `target` on every back end present, or on those that `--backend` names."""

import collections
import contextlib
import gc
import os
import sys
import zlib
from pathlib import Path

# OpenMP reads this as PyTorch loads. Threads that spin make small cases many times slower on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

from tests.support import targets
from tests.support.samples import SAMPLES


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="test only this back end, and fail if it cannot run (repeatable)",
    )
    parser.addoption(
        "--kernel",
        default="",
        metavar="TEXT",
        help="force only the kernels with TEXT in their name",
    )
    parser.addoption(
        "--every-configuration",
        action="store_true",
        help="force every tile and split of each kernel, as on a GPU, and not only its cheapest",
    )
    parser.addoption("--sms", type=int, metavar="N", help="give the wave models this many SMs")
    parser.addoption(
        "--model",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="take this wave model from another file, such as a build with a sanitizer",
    )
    parser.addoption(
        "--one-in",
        type=int,
        default=1,
        metavar="N",
        help="run about one test in N, always the same ones",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "large_on_gpu: runs on every back end, and is `large` on a GPU")
    config.addinivalue_line("markers", "once_per_device: needs only one back end for each type of device")
    config.addinivalue_line(
        "markers", "only_on(*kinds, reason): for these kinds of back end: cpu, gpu, model"
    )
    for replacement in config.getoption("model"):
        name, _, path = replacement.partition("=")
        if name not in targets.WAVE_MODELS:
            raise pytest.UsageError(f"--model {name}: expected one of {', '.join(targets.WAVE_MODELS)}")
        targets.replace_model(name, Path(path))
    for name in config.getoption("backend"):
        if problem := targets.problems().get(name, f"expected one of {', '.join(targets.problems())}"):
            raise pytest.UsageError(f"--backend {name}: {problem}")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))


@pytest.hookimpl(trylast=True)  # A case's back ends then run in a row, and can share its reference.
def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker
    names = metafunc.config.getoption("backend") or [
        name for name, problem in targets.problems().items() if not problem
    ]
    if only := marker("only_on"):
        names = [name for name in names if targets.kind(name) in only.args]
    if marker("once_per_device"):
        names = targets.first_of_each_device(names)
    if marker("large_on_gpu"):
        names = [pytest.param(n, marks=[pytest.mark.large] if targets.is_gpu(n) else []) for n in names]
    if only and not names:
        names = [pytest.param("none", marks=pytest.mark.skip(**only.kwargs))]
    metafunc.parametrize("target", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % config.getoption("one_in") == 0]


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk through all of PyTorch and every test.


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture
def target(request):
    """A back end. Small cases are built and judged on the CPU, and `large` ones on the GPU."""
    option = request.config.getoption
    chosen = targets.Target(request.param, option("kernel"), option("every_configuration"))
    large = request.node.get_closest_marker("large") is not None
    if large and not chosen.is_gpu:
        pytest.skip("a full-size case needs a GPU")
    torch.default_generator.manual_seed(0)
    if large:
        torch.cuda.manual_seed(0)
    with chosen.device if large else contextlib.nullcontext(), chosen.sms(option("sms")):
        yield chosen
    request.node.user_properties += [("kernel", f"{chosen.name} {kernel}") for kernel in sorted(chosen.ran)]
    if large:
        torch.cuda.empty_cache()  # Other workers share the card.


@pytest.fixture(params=SAMPLES)
def sample(request, target):
    """The sample call of each operator."""
    return SAMPLES[request.param](target.fp8_type)


@pytest.fixture
def complaint(capsys):
    """Run `tenon`, which must end with `status` and print only one line, on standard error. Return that."""
    from tenon import cli

    def run(*arguments, status=1):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            sys.exit(cli.main(list(map(str, arguments))))
        out, err = capsys.readouterr()
        [line] = err.splitlines()
        assert (stop.value.code, out) == (status, "")
        return line

    return run


def pytest_terminal_summary(terminalreporter):
    """List how many tests each kernel ran in, so that a gap in coverage shows."""
    tally = collections.defaultdict(collections.Counter)
    for report in terminalreporter.stats.get("", []):
        if getattr(report, "when", "") == "teardown":
            for key, value in report.user_properties:
                if key == "kernel":
                    backend, kernel = value.split()
                    tally[backend][kernel] += 1
    if tally:
        terminalreporter.section("tests by kernel")
    for backend, counts in sorted(tally.items()):
        terminalreporter.line(f"{backend}: " + ", ".join(f"{k} {n}" for k, n in sorted(counts.items())))
