"""The inputs of the expert layer, and what its check lets through."""

import pytest
import torch

from tenon import reference
from tenon._testing.models import DEEPSEEK_V3, Model, Moe
from tenon.bench.check import WrongResultError
from tenon.bench.targets.moe_inputs import Routed

CPU = torch.device("cpu")
MODEL = Model("top 16", moe=Moe(20, 16, 256, 128))
SCHEMES = ["none", "block", "mxfp4", "mxfp4-plain"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_sets_share_weights_and_use_equally_many_different_experts():
    model = Model("wide", moe=Moe(64, 4, 128, 128))
    first, second, longer = (Routed(model, tokens).draw(1, CPU)[0] for tokens in (4, 4, 9))
    assert first.w1 is second.w1 is longer.w1
    used = [set(inputs.ids.flatten().tolist()) for inputs in (first, second)]
    assert used[0] != used[1]
    assert [len(experts) * 2 * 3 * 128**2 for experts in used] == [Routed(model, 4).weight_bytes()] * 2


def test_skewed_routing_sends_nearly_every_token_to_one_expert():
    uniform, skewed = (Routed(DEEPSEEK_V3, 4096, skewed=skewed).ids() for skewed in (False, True))
    assert uniform.flatten().bincount().max() < 200 < 4000 < skewed.flatten().bincount().max()
    assert (skewed.sort().values.diff() > 0).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_check_sees_one_expert_of_16_lost_or_mistaken(scheme):
    [inputs] = Routed(MODEL, 1, scheme).draw(1, CPU)
    right = inputs.apply(reference.moe)
    assert 0.02 < right.std() < 2
    check = inputs.judge(thorough=True)
    check(right.bfloat16(), 1)
    least = inputs.weights.argmin()
    for wrong_id in (-1, inputs.ids[0, least - 1]):
        ids = inputs.ids.clone()
        ids[0, least] = wrong_id
        with pytest.raises(WrongResultError, match="token 0"):
            check(inputs._replace(ids=ids).apply(reference.moe), 1)


def test_flipped_codes_of_h_pass():
    """Each gate's scale is off by a rounding of bf16, which moves many codes of h to their neighbours."""
    [inputs] = Routed(MODEL, 2, "block").draw(1, CPU)
    scales = inputs.w1.scales.clone()
    scales[:, 0] *= 1 + 2**-8
    out = inputs._replace(w1=inputs.w1._replace(scales=scales)).apply(reference.moe)
    inputs.judge(thorough=True)(out, 1)
    right = inputs.apply(reference.moe)
    assert (out - right).norm() > 2**-7 * right.norm()


def test_nan_is_seen_in_a_token_outside_the_sample():
    [inputs] = Routed(MODEL, 9).draw(1, CPU)
    out = inputs.apply(reference.moe)
    out[1, 0] = torch.nan
    with pytest.raises(WrongResultError, match="NaN"):
        inputs.judge(thorough=True)(out, 1)
