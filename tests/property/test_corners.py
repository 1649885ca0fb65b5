"""Fixed cases, with their right values, for corners that the builders cannot express."""

import pytest
import torch

import tenon
from tenon import reference
from tenon._testing.memory import BF16
from tests.support.targets import dirty_workspace

pytestmark = pytest.mark.once_per_device


@pytest.mark.parametrize(
    ("operator", "options", "complaint"),
    [
        ("route", {"top_k": 2**40}, f"top_k is {2**40}, expected 1 to 64"),
        ("route", {"top_k": 0}, "top_k is 0, expected 1 to 64"),
        ("route", {"top_k": 2, "shared": 2**62}, f"shared is {2**62}, expected 0 to 64"),
        ("sort_experts", {"experts": 2**62}, f"experts is {2**62}, expected 1 to 2048"),
        ("sort_experts", {"experts": 8, "block": 2**50}, f"block is {2**50}, expected 1 to 65536"),
    ],
)
def test_an_option_is_checked_before_it_sizes_an_output(target, operator, options, complaint):
    scores = torch.zeros(3, 8, device=target.device)
    inputs = [scores] if operator == "route" else [scores, scores.int()]
    with pytest.raises(ValueError, match=f"^{operator}: {complaint}$"):
        getattr(tenon, operator)(*inputs, **options)


def test_the_largest_options_still_run(target):
    weights, ids = tenon.route(torch.zeros(1, 2048 + 64, device=target.device), 64, shared=64)
    assert ids.tolist() == [list(range(64))]
    assert weights.tolist() == [[1 / 2048] * 64 + [0.5] * 64]
    assert tenon.sort_experts(weights[:, :1], ids[:, :1], 2048, block=2).totals.tolist() == [2, 1]
    assert tenon.sort_experts(weights[:, :1], ids[:, :1], 1, block=2**16).totals.tolist() == [2**16, 1]


@pytest.mark.parametrize("rule", ["exact", "round_up"])
@pytest.mark.parametrize("operator", ["quantize", "rms_norm_quantize", "gated_activation_quantize"])
def test_rows_of_no_columns_get_a_scale_of_one(target, operator, rule):
    x = torch.empty(3, 0, dtype=BF16, device=target.device)
    inputs = [x, None] if operator == "rms_norm_quantize" else [x]
    with dirty_workspace(target.device, 12, 0xFF):
        result = getattr(tenon, operator)(*inputs, tenon.Scheme(torch.int8, rule=rule))
    assert result.scales.cpu().float().tolist() == [[1]] * 3
    if rule == "exact":
        assert tenon.scaled_linear(result, result).tolist() == [[0] * 3] * 3


def test_a_merge_reads_minus_one_as_all_tokens(target):
    a, lse = torch.ones(3, 1, 1, device=target.device), torch.zeros(1, 3, device=target.device)
    for merge in (tenon.merge_attention, reference.merge_attention):
        assert merge(a, lse, 3 * a, lse, tokens_with_a=-1).flatten().tolist() == pytest.approx([2] * 3)
