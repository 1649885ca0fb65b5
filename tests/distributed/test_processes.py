"""Real processes on loopback give the single rank's result."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tenon
from tenon import reference
from tests.distributed.cases import CASES, single_rank

ROOT = Path(__file__).parents[2]
# Values are below 4. The softmax weights are rounded to bf16, by up to 2^-9 of each, and so are the parts.
SLACK = 2 * 4 * 2**-9
LSE_SLACK = 2**-10  # Tensor cores sum fp8 products to about 13 bits, and the sums here are below 8.


def launch(*arguments):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | loopback,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=240)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == 0, errors
    return output


def run_world(folder, ranks, device):
    launch("-m", "tests.distributed.world", folder, ranks, device)
    return [torch.load(folder / f"{rank}.pt", map_location="cpu") for rank in range(ranks)]


def assert_as_single_rank(results, name, device):
    """Join the ranks' heads, and compare with the operator's result and the reference's."""
    out, lse = torch.cat([out for out, _ in results], 1), torch.cat([lse for _, lse in results])
    for operator in (tenon.mla_attention, reference.mla_attention):
        expected, expected_lse = single_rank(operator, CASES[name], len(results), device)
        options = {"msg": lambda text: f"{name}: {text}", "check_dtype": False}
        torch.testing.assert_close(out, expected.cpu(), rtol=2**-8, atol=SLACK, **options)
        torch.testing.assert_close(lse, expected_lse.cpu(), rtol=0, atol=LSE_SLACK, **options)


def assert_world(world, device):
    for name in CASES:
        assert_as_single_rank([results[name] for results in world], name, device)
    assert_as_single_rank([results["too long"] for results in world], "interleaved_ragged", device)
    for results in world:
        out, lse = results["skipped"]
        assert out.flatten(1).any(1).tolist() == lse[0].isfinite().tolist() == [False] * 4 + [True] * 4
        for argument, (message, unchanged) in results["refusals"].items():
            assert argument in message and unchanged, (argument, message)


# One test for each world, so that parallel workers do not each launch it.
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_gloo(ranks, tmp_path):
    world = run_world(tmp_path, ranks, "cpu")
    assert_world(world, "cpu")
    if ranks == 2:
        assert all(all(map(torch.equal, results["compiled"], results["verify"])) for results in world)
    if ranks == 3:
        assert_as_single_rank([results["pair"] for results in world[1:]], "verify", "cpu")


def test_one_rank_of_nccl_and_its_graph(tmp_path):
    if not any(backend.devices and backend.device_type == "cuda" for backend in tenon.backends()):
        pytest.skip("NCCL needs a GPU")
    [results] = world = run_world(tmp_path, 1, "cuda")
    assert_world(world, "cuda")
    assert all(map(torch.equal, results["replayed"], results["verify"]))


def test_the_example_under_torchrun():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    output = launch(*torchrun, "examples/context_parallel.py", "--context=41", "--interleave=4", "--steps=3")
    reports = re.findall(r"rank (\d) of 2 .* holds (\d+) of 94 tokens; largest difference (\S+)", output)
    # The two sequences end at 53 and 41 tokens.
    assert sorted(report[:2] for report in reports) == [("0", "49"), ("1", "45")]
    assert all(float(report[2]) <= SLACK for report in reports)
