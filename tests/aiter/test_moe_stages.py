"""The pieces of AITER's Triton expert layer, called as vLLM calls them for gpt-oss and Kimi-K3."""

from unittest import mock

import pytest
import torch

from tenon import reference
from tenon._testing.memory import BF16, FP32, int32, normal
from tenon.aiter.ops.triton.moe import _products
from tenon.aiter.ops.triton.moe.moe_op_gemm_a8w4 import moe_gemm_a8w4
from tenon.aiter.ops.triton.moe.moe_op_gemm_a16w4 import moe_gemm_a16w4
from tenon.aiter.ops.triton.moe.moe_routing.routing import routing
from tenon.aiter.ops.triton.moe.moe_situ_epilogue import moe_situ_epilogue
from tenon.aiter.ops.triton.moe.quant_moe import downcast_to_static_fp8
from tests.aiter.forms import alternating, assert_near, mxfp4_experts

pytestmark = pytest.mark.usefixtures("device")

SWIGLU = {"alpha": 1.702, "limit": 1.5}


def stages(x, w1, w2, routed, first=SWIGLU, reorder=True, **second):
    data, gather, scatter = routed

    def product(x, w, **options):
        return moe_gemm_a16w4(x, w.weight.mT, None, w.scales.mT, None, None, w.bias, data, **options)

    h = product(
        x, alternating(w1) if reorder else w1, **{"gather_indx": gather, "apply_swiglu": True} | first
    )
    return product(h, w2, **{"scatter_indx": scatter, "gammas": data.gate_scal} | second)


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {"renormalize": True}),
        ({"sm_first": True}, {}),
        (
            {"score_mode": "sigmoid", "routed_scaling_factor": 2.5},
            {"scoring": "sigmoid", "renormalize": True, "scale": 2.5},
        ),
        (
            {"score_mode": "sigmoid", "use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2},
            {"scoring": "sigmoid", "renormalize": True, "groups": 4, "kept_groups": 2},
        ),
        (
            {"score_mode": "sigmoid", "num_expert_group": 4, "topk_group": 2},
            {"scoring": "sigmoid", "renormalize": True},
        ),
    ],
)
def test_routing(options, meaning):
    logits = normal((5, 8), FP32)
    bias = {"bias": normal((8,), FP32)} if "score_mode" in options else {}
    data, *_ = routing(logits, 3, **options, **bias)
    weights, ids = reference.route(logits, 3, **meaning, **bias)
    assert_near(data.gate_scal, weights.flatten())
    assert torch.equal(data.topk_ids, ids.int())


def test_routing_refuses_groups_that_are_not_equal_runs():
    grouped = {"score_mode": "sigmoid", "use_grouped_topk": True, "num_expert_group": 2}
    with pytest.raises(ValueError, match="topk_group is None"):
        routing(normal((5, 4)), 1, **grouped)
    with pytest.raises(NotImplementedError, match="expert_group is a tensor"):
        routing(normal((5, 4)), 1, **grouped, topk_group=1, expert_group=int32([0, 1, 0, 1]))


