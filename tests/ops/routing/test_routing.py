"""The router and the sort by expert, against the reference."""

import math

import pytest
import torch

import tenon
from tenon._testing.call import Call
from tenon._testing.judge import Near, Same
from tenon._testing.memory import BF16, FP16, FP32, int32, placed, poisoned
from tenon._testing.routing import route_call, sort_call
from tests.support.cases import case, check_each, in_types, large

DEEPSEEK = {"scoring": "sigmoid", "bias": FP32, "renormalize": True, "scale": 2.5}
SCORINGS = ("softmax", "sigmoid")

ROUTE = [
    case(tokens=1, experts=1, top_k=1),
    # Either side of waves of 32 and 64 lanes
    *(case(experts=experts, top_k=3, dtype=BF16) for experts in (3, 31, 32, 33, 63, 64, 65, 127, 129, 385)),
    case(tokens=3, experts=1024, top_k=16, renormalize=True),
    case(tokens=2, experts=2048, top_k=64, scoring="sigmoid", dtype=FP32),
    case(tokens=2, experts=64, top_k=64, source_rows=True, dtype=FP16),
    case(tokens=70, experts=8, top_k=2, renormalize=True, source_rows=True),
    case(top_k=1, scoring="sigmoid"),
    case(scale=-1.5, dtype=BF16),
    case(std=30.0, experts=100, top_k=8, dtype=FP32),
    # These sigmoids round to 1, and their logits still order them.
    case(std=20.0, experts=100, top_k=8, scoring="sigmoid", renormalize=True, dtype=FP32),
    *(case(bias=bias, scoring=scoring, dtype=BF16) for bias in (BF16, FP16, FP32) for scoring in SCORINGS),
    case(experts=256, top_k=8, groups=8, kept_groups=4, **DEEPSEEK),
    case(experts=896, top_k=16, **DEEPSEEK, dtype=FP32),
    case(experts=160, top_k=6, groups=8, kept_groups=3),
    *(
        case(experts=experts, groups=groups, kept_groups=kept, bias=bias, dtype=FP32)
        for experts, groups, kept in [(21, 3, 1), (35, 5, 5), (40, 40, 9), (140, 70, 2), (390, 3, 2)]
        for bias in (None, FP32)
    ),
    case(tokens=2, experts=2048, top_k=5, groups=1024, kept_groups=100, **DEEPSEEK, dtype=BF16),
    *(
        case(shared=shared, renormalize=True, scale=2.0, source_rows=True, dtype=BF16)
        for shared in (1, 3, 64)
    ),
    case(experts=60, groups=4, kept_groups=2, shared=2, **DEEPSEEK, dtype=FP16),
    case(padding=torch.bool, renormalize=True, shared=2, source_rows=True),
    case(padding=torch.uint8, experts=256, top_k=8, groups=8, kept_groups=4, **DEEPSEEK),
    case(pad=3, offset=1, source_rows=True, shared=1, bias=BF16),
    *(
        case(tokens=12, experts=96, top_k=7, values=values, dtype=BF16, **form)
        for values in ("ties", "wild")
        for form in (
            {},
            {"scoring": "sigmoid", "renormalize": True, "shared": 2},
            {"groups": 12, "kept_groups": 2, "renormalize": True},
            {"groups": 12, "kept_groups": 2, **DEEPSEEK},
            {"bias": FP32},
        )
    ),
    large(tokens=8192, experts=256, top_k=8, groups=8, kept_groups=4, **DEEPSEEK, dtype=BF16),
    large(tokens=4096, experts=896, top_k=16, **DEEPSEEK, dtype=FP32),
    large(tokens=70000, experts=128, top_k=8, renormalize=True, source_rows=True, dtype=FP16),
]

SORT = [
    case(tokens=1, top_k=1, experts=1, block=1),
    *(case(tokens=40, block=block) for block in (1, 3, 16, 32, 128)),
    # Either side of a chunk of 512 pairs, and several chunks
    *(case(tokens=tokens, top_k=1, experts=5) for tokens in (511, 512, 513)),
    case(tokens=300, top_k=7, experts=70, block=16),
    case(tokens=400, top_k=4, experts=33, routing="skewed", block=32),
    case(tokens=200, top_k=3, routing="repeated"),
    case(tokens=48, top_k=2, experts=6, routing=[0, 32, 31, 0, 33, 0], block=32),
    case(tokens=3, top_k=64, experts=2048),
    case(tokens=70, top_k=16, experts=896, block=8),
    case(tokens=300, top_k=4, skips=True, pad=3),
    case(tokens=1, skips=True),
    case(tokens=100, top_k=8, experts=9, among=70, skips=True),
    case(tokens=30, top_k=8, experts=500, among=2048),
    case(experts=0, among=8),
    *(case(tokens=300, top_k=4, live=live) for live in (-5, 0, 1, 129, 300, 2**31 - 1)),
    case(tokens=0),
    large(tokens=40960, top_k=8, experts=256, block=128),
    large(tokens=8192, top_k=16, experts=112, among=896, live=8000, routing="skewed", block=32),
]

test_route = check_each(route_call, in_types(ROUTE, (BF16, FP16, FP32)))
test_sort_experts = check_each(sort_call, SORT)


def routed(logits, ids, weights, **options):
    """A call, with results worked by hand."""
    ids, weights = int32(ids), torch.tensor(weights)
    outputs = {"ids": poisoned(ids.shape, torch.int32), "weights": poisoned(weights.shape, FP32)}
    call = Call(tenon.route, placed(torch.tensor(logits), BF16), ids.shape[1], **outputs, **options)
    return call.expect(Same(call["ids"], ids), Near(call["weights"], weights, 1e-6))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_padding_rows_of_nan_and_infinity(target, scoring):
    logits = [list(range(8)), [math.nan] * 8, [-math.inf] * 8, [math.inf] * 8]
    weights = {
        "softmax": [[0.7310586, 0.2689414], *[[0.5, 0.5]] * 3],
        "sigmoid": [[0.5003910, 0.4996090], [0.0, 0.0], [0.0, 0.0], [0.5, 0.5]],
    }[scoring]
    target.check(routed(logits, [[7, 6], *[[0, 1]] * 3], weights, scoring=scoring, renormalize=True))


def test_a_bias_chooses_but_does_not_weigh(target):
    """Run 0 has the best expert, and run 1 the best two. Those of run 1 are below 0 with their bias."""
    bias = placed(torch.tensor([0.0, -9.0, -9.0, -2.0, -9.0, -1.0]))
    options = {"scoring": "sigmoid", "bias": bias, "groups": 2, "scale": 3.0}
    target.check(routed([[0.0] * 6], [[5, 3]], [[1.5, 1.5]], **options))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_scores_that_underflow_are_still_renormalised(target, scoring):
    """The bias picks the last two experts, whose logits are 1 apart."""
    logits = torch.tensor([[0.0, 0.0, low, low - 1] for low in (-50, -90, -120, -2000)], device=target.device)
    bias = torch.tensor([0.0, 0.0, 3.0, 2.0], device=target.device)
    with target.force():
        weights, ids = tenon.route(logits, 2, scoring=scoring, bias=bias, renormalize=True)
    assert ids.tolist() == [[2, 3]] * 4
    torch.testing.assert_close(weights.cpu(), torch.tensor([[0.7310586, 0.2689414]] * 4))
