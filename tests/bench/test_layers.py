"""Decoder layers: what they compute, what they count and what is timed. Times are dictated."""

import functools

import pytest
import torch

import tenon
from tenon._control import count_calls
from tenon._testing.memory import tensors_in
from tenon.bench import timing
from tenon.bench.ceilings import Ceilings
from tenon.bench.check import WrongResultError
from tenon.bench.layers import LAYERS, runner, steps

CPU = torch.device("cpu")
CEILINGS = Ceilings(bytes_per_second=1e12, flops_per_second=1e13)


@pytest.fixture(params=LAYERS)
def layer(request):
    torch.manual_seed(0)
    return LAYERS[request.param]


@pytest.fixture
def timed(monkeypatch):
    """Every call takes 2 us. Yields each timed name's calls."""
    timed = {}

    def measure(contenders, device):
        timed.update(contenders)
        return dict.fromkeys(contenders, 2e-6)

    monkeypatch.setattr(runner, "measure", measure)
    monkeypatch.setitem(timing._LIMITS, "cpu", timing._Limits(2_000_000, 6, 1, 0))
    return timed


def trace(layer):
    return {done.step.name: done for done in runner._trace(layer.draw(CPU), check=False)}


def test_every_output_of_every_step_is_checked(layer):
    for step, result in trace(layer).values():
        step.check(result)
        for output in tensors_in(result):
            last = (-1,) * output.dim()
            right = output[last].clone()
            size = output.float().abs().max()
            output[last] = -size - 1 if right.float() > 0 else size + 1
            with pytest.raises(WrongResultError):
                step.check(result)
            output[last] = right


def test_every_step_feeds_the_result(layer):
    decoder = layer.draw(CPU)
    right = sum(decoder.forward())
    assert right.isfinite().all() and torch.equal(right, sum(decoder.forward()))
    for name in trace(layer):

        def do(step, name=name):
            result = step.run()
            if step.name == name:
                tensors_in(result)[0].zero_()
            return result

        assert not torch.equal(right, sum(decoder.forward(do))), name


def test_the_new_token_is_the_last_key_and_its_write_is_checked(layer):
    decoder = layer.draw(CPU)
    rows, table = decoder._mla["cache"], decoder._mla["block_table"]
    before = rows.clone()
    [(step, q)] = [
        done for done in runner._trace(decoder, check=False) if isinstance(done.step, steps.Prepare)
    ]
    changed = (rows.float() != before.float()).any(-1)[table].flatten(1)
    assert changed.nonzero().tolist() == [[b, layer.cpu.length - 1] for b in range(layer.cpu.batch)]
    rows.copy_(before)
    with pytest.raises(WrongResultError, match="the cache is wrong"):
        step.check(q)


def test_bytes_count_a_weight_the_cache_and_only_the_chosen_experts():
    done = trace(LAYERS["layer-kimi"])
    moved = {name: step.moved_bytes(result) for name, (step, result) in done.items()}
    active = len(done["routing"].result[1].unique())
    assert 4 < active <= 16
    assert moved["routed experts"] == active * 3 * 256 * 96 * 17 // 32 + 2 * 2 * 4 * 256 + 8 * 4 * 4
    assert moved["q and kv down"] == 2 * (832 * 512 + 4 * 512 + 4 * 832)
    assert moved["attention"] == 4 * 256 * 576 + 2 * 4 * 2 * (576 + 512) + 4 * (1 + 16 + 4)
    assert moved["Q-prep, cache write"] == 4 * (2 * 3 * 576 + 8 + 2 * 2 * 576 + 576)


def test_the_whole_layer_launches_what_the_operators_do(layer, timed):
    result = runner.run_layer(layer, CPU, CEILINGS)
    assert result.errors == []
    assert result.total.bytes == sum(operator.bytes for operator in result.operators)
    assert (result.total.us, result.total.share) == pytest.approx((2, result.total.bytes / 2e6))
    with count_calls() as counts:
        timed["whole layer"][0]()
    launched = [kernel for kernel, (calls, _) in counts.items() for _ in range(calls)]
    assert sorted(launched) == sorted(o.kernel for o in result.operators if o.kernel != "PyTorch")


def test_a_step_alone_rotates_over_its_own_copies_of_a_small_weight(layer, timed, monkeypatch):
    runner.run_layer(layer, CPU, CEILINGS)
    weights = []
    monkeypatch.setattr(tenon, "linear", lambda x, weight, out_dtype: weights.append(weight.data_ptr()))
    for call in timed["router"]:
        call()
    assert len(timed["whole layer"]) < len(weights) == len(set(weights)) == 6


def test_a_wrong_step_is_named_and_nothing_is_timed(layer, timed, monkeypatch):
    attend = tenon.mla_attention
    monkeypatch.setattr(tenon, "mla_attention", functools.wraps(attend)(lambda **call: 1.1 * attend(**call)))
    result = runner.run_layer(layer, CPU, CEILINGS)
    assert (result.total, result.operators, timed) == (None, [], {})
    assert result.errors[0].startswith("attention: sequence 0 from query 0 is wrong")
