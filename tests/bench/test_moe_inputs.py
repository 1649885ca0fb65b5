"""The inputs of the expert layer, and what its check lets through."""

import pytest
import torch

from tenon._testing.models import DEEPSEEK_V3, Model, Moe
from tenon.bench.check import WrongResultError, expected_of
from tenon.bench.target import draw
from tenon.bench.targets.moe_inputs import Routed, judge_tokens

CPU = torch.device("cpu")
MODEL = Model("top 16", moe=Moe(20, 16, 256, 128))
SCHEMES = ["none", "block", "mxfp4", "mxfp4-packed"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_sets_share_weights_and_use_equally_many_different_experts():
    model = Model("wide", moe=Moe(64, 4, 128, 128))
    first, second, longer = (draw(Routed(model, tokens), CPU) for tokens in (4, 4, 9))
    assert first["w1"] is second["w1"] is longer["w1"]
    used = [set(call["ids"].flatten().tolist()) for call in (first, second)]
    assert used[0] != used[1]
    assert [len(experts) * 2 * 3 * 128**2 for experts in used] == [Routed(model, 4).weight_bytes()] * 2


def test_skewed_routing_sends_nearly_every_token_to_one_expert():
    uniform, skewed = (Routed(DEEPSEEK_V3, 4096, skewed=skewed).ids() for skewed in (False, True))
    assert uniform.flatten().bincount().max() < 200 < 4000 < skewed.flatten().bincount().max()
    assert (skewed.sort().values.diff() > 0).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_check_sees_one_expert_of_16_lost_or_mistaken(scheme):
    call = draw(Routed(MODEL, 1, scheme), CPU)
    right = expected_of(call)
    assert 0.02 < right.std() < 2
    check = judge_tokens(call)
    check(right.bfloat16(), 1)
    least = call["weights"].argmin()
    for wrong_id in (-1, call["ids"][0, least - 1]):
        ids = call["ids"].clone()
        ids[0, least] = wrong_id
        with pytest.raises(WrongResultError, match="token 0"):
            check(expected_of(call, ids=ids), 1)


def test_flipped_codes_of_h_pass():
    """Each gate's scale is off by a rounding of bf16, which moves many codes of h to their neighbours."""
    call = draw(Routed(MODEL, 2, "block"), CPU)
    scales = call["w1"].scales.clone()
    scales[:, 0] *= 1 + 2**-8
    out = expected_of(call.with_field("w1.scales", scales))
    judge_tokens(call)(out, 1)
    right = expected_of(call)
    assert (out - right).norm() > 2**-7 * right.norm()


def test_nan_is_seen_in_a_token_outside_the_sample():
    call = draw(Routed(MODEL, 9), CPU)
    out = expected_of(call)
    out[1, 0] = torch.nan
    with pytest.raises(WrongResultError, match="NaN"):
        judge_tokens(call)(out, 1)
