"""The expert layer. A call must give the bits of the native call that it stands for."""

import inspect

import pytest
import torch

import tenon
from tenon import Experts, aiter, reference
from tenon._testing.memory import BF16, int32, normal
from tenon.aiter import ActivationType, QuantType
from tenon.aiter.fused_moe import fused_moe
from tenon.aiter.fused_moe_bf16_asm import asm_moe_tkw1, ck_moe_2stages
from tenon.aiter.ops.flydsl.moe_common import GateMode
from tenon.aiter.ops.shuffle import (
    moe_shuffle_scale,
    moe_shuffle_weight,
    pack_int8_to_packed_int4,
    shuffle_scale_a16w4,
    shuffle_scale_for_int4,
    shuffle_weight,
    shuffle_weight_a16w4,
)
from tenon.aiter.utility.fp4_utils import e8m0_shuffle
from tests.aiter.forms import assert_near, assert_same
from tests.support.work import Work

pytestmark = pytest.mark.usefixtures("device")

TOKENS, EXPERTS, HIDDEN, INNER = 3, 3, 256, 128
SHAPES = (2 * INNER, HIDDEN), (HIDDEN, INNER)


def choices():
    return torch.rand(TOKENS, 2), int32([[2, 0], [1, 2], [0, 1]])


def plain_weights(dtype=BF16):
    return [
        (torch.randn(EXPERTS, *shape) * (30 if dtype == torch.int8 else 0.25)).to(dtype) for shape in SHAPES
    ]


def layer(dtype=BF16):
    """The first five arguments. The weights have lost `is_shuffled`, as in a `Parameter`."""
    return normal((TOKENS, HIDDEN)), *(shuffle_weight(w).data for w in plain_weights(dtype)), *choices()


def scales(rows=0, columns=0):
    """Each for a block of that size, where 0 is the whole dimension."""
    shapes = [(n // (rows or n), k // (columns or k)) for n, k in SHAPES]
    return [torch.rand(EXPERTS, *shape) + 0.1 for shape in shapes]


def native(arguments, weight_scales=(None, None), biases=(None, None), **meaning):
    x, w1, w2, weights, ids = arguments
    experts = map(Experts, (w1, w2), weight_scales, biases)
    return tenon.moe(x, weights, ids, *experts, layout="shuffled", **meaning)


def assert_as_reference(got, expected):
    """Each h and y may round the other way, which moves a result by up to 2^-8 of its largest term."""
    assert_near(got, expected, 2**-7 * expected.abs().max().item())


def test_shuffled_weights_give_the_layer_of_the_plain_ones_in_one_call():
    x, plain, routed = normal((TOKENS, HIDDEN)), plain_weights(), choices()
    shuffled = [torch.nn.Parameter(shuffle_weight(w), requires_grad=False) for w in plain]
    with Work() as work:
        out = fused_moe(x, *shuffled, *routed)
    assert work.names == ["tenon::moe"]
    assert_as_reference(out, reference.moe(x, *routed, *map(Experts, plain)))
    assert "gate_mode" in inspect.signature(fused_moe).parameters


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({"activation": ActivationType.Gelu}, {"activation": "gelu"}),
        ({"swiglu_limit": 0.0, "gate_mode": None}, {}),
        ({"swiglu_limit": 2.0, "gate_mode": GateMode.SEPARATED}, {"limit": 2.0}),
        ({"activation": ActivationType.Swiglu}, {"activation": "swiglu", "limit": 7.0}),
        ({"activation": ActivationType.Swiglu, "swiglu_limit": 0.0}, {"activation": "swiglu", "limit": 7.0}),
        ({"activation": ActivationType.Swiglu, "swiglu_limit": 2.0}, {"activation": "swiglu", "limit": 2.0}),
        ({"activation": ActivationType.Situv2}, {"activation": "situ", "beta": 1.0, "linear_beta": 1.0}),
        (
            {"activation": ActivationType.Situv2, "beta": 4.0, "linear_beta": 25.0},
            {"activation": "situ", "beta": 4.0, "linear_beta": 25.0},
        ),
        ({"doweight_stage1": True}, {"weight_first": True}),
        ({"block_size_M": 64, "splitk": 2, "moe_sorting_dispatch_policy": 2, "dtype": BF16}, {}),
    ],
)
def test_options(options, meaning):
    arguments = layer()
    assert_same(fused_moe(*arguments, **options), native(arguments, **meaning))


