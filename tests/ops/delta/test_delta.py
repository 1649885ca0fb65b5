"""The gated delta rule: decode, drafts and prefill."""

import itertools
import math

import pytest
import torch

import tenon
from tenon import reference
from tenon._testing.call import Call
from tenon._testing.delta import delta_call, delta_expectations
from tenon._testing.judge import Near, relative_error
from tenon._testing.memory import BF16, FP16, FP32, Mirror, filled, int32, placed, poisoned
from tests.support.cases import case, check_each, large

KIMI = {"gates": "bounded", "norm": "sigmoid"}
SMALL = {"size": (32, 32)}

CASES = [
    case(lens=[1, 1, 1, 1], heads=(2, 2), padding=True, **KIMI),
    case(lens=[1, 1], heads=(2, 6), state_dtype=BF16, weights=BF16, conv="transposed"),
    case(lens=[1, 1], dtype=FP16, state_dtype=FP16),
    case(lens=[1, 0, 1], dtype=FP16, state_dtype=FP16, gates="kda", fresh=True, beta_scale=2.0),
    case(size=(37, 21), pad=3, offset=1, state_pad=1, qkv=False, slots=False),
    case(lens=[4, 1, 0, 3], drafts=4, **SMALL),
    case(lens=[3, 3], drafts=3, padding=True, conv="transposed", **KIMI),
    case(lens=[70], heads=(1, 1), checkpoints=True, **KIMI),
    case(lens=[33], gates="kda", dtype=FP16, fresh=True),
    case(lens=[2, 64, 0, 1, 9, 31], fresh=True, checkpoints=True, spare_tokens=2, **SMALL),
    case(lens=[20, 20, 1, 33], padding=True, state_dtype=BF16, conv="transposed", **SMALL),
    case(lens=[45], size=(37, 21), pad=3, offset=1, state_pad=1, qkv=False),
    case(
        lens=[40, 40],
        gates="head",
        conv=False,
        norm=None,
        l2_norm=False,
        sigmoid_beta=False,
        slots=False,
        **SMALL,
    ),
    case(lens=[40], gates="column", conv=False, norm=None, **SMALL),
    case(lens=[2, 200, 0, 13, 9], fresh=True, checkpoints=True, spare_tokens=2, conv="transposed"),
    case(lens=[35, 20, 31], padding=True, dtype=FP16, state_dtype=BF16, weights=FP16, beta_scale=2.0, **KIMI),
    large(lens=[1] * 256, heads=(12, 12), **KIMI),
    large(lens=[1] * 1100, heads=(16, 32), size=(16, 16)),
    large(lens=[4] * 32, drafts=4, heads=(4, 16), state_dtype=BF16),
    large(lens=[4096], heads=(4, 4), checkpoints=True, **KIMI),
    large(lens=[1] * 70 + [700, 13, 1500], heads=(2, 8), fresh=True, checkpoints=True),
    large(lens=[600] + [0] * 500, heads=(32, 64), size=(8, 8)),
]
test_gated_delta_rule = check_each(delta_call, CASES)


@pytest.mark.parametrize("gates", ["gdn", "kda", "bounded"])
def test_a_prefill_is_within_a_percent_on_average(target, gates):
    call = delta_call([100], (1, 1), gates=gates, norm=None)
    for kernel in target.candidates(call):
        mirror = target.run(call, kernel)
        for expected in (e for e in call.expectations if isinstance(e, Near)):
            error = (mirror.fetch(expected.tensor) - expected.value).nan_to_num()
            assert error.norm() < 0.01 * expected.value.nan_to_num().norm(), kernel