@pytest.mark.parametrize("tokens", [0, 2, 9])
@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        (SWIGLU, {"activation": "swiglu", "limit": 1.5}),
        ({"alpha": 1.0, "limit": None, "swiglu_add_residual": False}, {}),
    ],
)
def test_the_two_products(tokens, options, meaning):
    x, w1, w2 = normal((tokens, 128)), mxfp4_experts(6, 128, 128), mxfp4_experts(6, 128, 64)
    routed = routing(normal((tokens, 6), FP32), 2)
    chosen = routed[0].gate_scal.view(tokens, 2), routed[0].topk_ids
    expected = reference.moe(x, *chosen, w1, w2, scheme="mxfp4", **meaning)
    assert_near(stages(x, w1, w2, routed, options), expected, 2**-6)


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_ranks_own_experts(tokens):
    x, w1, w2 = normal((tokens, 64)), mxfp4_experts(3, 64, 64), mxfp4_experts(3, 64, 32)
    logits, local = normal((tokens, 6), FP32), int32([-1, 0, -1, 1, 2, -1])
    logits[0, 2:4] = 9
    routed = routing(logits, 2)
    weights, ids = routed[0].gate_scal.view(tokens, 2), routed[0].topk_ids
    options = {"scheme": "mxfp4", "activation": "swiglu", "limit": 1.5, "expert_mask": (local >= 0).int()}
    expected = reference.moe(x, weights, ids, w1, w2, **options)
    assert_near(stages(x, w1, w2, routed, expert_map=local), expected, 2**-6)

    valid = (local[ids] >= 0).int()
    valid[:, 1] = 0
    expected = reference.moe(x, weights * valid, ids, w1, w2, **options)
    assert_near(stages(x, w1, w2, routed, expert_map=local, gate_valid=valid), expected, 2**-6)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"apply_swiglu": False}, {}, "a product on its own"),
        (SWIGLU, {"scatter_indx": None}, "a product on its own"),
        ({"alpha": 1.0}, {}, "alpha is 1.0 and swiglu_add_residual True"),
        (SWIGLU | {"swizzle_mx_scale": "GFX1250_SCALE"}, {}, "swizzle_mx_scale is 'GFX1250_SCALE'"),
        (SWIGLU, {"out_dtype": FP32}, "out_dtype is torch.float32"),
    ],
)
def test_other_products_are_refused(first, second, message):
    layer = normal((2, 32)), mxfp4_experts(2, 64, 32), mxfp4_experts(2, 32, 32)
    with pytest.raises(NotImplementedError, match=message):
        stages(*layer, routing(normal((2, 2)), 1), first, **second)
    with pytest.raises(ValueError, match="w has 2 experts, expected 3"):
        stages(*layer, routing(normal((2, 3)), 1))


def test_w1_is_read_where_it_lies():
    w1, w2 = alternating(mxfp4_experts(4, 128, 128)), mxfp4_experts(4, 128, 64)
    with mock.patch.object(_products, "moe") as layer:
        stages(normal((9, 128)), w1, w2, routing(normal((9, 4)), 2), reorder=False)
    given = layer.call_args.args[3]
    assert (given.weight.data_ptr(), given.scales.data_ptr()) == (w1.weight.data_ptr(), w1.scales.data_ptr())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": normal((2, 256))}, "x has type torch.bfloat16, expected fp8"),
        ({"x_static_scale": None}, "x_static_scale is not one element"),
        ({"swizzle_mx_scale": "CDNA4_SCALE"}, "expected swizzled ones"),
    ],
)
def test_bad_fp8_products_are_refused(changes, message):
    w, scale, (data, gather, _) = mxfp4_experts(2, 64, 256), torch.ones(1), routing(normal((2, 2)), 1)
    call = {"x": downcast_to_static_fp8(normal((2, 256)), scale), "x_static_scale": scale} | changes
    with pytest.raises(ValueError, match=message):
        moe_gemm_a8w4(
            w=w.weight.mT, x_scales=None, w_scales=w.scales.mT, routing_data=data, gather_indx=gather,
            apply_swiglu=True, **SWIGLU, **call,
        )  # fmt: skip


def test_kimi_k3s_epilogue():
    x = normal((5, 64 + 24 + 40), FP32, std=4)
    options = {"num_experts": 24, "routed_latent_size": 40, "situ_beta": 4.0, "situ_linear_beta": 5.0}
    shared, logits, latent = moe_situ_epilogue(x, shared_intermediate_size=32, **options)
    assert shared.dtype == latent.dtype == BF16
    assert_near(shared, reference.gated_activation(x[:, :64], "situ", beta=4.0, linear_beta=5.0))
    assert torch.equal(logits, x[:, 64:88]) and torch.equal(latent, x[:, 88:].bfloat16())
    with pytest.raises(ValueError, match=r"expected torch.float32 \[T, 96\]"):
        moe_situ_epilogue(x, shared_intermediate_size=16, **options)
