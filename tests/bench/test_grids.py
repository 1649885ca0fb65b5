"""The grids' cases, their checks, and the calls of their peers."""

import sys

import pytest
import torch

from tenon._testing.models import Heads
from tenon.bench import peers
from tenon.bench.check import WrongResultError, sampled_rows
from tenon.bench.draw import twin
from tenon.bench.target import TENON, draw
from tenon.bench.targets import GRIDS, TARGETS
from tenon.bench.targets.attention import Attention
from tenon.bench.targets.batch import Sequences, batch_of, visible_pairs
from tests.bench import vllm_stand_in
from tests.bench.test_targets import CPU, SMALL_SHAPES, assert_check_tells_right_from_wrong

pytestmark = pytest.mark.usefixtures("forget_peers")

STAND_ALONE = ["deep_gemm", "flash_mla", "flash_attn_interface"]


@pytest.fixture
def vllm(monkeypatch):
    for name, module in (vllm_stand_in.MODULES | dict.fromkeys(STAND_ALONE)).items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch.ops, "_flashkda_C", sys.modules["vllm._flashkda_C"], raising=False)


def assert_judged(shape, call, peer):
    """The result passes, and does not once its last row is off."""
    check = shape.judge(call, thorough=False)
    outputs = peer.bind(call)()
    check(outputs, peer.slack)
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    first[-1] = first[-1].roll(1, -1) if first.is_floating_point() else first[-1] + 1
    with pytest.raises(WrongResultError):
        check(outputs, peer.slack)


@pytest.mark.parametrize("name", GRIDS)
def test_tenon_and_the_peers_of_both_devices_are_checked(name, vllm, short_runs):
    grid = GRIDS[name]
    torch.manual_seed(0)
    for shape in grid.cpu.shapes(0):
        call = grid.draw(shape, CPU)[1]
        for peer in (TENON, *grid.cpu.peers, *grid.gpu.peers):
            assert peers.why_missing(peer.library) is None
            if peer.takes(shape) or name == "w4-grid":  # Machete's stand-in takes any N.
                assert_judged(shape, call, peer)


@pytest.mark.parametrize("name", ["attn-prefill", "attn-decode", "mla-few-heads", "block-prefill"])
def test_a_named_target_takes_its_peer_from_vllm(name, vllm):
    setup = TARGETS[name].gpu
    [peer] = [peer for peer in setup.peers if peer.library]
    assert_check_tells_right_from_wrong(peer, SMALL_SHAPES[name])


def test_a_name_that_vllm_has_moved_costs_only_its_peer(vllm, monkeypatch):
    monkeypatch.delattr(sys.modules["vllm.model_executor.layers.fused_moe.fused_moe"], "fused_experts_impl")
    assert "fused_experts_impl" in peers.why_missing(peers.triton_experts)
    assert peers.why_missing(peers.marlin) is None


def test_a_vllm_for_another_device_has_no_peers(vllm, monkeypatch):
    monkeypatch.setattr(sys.modules["vllm.platforms"].current_platform, "is_cuda", lambda: False)
    assert peers.why_missing(peers.marlin) == "the installed vLLM is not for CUDA"


@pytest.mark.parametrize("name", GRIDS)
def test_the_seed_adds_a_quarter_as_many_cases(name):
    cases = GRIDS[name].gpu
    first, second = cases.shapes(1), cases.shapes(2)
    assert first == cases.shapes(1) != second
    assert first[: len(cases.fixed)] == second[: len(cases.fixed)] == cases.fixed
    assert (
        len(set(map(GRIDS[name].label, first))) == len(first) == len(cases.fixed) + -(-len(cases.fixed) // 4)
    )


@pytest.mark.parametrize("seed", range(10))
def test_drawn_cases_are_valid_and_of_a_size_that_fits(seed):
    for m, n, k, *_ in GRIDS["bf16-grid"].gpu.shapes(seed)[140:]:
        assert 1 <= m <= 4096 and all(size % 128 == 0 and 1024 <= size <= 16384 for size in (n, k))
    for shape in GRIDS["attn-grid"].gpu.shapes(seed):
        assert all(1 <= queries <= keys for queries, keys in shape.lengths())
        assert shape.work().read_bytes < 2**31
    assert all(shape.work().read_bytes < 2**29 for shape in GRIDS["mla-grid"].gpu.shapes(seed))


def test_a_batch_owns_just_the_pages_in_its_windows_and_shuffles_them():
    torch.manual_seed(0)
    parts = Sequences(1, 1, 200), Sequences(1, 20, 70), Sequences(1, 3, 3)
    batch = batch_of(call := draw(Attention(parts, Heads(1, 1), window=32), CPU))
    owned = [*batch.table[0, 10:13].tolist(), *batch.table[1, 1:5].tolist(), int(batch.table[2, 0])]
    assert owned != sorted(owned) == list(range(len(call["cache"].k)))
    assert set(batch.table.flatten().tolist()) == set(owned)
    assert (batch.starts.tolist(), batch.keys.tolist()) == ([0, 1, 21, 24], [200, 70, 3])


def test_uneven_lengths_fall_off_as_one_over_their_rank():
    keys = [keys for _, keys in Sequences(6, 12, 60, uneven=True).lengths()]
    assert keys != sorted(keys, reverse=True) == [60, 30, 20, 15, 12, 12]


@pytest.mark.parametrize(
    ("queries", "keys", "window"), [(1, 9, 0), (9, 9, 0), (4, 9, 3), (9, 9, 4), (2, 3, 8)]
)
def test_visible_pairs(queries, keys, window):
    assert visible_pairs(queries, keys, window) == sum(
        min(p + 1, window or keys) for p in range(keys - queries, keys)
    )


@pytest.mark.parametrize("name", SMALL_SHAPES)
def test_timed_inputs_are_aligned_finite_and_unguarded(name):
    for tensor in draw(SMALL_SHAPES[name], CPU).tensors().values():
        assert tensor.untyped_storage().data_ptr() % 64 == 0 and tensor.float().isfinite().all()
        assert tensor.storage_offset() == 0 or not tensor.is_contiguous()


def test_a_copied_set_has_its_own_operands_and_shares_its_tables():
    first = draw(SMALL_SHAPES["attn-decode-fp8"], CPU)
    second = twin(first).tensors()
    assert all(x.stride() == second[name].stride() for name, x in first.tensors().items())
    moved = [name for name, x in first.tensors().items() if x.data_ptr() != second[name].data_ptr()]
    assert moved == ["q", "cache.k", "cache.v", "out"]


@pytest.mark.parametrize("count", [1, 47, 48, 129, 8192])
def test_a_sample_of_rows_is_small_and_has_the_last(count):
    rows = range(count)[sampled_rows(count)]
    assert min(count, 16) <= len(rows) < 48 and rows[-1] == count - 1