def test_biases_masks_and_live_tokens():
    arguments = (*layer()[:4], int32([[4, 1], [0, 3], [2, 0]]))
    biases, mask = [torch.randn(EXPERTS, n) for n, _ in SHAPES], int32([1, 0, 1, 1, 0])
    out = fused_moe(*arguments, mask, num_local_tokens=int32([2]), bias1=biases[0], bias2=biases[1])
    assert_same(out[:2], native(arguments, biases=biases, expert_mask=mask)[:2])
    with tenon.check_indices():  # Only the live tokens' ids are read.
        arguments[4][2] = 99
        fused_moe(*arguments, mask, num_local_tokens=int32([2]))


@pytest.mark.parametrize(
    ("quant_type", "scheme", "block", "view"),
    [
        (QuantType.per_Tensor, "tensor", (0, 0), (EXPERTS,)),
        (QuantType.per_Tensor, "tensor", (0, 0), (EXPERTS, 1)),
        (QuantType.per_Tensor, "tensor", (1, 0), (EXPERTS, -1)),
        (QuantType.per_Token, "token", (1, 0), (EXPERTS, -1, 1)),
        (QuantType.per_Token, "token", (1, 0), (EXPERTS, 1, -1)),
        (QuantType.per_1x128, "block", (128, 128), (EXPERTS, -1)),
        (QuantType.per_128x128, "block", (128, 128), (EXPERTS, 2, -1)),
    ],
)
def test_fp8_scales_in_aiters_shapes(quant_type, scheme, block, view):
    arguments, given = layer(aiter.dtypes.fp8), scales(*block)
    out = fused_moe(*arguments, None, ActivationType.Silu, quant_type, False, *(s.view(view) for s in given))
    assert_same(out, native(arguments, given, scheme=scheme))


def test_static_scales():
    arguments, given, a1, a2 = layer(aiter.dtypes.fp8), scales(), torch.tensor(0.03), torch.tensor([0.7])
    expected = native(arguments, given, scheme="tensor", x_scale=a1, h_scale=a2)
    options = None, ActivationType.Silu, QuantType.per_Tensor, False
    assert_same(fused_moe(*arguments, *options, *given, a1, a2), expected)
    assert_same(ck_moe_2stages(*arguments, QuantType.per_Tensor, *given, a1, a2, 64), expected)


def test_a_quantised_input_takes_dtype_in_the_place_of_either_year():
    x, *rest = layer(aiter.dtypes.fp8)
    codes, x_scale = aiter.per_token_quant_hip(x, quant_dtype=aiter.dtypes.fp8)
    given, expected = scales(1), torch.empty_like(x, dtype=torch.float16)
    native((codes, *rest), given, scheme="token", x_scale=x_scale, out=expected)
    first = codes, *rest, None, ActivationType.Silu, QuantType.per_Token, False, *given, x_scale[:, 0], None
    for last in ((None, None, torch.float16), (None, None, 0, torch.float16)):
        out = fused_moe(*first, *last)
        assert out.dtype == torch.float16
        assert_same(out, expected)


@pytest.mark.parametrize("dtype", ["fp8", "i8"])
def test_asm_moe_tkw1(dtype):
    arguments, given, mask = layer(aiter.dtypes.d_dtypes[dtype]), scales(1), int32([1, 0, 1, 1])
    out = asm_moe_tkw1(*arguments, *given, expert_mask=mask, activation=ActivationType.Gelu)
    meaning = {"scheme": "token", "weight_first": True, "activation": "gelu", "expert_mask": mask}
    assert_same(out, native(arguments, given, **meaning))


def test_the_ck_entries():
    arguments, mask = layer(), int32([1, 0, 1, 1])
    out = ck_moe_2stages(*arguments, expert_mask=mask, activation=ActivationType.Gelu, doweight_stage1=True)
    assert_same(out, native(arguments, expert_mask=mask, activation="gelu", weight_first=True))
    assert_same(aiter.ck_moe(*arguments, expert_mask=mask), native(arguments, expert_mask=mask))
    ungated = arguments[0], arguments[1][:, :INNER].contiguous(), *arguments[2:]
    ungated[1].is_shuffled = True
    assert_same(aiter.ck_moe(*ungated), native(ungated, activation="gelu"))
    arguments, given = layer(torch.int8), scales(1)
    assert_same(aiter.ck_moe(*arguments, *given), native(arguments, given, scheme="token"))


