"""(Add ->) RMSNorm -> quantise, and gated activation -> quantise.

A fused quantiser starts from fp32, so the compiled function is held to the bits of the fused operator.
"""

import pytest
import torch

import tenon
from tests.fusion.harness import assert_same_bits, normal

pytestmark = pytest.mark.once_per_device

WIDTH = 256
INT8 = tenon.Scheme(torch.int8)
ADD_AND_NORM = {"norm_quantize": 1, "add_norm": 1}
ONE_LAUNCH = {"quantize": 1}


def inputs(*tokens):
    """x, a residual and a norm's weight."""
    tokens = tokens or (5,)
    return [normal(*tokens, WIDTH), normal(*tokens, WIDTH), normal(WIDTH)]


def plain_add(x, residual, gain):
    total = x + residual
    return tenon.quantize(tenon.rms_norm(total, gain).flatten(0, -2), INT8), total


def tenon_add(x, residual, gain):
    normed, total = tenon.add_rms_norm(x, residual, gain)
    return tenon.quantize(normed.flatten(0, -2), INT8), total


def fused_add(x, residual, gain):
    total = torch.empty_like(x)
    x, residual, rows = (tensor.flatten(0, -2) for tensor in (x, residual, total))
    return tenon.rms_norm_quantize(x, gain, INT8, residual=residual, residual_out=rows), total


@pytest.mark.parametrize("kind", ["token", "columns_of_groups", "static", "mxfp4"])
def test_each_scheme_after_a_norm_and_an_activation(compiler, target, kind):
    def scheme(scale):
        return {
            "token": tenon.Scheme(target.fp8),
            "columns_of_groups": tenon.Scheme(target.fp8, 64, column_major=True),
            "static": tenon.Scheme(torch.int8, "tensor", static_scale=scale),
            "mxfp4": tenon.Scheme(torch.float4_e2m1fn_x2, 32, "even"),
        }[kind]

    def as_bytes(*results):
        return [t.view(torch.uint8) if t.itemsize == 1 else t for result in results for t in result]

    def separate(x, gain, scale):
        normed = tenon.rms_norm(x, gain, 0.25, weight_offset=1.0, round_steps=True)
        activated = tenon.gated_activation(x, "situ", limit=1.5, beta=2.0, linear_beta=3.0)
        return as_bytes(tenon.quantize(normed, scheme(scale)), tenon.quantize(activated, scheme(scale)))

    def by_hand(x, gain, scale):
        return as_bytes(
            tenon.rms_norm_quantize(x, gain, scheme(scale), 0.25, weight_offset=1.0, round_steps=True),
            tenon.gated_activation_quantize(x, scheme(scale), "situ", limit=1.5, beta=2.0, linear_beta=3.0),
        )

    arguments = [normal(5, WIDTH), normal(WIDTH), torch.tensor([0.05])]
    fused = {"norm_quantize": 1, "activation_quantize": 1}
    compiler.check(separate, arguments, fused=fused, launches={"quantize": 2}, like=by_hand, inductor=True)


@pytest.mark.usefixtures("both_wrappers")
@pytest.mark.parametrize(
    ("function", "fused"), [(plain_add, ADD_AND_NORM), (tenon_add, {"norm_quantize": 1})]
)
def test_an_add_joins_the_norm(compiler, function, fused):
    arguments = inputs()
    outcome = compiler.check(function, arguments, fused=fused, launches=ONE_LAUNCH, like=fused_add)

    (codes, scales), total = outcome.result
    (unfused_codes, unfused_scales), unfused_total = compiler.run(function, arguments).result
    assert torch.equal(total, unfused_total)
    assert (codes.int() - unfused_codes.int()).abs().max() <= 2  # Up to two roundings to bf16 are skipped.
    torch.testing.assert_close(scales, unfused_scales, rtol=2**-7, atol=0)


def test_one_inductor_graph_serves_every_batch(compiler):
    def separate(x, residual, gain):
        activated = tenon.gated_activation(x).flatten(0, -2)
        return plain_add(x, residual, gain), tenon_add(residual, x, gain), tenon.quantize(activated, INT8)

    def by_hand(x, residual, gain):
        activated = tenon.gated_activation_quantize(x.flatten(0, -2), INT8)
        return fused_add(x, residual, gain), fused_add(residual, x, gain), activated

    compiled = compiler.compile(separate, inductor=True, dynamic=True)
    for tokens, stance in (((2, 3), "default"), ((4, 7), "fail_on_recompile")):
        arguments = inputs(*tokens)
        with torch.compiler.set_stance(stance):
            outcome = compiler.run(compiled, arguments)
        assert outcome.launches == {"quantize": 3}
        assert_same_bits(outcome, compiler.run(by_hand, arguments))
    assert compiler.fusion.counts == {"norm_quantize": 2, "add_norm": 1, "activation_quantize": 1}


def plain_add_in_place(x, residual, gain):
    residual += x
    return tenon.quantize(tenon.rms_norm(residual, gain), INT8)


