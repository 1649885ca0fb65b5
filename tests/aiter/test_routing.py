"""The routers and `moe_sorting`."""

import inspect

import pytest
import torch

from tenon import aiter, reference
from tenon._testing.memory import BF16, int32, normal
from tenon.aiter.fused_moe import fused_topk, moe_sorting
from tests.aiter.forms import assert_near, assert_same
from tests.support.work import Work

pytestmark = pytest.mark.usefixtures("device")

TOKENS, EXPERTS, K = 5, 24, 3
UNWRITTEN = 77


def buffers():
    """Wider than k, as vLLM's are when it appends shared experts."""
    weights = torch.full((TOKENS, K + 3), float(UNWRITTEN))
    return weights, weights.int()


def logits(columns=EXPERTS):
    return normal((TOKENS, columns), torch.float32)


def assert_routed(weights, ids, scores, **meaning):
    expected_weights, expected_ids = reference.route(scores, K, **meaning)
    columns = expected_weights.shape[1]
    assert_same(ids[:, :K], expected_ids)
    assert_near(weights[:, :columns], expected_weights, 1e-5)
    assert (weights[:, columns:] == UNWRITTEN).all() and (ids[:, K:] == UNWRITTEN).all()


@pytest.mark.parametrize("renormalize", [False, True])
def test_topk_softmax(renormalize):
    (weights, ids), rows, scores = buffers(), torch.empty(TOKENS, K, dtype=torch.int32), logits()
    aiter.topk_softmax(weights[:, :K], ids[:, :K], rows, scores, renormalize)
    assert_routed(weights, ids, scores, renormalize=renormalize)
    assert rows.T.flatten().tolist() == list(range(TOKENS * K))
    assert "num_shared_experts" in inspect.signature(aiter.topk_softmax).parameters


def test_topk_softmax_with_shared_experts():
    """With expert parallelism, vLLM's weights have one column more than are written."""
    (weights, ids), rows, scores = buffers(), torch.empty(TOKENS, K, dtype=torch.int32), logits(EXPERTS + 2)
    with pytest.raises(NotImplementedError, match="shared_expert_scoring_func is 'tanh'"):
        aiter.topk_softmax(weights, ids[:, :K], rows, scores, False, 2, "tanh")
    aiter.topk_softmax(weights, ids[:, :K], rows, scores, False, 2)
    assert_routed(weights, ids, scores[:, :EXPERTS])
    with Work() as work:
        aiter.topk_softmax(weights, ids[:, :K], rows, scores, False, 2, "sigmoid")
    assert work.names == ["tenon::route"]
    assert_routed(weights, ids, scores, shared=2)


def test_topk_sigmoid():
    (weights, ids), scores = buffers(), logits()
    aiter.topk_sigmoid(weights[:, :K], ids[:, :K], scores)
    assert_routed(weights, ids, scores, scoring="sigmoid")


@pytest.mark.parametrize(
    ("positional", "keywords", "scoring", "scale"),
    [
        ((), {}, "softmax", 1.0),
        ((False, 2.5), {}, "sigmoid", 2.5),
        ((), {"is_softmax": True, "routed_scaling_factor": 2.5}, "softmax", 2.5),
        (("sigmoid", 2.5), {}, "sigmoid", 2.5),
        (("softmax",), {}, "softmax", 1.0),
        ((), {"scoring_func": "sigmoid", "scale_factor": 2.5}, "sigmoid", 2.5),
    ],
)
def test_grouped_topk_of_both_years(positional, keywords, scoring, scale):
    (weights, ids), scores = buffers(), logits()
    aiter.grouped_topk(scores, weights[:, :K], ids[:, :K], 6, 2, False, *positional, **keywords)
    assert_routed(weights, ids, scores, scoring=scoring, scale=scale, groups=6, kept_groups=2)


def test_grouped_topk_refuses_another_function():
    weights, ids = buffers()
    with pytest.raises(ValueError, match="scoring_func is 'relu'"):
        aiter.grouped_topk(logits(), weights, ids, 2, 1, True, "relu")


@pytest.mark.parametrize("keyword", ["topk_group", "topk_grp"])
def test_biased_grouped_topk(keyword):
    (weights, ids), scores, bias = buffers(), logits(), torch.randn(EXPERTS)
    options = {keyword: 2, "need_renorm": True, "routed_scaling_factor": 2.5}
    aiter.biased_grouped_topk(scores, bias, weights[:, :K], ids[:, :K], 4, **options)
    meaning = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5, "groups": 4, "kept_groups": 2}
    assert_routed(weights, ids, scores, bias=bias, **meaning)