@pytest.mark.parametrize("entry", [asm_moe_tkw1, aiter.ck_moe])
@pytest.mark.parametrize("name", ["fc1_smooth_scale", "fc2_smooth_scale"])
def test_smoothing_is_refused(entry, name):
    with pytest.raises(NotImplementedError, match=name):
        entry(*layer(torch.int8), *scales(1), **{name: torch.ones(EXPERTS, 1, HIDDEN)})


def mxfp4_experts(inner=384):
    """Kimi-K3's intermediate size leaves w2 with 12 columns of scales, which the shuffle pads to 16."""
    return [
        Experts(
            torch.randint(256, (EXPERTS, n, k // 2), dtype=torch.uint8),
            torch.randint(121, 125, (EXPERTS, n, k // 32), dtype=torch.uint8),
        )
        for n, k in ((2 * inner, HIDDEN), (HIDDEN, inner))
    ]


@pytest.mark.parametrize("route", ["kimi", "gpt_oss", "quark", "plain"])
def test_mxfp4_as_vllm_loads_it(route):
    x, routed, plain = normal((TOKENS, HIDDEN)), choices(), mxfp4_experts()
    weights = [w.weight.view(torch.float4_e2m1fn_x2) for w in plain]
    given, options, meaning = [e8m0_shuffle(w.scales.flatten(0, 1)) for w in plain], {}, {}
    if route == "kimi":
        weights = [shuffle_weight_a16w4(w, 16, False) for w in weights]
        options = {"activation": ActivationType.Situv2, "beta": 4.0, "linear_beta": 25.0}
        meaning = options | {"activation": "situ"}
    elif route == "gpt_oss":
        weights = [shuffle_weight_a16w4(w, 16, i == 0).data for i, w in enumerate(weights)]
        given = [shuffle_scale_a16w4(w.scales.flatten(0, 1), EXPERTS, i == 0) for i, w in enumerate(plain)]
        plain = [w._replace(bias=torch.randn(w.weight.shape[:2])) for w in plain]
        options = {"activation": ActivationType.Swiglu, "gate_mode": GateMode.INTERLEAVE.value}
        options |= {"bias1": plain[0].bias, "bias2": plain[1].bias}
        meaning = {"activation": "swiglu", "limit": 7.0}
    elif route == "quark":
        weights = [shuffle_weight(w) for w in weights]
        given = [s.unflatten(0, (EXPERTS, -1)).view(torch.float8_e8m0fnu) for s in given]
    out = fused_moe(
        x, *weights, *routed, quant_type=QuantType.per_1x32, w1_scale=given[0], w2_scale=given[1], **options
    )
    assert_as_reference(out, reference.moe(x, *routed, *plain, scheme="mxfp4", **meaning))


def test_int4_is_laid_out_as_in_aiter():
    values = torch.tensor([0, 1, 2, 3, 4, -8, -1, 7], dtype=torch.int8)
    assert pack_int8_to_packed_int4(values).view(torch.uint8).tolist() == [0x40, 0x81, 0xF2, 0x73]
    scales = torch.arange(6.0).view(1, 2, 3)
    assert shuffle_scale_for_int4(scales.bfloat16()).tolist() == [[[[0, 3], [1, 4], [2, 5]]]]
    assert torch.equal(shuffle_scale_for_int4(scales), scales)
    with pytest.raises(ValueError, match="group_size is 128"):
        shuffle_scale_for_int4(scales, 128)


@pytest.mark.parametrize("scale_type", [BF16, torch.float32])
def test_int4_as_vllm_loads_it(scale_type):
    x, routed, ours, theirs, given = normal((TOKENS, HIDDEN)), choices(), [], [], {}
    for name, (n, k) in zip(("w1_scale", "w2_scale"), SHAPES, strict=True):
        values = torch.randint(-8, 8, (EXPERTS, n, k), dtype=torch.int8)
        scales = (torch.rand(EXPERTS, n, k // 32) / 32).bfloat16()
        ours.append(tenon.pack_weight((values + 8).byte(), scales, format="int4", group=32))
        pairs = pack_int8_to_packed_int4(shuffle_weight(values, (16, 16)))
        theirs.append(pairs.view(EXPERTS, n, k // 2).view(aiter.dtypes.i4x2))
        given[name] = shuffle_scale_for_int4(scales.mT.to(scale_type))
    out = fused_moe(x, *theirs, *routed, quant_type=QuantType.per_1x32, **given)
    assert_same(out, tenon.packed_moe(x, *routed, *ours))
    with pytest.raises(ValueError, match="w2_scale has shape"):
        fused_moe(
            x, *theirs, *routed, quant_type=QuantType.per_1x32, **dict.fromkeys(given, given["w1_scale"])
        )


def test_mxfp4_refuses():
    x, routed, (w1, w2) = normal((TOKENS, HIDDEN)), choices(), mxfp4_experts(128)
    given = {f"w{i}_scale": e8m0_shuffle(w.scales.flatten(0, 1)) for i, w in ((1, w1), (2, w2))}

    def run(x=x, w1=w1.weight, w2=w2.weight, **options):
        fused_moe(x, w1, w2, *routed, quant_type=QuantType.per_1x32, **given | options)

    with pytest.raises(ValueError, match="lack is_shuffled"):
        run(activation=ActivationType.Situv2)
    with pytest.raises(ValueError, match=r"w1 is shuffled in another order.* without gate_up"):
        run(w1=shuffle_weight_a16w4(w1.weight, 16, True))
    with pytest.raises(ValueError, match=r"w1 is shuffled in another order.* with gate_up"):
        run(w1=shuffle_weight(w1.weight), gate_mode="interleave")
    with pytest.raises(ValueError, match="w2 is shuffled, and has lost is_shuffled"):
        run(w2=shuffle_weight(w2.weight).data)
    with pytest.raises(ValueError, match=r"w2\.scales"):
        run(w2_scale=w2.scales)
    with pytest.raises(NotImplementedError, match="expected fp4"):
        run(w1=w1.weight.view(aiter.dtypes.fp8))
    with pytest.raises(NotImplementedError, match="hidden_states"):
        run(x=aiter.per_1x32_f4_quant_hip(x)[0])


@pytest.mark.parametrize(
    "options",
    [
        {"quant_type": QuantType.per_256x128},
        {"activation": ActivationType.No},
        {"gate_mode": "interleave"},
        {"gate_mode": "gate_only"},
        {"shared_expert_id": 3},
        {"stage2_scatter": object()},
        *({name: True} for name in ("shared_w1", "shared_w2", "shared_w1_scale", "shared_w2_scale")),
    ],
)
def test_options_that_tenon_lacks(options):
    [name] = options
    with pytest.raises(NotImplementedError, match=f"fused_moe: {name} is"):
        fused_moe(*layer(), **options)


def test_wrong_weights_and_scales_are_refused():
    x, w1, w2, *routed = layer(aiter.dtypes.fp8)
    options = None, ActivationType.Silu, QuantType.per_128x128, False
    with pytest.raises(ValueError, match=r"w1\.scales has shape"):
        fused_moe(x, w1, w2, *routed, *options, *scales(1))
    with pytest.raises(ValueError, match="w2 is shuffled in another order"):
        fused_moe(x, w1, shuffle_weight(w2, (32, 16)), *routed, *options, *scales(128, 128))


def test_quant_dtype_a_leaves_mxfp4_activations_in_16_bits(device):
    def shuffled(n, gate_up):
        codes, scales = aiter.per_1x32_f4_quant(normal((2 * n, 256)) / 16)
        order = {"experts_cnt": 2, "is_guinterleave": True, "gate_up": gate_up}
        return moe_shuffle_weight(codes.view(2, n, -1), **order), moe_shuffle_scale(scales, **order)

    x, (w1, w1_scale), (w2, w2_scale) = normal((3, 256)), shuffled(512, True), shuffled(256, False)
    routing = torch.ones(3, 1), torch.tensor([[0], [1], [0]], dtype=torch.int32)
    options = {"w1_scale": w1_scale, "w2_scale": w2_scale, "gate_mode": "interleave"}
    layer = x, w1, w2, *routing, None, aiter.ActivationType.Silu, aiter.QuantType.per_1x32
    expected = fused_moe(*layer, **options)
    assert expected.any() and torch.equal(
        fused_moe(*layer, **options, quant_dtype_a=aiter.dtypes.fp8), expected
    )
    with pytest.raises(NotImplementedError, match="quant_dtype_a"):
        fused_moe(x, normal((2, 32, 256)), normal((2, 256, 16)), *routing, quant_dtype_a=aiter.dtypes.fp8)