def test_padding_touches_no_state(target):
    def rows(live):
        return placed(torch.stack([live, live * math.nan, live * math.nan]), BF16)

    unit, state = rows(torch.eye(1, 8)), filled((3, 1, 8, 8), 1, FP32)
    inputs = (
        unit,
        unit,
        rows(torch.full((1, 8), 3.0)),
        filled((3, 1), math.log(0.5), FP32),
        rows(torch.zeros(1)),
    )
    out = poisoned((3, 1, 8), BF16)
    call = Call(tenon.gated_delta_rule, *inputs, state, int32([2, -1, 0]), scale=1.0, l2_norm=False, out=out)
    after = torch.ones(3, 1, 8, 8)
    after[2] = torch.tensor([1.75, *[0.5] * 7])
    target.check(
        call.expect(Near(out, torch.tensor([1.75, 0, 0])[:, None, None], 1e-6), Near(state, after, 1e-6))
    )


def test_one_token_repeated(target):
    """The chunk's triangle is then all ones, whose inverse cancels badly unless it comes by substitution."""
    tokens = 96 if target.kind == "model" else 4096
    call = delta_call([tokens], (1, 1), gates="head", conv=False, norm=None, sigmoid_beta=False, qkv=False)
    for name in "qkv":
        call[name].copy_(call[name][:1].clone())
    call["a"].zero_()
    call["b"].fill_(0.9)
    target.check(call)


@pytest.mark.parametrize("gates", ["head", "column"])
def test_a_decay_far_past_fp32s_range(target, gates):
    call = delta_call([64], (1, 1), gates=gates)
    call["a"][torch.rand(call["a"].shape) < 0.1] = -1e4
    target.check(call)


def test_every_decay_at_its_bound(target):
    call = delta_call([64], (1, 1), **KIMI)
    call["a"].fill_(100)
    target.check(call)


@pytest.mark.parametrize("gates", ["gdn", "bounded"])
def test_prefill_in_pieces_and_then_decode(target, gates):
    pieces = [1, 2, 45, 33, 1, 1] if target.kind == "model" else [1, 2, 8191, 33, 20_000, 4537, 1, 1, 1, 1]
    size = (128, 128) if target.runs_gpu_code else (16, 16)  # Hopper's kernel takes no other.
    whole = delta_call([sum(pieces)], (1, 2), size, gates=gates, fresh=True).settled()
    mirror = Mirror(target.device)
    given = mirror(whole.arguments)
    for first, end in itertools.pairwise(itertools.accumulate(pieces, initial=0)):
        piece = {name: given[name][first:end] for name in ("q", "k", "v", "a", "b", "out")}
        piece["norm"] = given["norm"]._replace(gate=given["norm"].gate[first:end])
        with target.force():
            tenon.gated_delta_rule(**given | piece | ({"has_state": None} if first else {}))
    assert whole.faults(mirror) == []


def test_a_rejected_draft_leaves_no_trace(target):
    """Two steps of three drafts, of which the first keeps two, give the five tokens of plain decoding."""
    plain = delta_call([5], fresh=True, **SMALL)
    expected = reference.gated_delta_rule(**Mirror("cpu")(plain.without("out")))
    given = Mirror(target.device)(plain.without("out", "slots"))
    given["state"] = given["state"].new_zeros(4, *given["state"].shape[1:])
    given["conv"] = given["conv"]._replace(
        state=given["conv"].state.new_zeros(4, 5, given["conv"].state.shape[2])
    )
    given |= {"has_state": None, "slots": int32([[3, 1, 2]]).to(target.device)}
    for tokens, accepted in (([0, 1, 4], 1), ([2, 3, 4], 2)):
        step = {name: given[name][tokens] for name in "qkvab"}
        step["norm"] = given["norm"]._replace(gate=given["norm"].gate[tokens])
        with target.force():
            out = tenon.gated_delta_rule(**given | step, accepted=int32([accepted]).to(target.device))
    assert relative_error(Near(out, expected[2:]), out.cpu()) < 2**-8


def test_the_judge_sees_a_state_that_is_a_token_late(target):
    call = delta_call([70], **SMALL)
    late = call.but(cu_seqlens=int32([0, 69]))
    state = next(e for e in delta_expectations(call) if e.tensor is call["state"])
    assert state.fault(target.run(late).fetch(call["state"]))