def tenon_add_in_place(x, residual, gain):
    x = x.clone()
    tenon.add_rms_norm(x, residual, gain, out=x, residual_out=residual)
    return tenon.quantize(x, INT8)


@pytest.mark.usefixtures("both_wrappers")
@pytest.mark.parametrize(
    ("function", "fused"), [(plain_add_in_place, ADD_AND_NORM), (tenon_add_in_place, {"norm_quantize": 1})]
)
def test_a_residual_is_updated_in_place(compiler, function, fused):
    def by_hand(x, residual, gain):
        return tenon.rms_norm_quantize(x, gain, INT8, residual=residual, residual_out=residual)

    compiler.check(function, inputs(), fused=fused, launches=ONE_LAUNCH, like=by_hand, inductor=True)


def test_attention_keeps_the_models_type_when_its_query_is_fp8(compiler, target):
    def attend(q, cache, table, lengths):
        latent, rope = q.codes.view(2, 2, 128).split([64, 64], -1)
        return tenon.mla_attention(latent, rope, cache, table, lengths, scale=0.1, q_scale=q.scales)

    def separate(x, cache, scale, *batch):
        scheme = tenon.Scheme(target.fp8, "tensor", static_scale=scale)
        return attend(tenon.quantize(tenon.rms_norm(x, None), scheme), cache, *batch)

    def by_hand(x, cache, scale, *batch):
        scheme = tenon.Scheme(target.fp8, "tensor", static_scale=scale)
        return attend(tenon.rms_norm_quantize(x, None, scheme), cache, *batch)

    batch = [torch.tensor(values, dtype=torch.int32) for values in ([[0], [1]], [16, 7])]
    arguments = [normal(2, WIDTH).half(), normal(2, 16, 128).half(), torch.tensor([0.02]), *batch]
    launches, fused = compiler.run(by_hand, arguments).launches, {"norm_quantize": 1}
    outcome = compiler.check(separate, arguments, fused=fused, launches=launches, like=by_hand, inductor=True)
    assert outcome.result.dtype == torch.float16


def the_norm_has_another_reader(x, residual, gain):
    normed = tenon.rms_norm(x, gain)
    return tenon.quantize(normed, INT8), -normed[0]


def the_activation_is_quantised_twice(x, residual, gain):
    activated = tenon.gated_activation(x)
    return tenon.quantize(activated, INT8), tenon.quantize(activated, INT8._replace(group=32))


def the_norm_is_written_to_an_input(x, residual, gain):
    return tenon.quantize(tenon.rms_norm(x, gain, out=residual), INT8)


def one_scale_is_computed_for_the_tensor(x, residual, gain):
    return tenon.quantize(tenon.rms_norm(x, gain), INT8._replace(group="tensor"))


def rows_may_not_be_live(x, residual, gain):
    live_rows = torch.full((1,), 5, dtype=torch.int32, device=x.device)
    return tenon.quantize(tenon.gated_activation(x), INT8, live_rows=live_rows)


def the_quantiser_has_other_rows(x, residual, gain):
    results = tenon.rms_norm(x, gain), tenon.gated_activation(x)
    return [tenon.quantize(result.view(10, -1), INT8) for result in results]


def the_input_is_no_matrix(x, residual, gain):
    x = x.view(5, 4, 64)[:, :2]
    results = tenon.rms_norm(x, None), tenon.gated_activation(x)
    return [tenon.quantize(result.flatten(0, 1), INT8) for result in results]


def the_scale_comes_from_the_sum(x, residual, gain):
    normed, total = tenon.add_rms_norm(x, residual, gain)
    scale = total.float().abs().amax().view(1)
    return tenon.quantize(normed, tenon.Scheme(torch.int8, "tensor", static_scale=scale))


@pytest.mark.parametrize(
    "function",
    [
        the_norm_has_another_reader,
        the_activation_is_quantised_twice,
        the_norm_is_written_to_an_input,
        one_scale_is_computed_for_the_tensor,
        rows_may_not_be_live,
        the_quantiser_has_other_rows,
        the_input_is_no_matrix,
        the_scale_comes_from_the_sum,
    ],
)
def test_the_quantiser_is_left_alone_when(compiler, function):
    compiler.check_left_alone(function, inputs())


ADDS = {
    "broadcasts": lambda x, residual: x + residual[0],
    "scales_a_term": lambda x, residual: torch.add(x, residual, alpha=2),
    "converts_a_term": lambda x, residual: x + (residual > 0),
    "has_rows_with_gaps": lambda x, residual: x + residual.repeat(1, 2)[:, ::2],
}


@pytest.mark.parametrize("name", ADDS)
def test_an_add_stays_when_it(compiler, name):
    def separate(x, residual, gain):
        return tenon.quantize(tenon.rms_norm(ADDS[name](x, residual), gain), INT8)

    def by_hand(x, residual, gain):
        return tenon.rms_norm_quantize(ADDS[name](x, residual), gain, INT8)

    compiler.check(separate, inputs(), fused={"norm_quantize": 1}, launches=ONE_LAUNCH, like=by_hand)