def test_fused_topk():
    x, scores = normal((TOKENS, 8)), logits()
    assert_routed(*fused_topk(x, scores, K, True), scores, renormalize=True)
    ids, weights = torch.zeros(8, K, dtype=torch.int32), torch.zeros(8, K)
    assert [len(result) for result in fused_topk(x, scores, K, False, ids, weights)] == [TOKENS, TOKENS]
    assert_routed(weights[:TOKENS], ids[:TOKENS], scores)
    with pytest.raises(ValueError, match="hidden_states has shape"):
        fused_topk(x[:2], scores, K, True)


def test_moe_sorting():
    ids, weights = int32([[3, 0], [1, 3], [3, 2]]), torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    column, padding = 1 << 24, 2 << 24 | 3
    pairs, pair_weights, experts, totals, zeros = moe_sorting(ids, weights, 4, 8, BF16, 2)
    assert (len(pairs), len(pair_weights), len(experts), totals.tolist()) == (12, 12, 6, [10, 3])
    blocks = [[column, padding], [1, padding], [column | 2, padding], [0, column | 1], [2, padding]]
    assert pairs[:10].view(5, 2).tolist() == blocks
    assert pair_weights[:10].tolist() == [2, 0, 3, 0, 6, 0, 1, 4, 5, 0]
    assert experts[:5].tolist() == [0, 1, 2, 3, 3]
    assert_same(zeros, torch.zeros(3, 8, dtype=BF16))

    pairs, _, experts, totals, _ = moe_sorting(ids, weights, 4, 8, BF16, 2, int32([0, 1, 0, 1]), int32([2]))
    assert (pairs[:4].tolist(), experts[:2].tolist()) == ([1, padding, 0, column | 1], [0, 1])
    assert totals.tolist() == [4, 2]
    assert moe_sorting(ids, weights, 4, 8, BF16, accumulate=False)[4].shape == (0, 0)


@pytest.mark.parametrize("option", ["return_local_topk_ids", "flat", "output_aux"])
def test_moe_sorting_refuses(option):
    with pytest.raises(NotImplementedError, match=option):
        moe_sorting(int32([[0]]), torch.ones(1, 1), 4, 8, BF16, **{option: True})


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("biased", "shared"), [(False, 0), (True, 0), (False, 1)])
def test_topk_gating(device, scoring, biased, shared):
    logits, bias = torch.randn(5, 32 + shared), torch.randn(32) if biased else None
    weights, ids = torch.empty(5, 4 + shared), torch.empty(5, 4, dtype=torch.int32)
    aiter.topk_gating(weights, ids, logits, bias, True, 2.5, scoring, num_shared_experts=shared)
    expected = reference.route(
        logits, 4, scoring=scoring, bias=bias, renormalize=True, scale=2.5, shared=shared
    )
    torch.testing.assert_close(weights, expected[0].float())
    assert torch.equal(ids, expected[1].int())
    with pytest.raises(NotImplementedError, match="sqrtsoftplus"):
        aiter.topk_gating(weights, ids, logits)


def test_moe_sorting_clears_the_callers_output(device):
    weights, ids = fused_topk(torch.empty(5, 8), torch.randn(5, 4), 2, True)
    output = torch.ones(5, 8, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="output is"):
        moe_sorting(ids, weights, 4, 16, output.dtype, output=output)
    assert output.all()
    *lists, cleared = moe_sorting(ids, weights, 4, 8, output.dtype, output=output)
    assert cleared is output and not output.any()
    assert all(map(torch.equal, lists, moe_sorting(ids, weights, 4, 8, output.dtype, output=None)))


def test_sorting_takes_the_weights_of_only_the_live_tokens():
    ids, weights, live = int32([[1, 0], [2, 1], [0, 2]]), torch.rand(3, 2), int32([2])
    expected = moe_sorting(ids, weights, 3, 8, torch.bfloat16, 4, num_local_tokens=live)
    got = moe_sorting(ids, weights[:2], 3, 8, torch.bfloat16, 4, num_local_tokens=live)
    assert all(map(torch.equal, got, expected))
    with pytest.raises(ValueError, match=r"weights has shape \[2, 2\]"):
        moe_sorting(ids, weights[:2], 3, 8, torch.bfloat16, 4)
