"""The expert layer against the reference."""

import math
import re

import pytest
import torch

import tenon
from tenon import Experts
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Anything, Near, Same
from tenon._testing.memory import BF16, FP16, FP32, filled, int32, placed, poisoned
from tenon._testing.moe import moe_call
from tests.support.cases import case, check_each, in_types, large, with_each
from tests.support.errors import refuses

INT8 = torch.int8
SCHEMES = [
    {"scheme": "none"},
    {"scheme": "tensor"},
    {"scheme": "tensor", "codes": INT8},
    {"scheme": "token", "row_scales": True},
    {"scheme": "token", "codes": INT8, "row_scales": True},
    {"scheme": "block"},
    {"scheme": "mxfp4"},
]
NONE, TENSOR, _, TOKEN, TOKEN_INT8, BLOCK, MXFP4 = SCHEMES
SITU = {"activation": "situ", "beta": 4.0, "linear_beta": 25.0}
AITER_MXFP4 = {**MXFP4, "shuffled": True, "shuffled_scales": True, "interleaved": True}

# One rank's share of each model
DEEPSEEK = {"experts": 256, "top_k": 8, "size": (7168, 256)}
KIMI = {"experts": 896, "top_k": 16, "size": (3584, 384), **SITU}
MIXTRAL = {"experts": 8, "top_k": 2, "size": (4096, 7168)}
QWEN = {"experts": 128, "top_k": 8, "size": (2048, 768)}

LAYER = [
    *(case(**scheme, size=(256, 160), tokens=3, experts=3, exact=False) for scheme in SCHEMES),
    *(case(**scheme, size=(256, 256), tokens=3, experts=2, exact=True, shuffled=True) for scheme in SCHEMES),
    case(tokens=1, experts=1, top_k=1, size=(1, 1)),
    # An expert's rows, either side of the tiles of 8, 16, 32 and 128
    case(tokens=57, experts=8, routing=[7, 8, 9, 0, 16, 17, 24, 33], size=(64, 32), dtype=BF16),
    case(**BLOCK, tokens=82, experts=6, routing=[1, 16, 17, 32, 33, 65], size=(272, 192), dtype=BF16),
    case(tokens=192, experts=3, routing=[127, 128, 129], size=(64, 16), dtype=FP16),
    case(**BLOCK, tokens=135, experts=3, routing=[260, 1, 9], size=(128, 32), exact=True, dtype=BF16),
    case(**MXFP4, tokens=85, experts=3, routing=[130, 7, 33], size=(64, 32), dtype=BF16),
    case(**TOKEN_INT8, tokens=85, experts=3, routing=[130, 7, 33], size=(64, 32), dtype=BF16),
    # Whole and partial tiles of 128 x 128 and, from 512 pairs an expert, of 256 x 256
    *(
        case(
            **scheme, tokens=sum(rows) // 2, experts=2, routing=rows, size=(288, 160), exact=True, dtype=dtype
        )
        for rows in ([193, 65], [641, 385])
        for scheme, dtype in [
            (NONE, BF16),
            (TOKEN, BF16),
            (TOKEN_INT8, FP16),
            (BLOCK, BF16),
            (AITER_MXFP4, BF16),
            (MXFP4, FP16),
        ]
    ),
    # Sums that are split over waves and go round the stages of a pipeline, in each product
    *(
        case(**scheme, tokens=2, experts=2, size=size, exact=True, dtype=BF16)
        for scheme in (NONE, TOKEN, TOKEN_INT8, BLOCK, MXFP4)
        for size in ((1312, 32), (32, 672))
    ),
    # Sizes that fill no tile, and rows that are not aligned
    *(case(**scheme, size=(133, 37), tokens=4, dtype=BF16) for scheme in SCHEMES[:-1]),
    *(case(**scheme, size=(272, 144), tokens=2, experts=2, dtype=FP16) for scheme in (NONE, TOKEN, BLOCK)),
    *(case(**scheme, pad=1, offset=1, weight_pad=1, bias=BF16, dtype=FP16) for scheme in SCHEMES),
    case(**MXFP4, weight_pad=1, dtype=BF16),
    *(case(**scheme, pad=16, weight_pad=16, dtype=BF16) for scheme in (NONE, BLOCK, MXFP4)),
    # Scales
    *(case(**TENSOR, static=static, dtype=BF16) for static in ("x", "h", "xh")),
    case(**TENSOR, codes=INT8, static="xh", row_scales=True, by_column=True, dtype=FP16),
    case(**TENSOR, static="x", exact=False, row_scales=True, dtype=BF16),
    case(scheme="token", dtype=BF16),
    *(case(**scheme, codes="other", dtype=BF16) for scheme in (TENSOR, BLOCK)),
    case(**BLOCK, size=(384, 160), tokens=3, experts=2, by_column=True, dtype=BF16),
    *(case(**scheme, quantised_x=True, live=4, dtype=BF16) for scheme in SCHEMES[1:-1]),
    case(**BLOCK, quantised_x=True, size=(300, 32), by_column=True, pad=1, offset=1, dtype=FP16),
    case(**BLOCK, quantised_x=True, size=(384, 32), by_column=True, exact=True, dtype=FP16),
    *(case(**scheme, x_gain=2.0**40, dtype=BF16) for scheme in (TOKEN, BLOCK, MXFP4)),
    case(**MXFP4, x_gain=2.0**11, size=(1024, 32), tokens=2, experts=2, dtype=FP16),
    # Layouts
    case(**MXFP4, as_bytes=True, shuffled_scales=True, size=(288, 96), tokens=3, experts=3),
    case(**MXFP4, interleaved=True, bias=FP32, dtype=BF16),
    *(
        case(**MXFP4, paired_rows=True, bias=FP32, size=(64, 96), tokens=tokens, experts=2, dtype=BF16)
        for tokens in (1, 20)
    ),
    case(**AITER_MXFP4, **SITU, size=(64, 384), tokens=3, experts=3),
    case(**AITER_MXFP4, activation="swiglu", limit=2.0, bias=FP32, size=(288, 96), experts=2, dtype=BF16),
    *(
        case(**scheme, interleaved=True, shuffled=shuffled, size=(64, 144), experts=2, bias=FP16, dtype=BF16)
        for scheme in (NONE, TOKEN, BLOCK)
        for shuffled in (False, True)
    ),
    case(shuffled=True, size=(48, 16), gated=False, dtype=BF16),
    # The function
    *(case(activation=name, dtype=BF16) for name in ("gelu", "gelu_tanh", "swiglu", "situ")),
    case(**SITU, limit=1.0, dtype=FP16),
    case(**BLOCK, limit=0.5, dtype=BF16),
    *(case(**scheme, gated=False, activation="gelu", bias=BF16, dtype=BF16) for scheme in SCHEMES),
    case(gated=False, activation="swiglu", limit=0.5, dtype=FP16),
    *(case(bias=bias, dtype=BF16) for bias in (FP16, FP32)),
    *(case(**scheme, weight_first=True, bias=FP32, dtype=BF16) for scheme in (NONE, TOKEN, BLOCK, MXFP4)),
    case(**TOKEN, weight_first=True, top_k=1, exact=True, dtype=BF16),
    # The choice of experts
    case(tokens=2, experts=70, top_k=64, size=(32, 16), dtype=BF16),
    case(tokens=3, experts=2048, top_k=3, size=(32, 16), dtype=BF16),
    case(tokens=300, experts=9, top_k=4, size=(16, 16), routing="skewed", skips=True, dtype=BF16),
    case(tokens=20, top_k=4, routing="repeated", size=(64, 32), dtype=BF16),
    *(case(**scheme, tokens=12, top_k=3, among=9, skips=True, live=10, dtype=BF16) for scheme in SCHEMES),
    case(**BLOCK, tokens=30, top_k=4, routing="repeated", among=9, live=28, bias=FP32, dtype=BF16),
    *(case(tokens=3, experts=experts, top_k=64, size=(16, 8), dtype=BF16) for experts in (640, 641)),
    case(tokens=40, top_k=8, experts=20, among=2048, size=(32, 16), dtype=BF16),
    case(**TOKEN, tokens=280, experts=3, among=6, live=270, size=(32, 16), dtype=BF16),
    *(case(**scheme, tokens=1, skips=True, dtype=BF16) for scheme in (NONE, TENSOR)),
    *(case(**TENSOR, live=live, dtype=BF16) for live in (-1, 0, 2**31 - 1)),
    *(case(**scheme, in_place=True, tokens=20, live=19, dtype=BF16) for scheme in (NONE, BLOCK, MXFP4)),
    *(large(**BLOCK, **DEEPSEEK, tokens=8, exact=exact, dtype=BF16) for exact in (False, True)),
    large(**BLOCK, **QWEN, tokens=128, routing="skewed", skips=True, exact=True, dtype=BF16),
    large(tokens=512, experts=40, top_k=8, size=(264, 72), routing="skewed", in_place=True, dtype=BF16),
    # Hopper sums y in bands: whole and partial ones, after both products in one launch and in two.
    # The first two are of a size for a wave model's few SMs.
    case(tokens=50, experts=9, top_k=4, size=(1288, 64), live=47, skips=True, dtype=BF16),
    case(tokens=30, experts=9, top_k=6, size=(1096, 64), in_place=True, dtype=FP16),
    large(tokens=420, experts=130, top_k=11, size=(2312, 64), skips=True, dtype=FP16),
    large(**BLOCK, **DEEPSEEK, tokens=1024, live=1001, in_place=True, exact=True, dtype=BF16),
    large(tokens=700, experts=130, top_k=11, size=(2312, 64), skips=True, among=150, bias=FP32, dtype=BF16),
    large(**TOKEN_INT8, **QWEN, tokens=600, routing="skewed", exact=True, dtype=BF16),
    large(**BLOCK, **DEEPSEEK, tokens=2048, exact=True, shuffled=True, dtype=BF16),
    large(**AITER_MXFP4, **KIMI, tokens=16, dtype=BF16),
    large(**MXFP4, **KIMI | {"experts": 112}, among=896, tokens=4096, exact=True, dtype=BF16),
    large(**QWEN, tokens=128, shuffled=True, dtype=BF16),
    large(**QWEN, tokens=1024, routing="skewed", exact=True, dtype=FP16),
    large(**TOKEN, **QWEN, tokens=32, exact=True, weight_first=True, dtype=BF16),
    large(**MIXTRAL, tokens=1024, dtype=BF16),
    large(**TENSOR, **MIXTRAL, tokens=1024, exact=True, live=1000, dtype=BF16),
    large(**TOKEN_INT8, **MIXTRAL, tokens=600, exact=True, shuffled=True, dtype=FP16),
]

SHARED = [
    case(tokens=1, size=(272, 48)),
    case(tokens=9, scheme="block", size=(384, 128), skips=True, weight_pad=16, by_column=True),
    case(tokens=140, experts=2, size=(64, 32), scheme="token", row_scales=True, shuffled=True, live=135),
    *(large(tokens=tokens, scheme="block", **DEEPSEEK) for tokens in (1, 100)),
    large(tokens=300, scheme="block", **DEEPSEEK),
]

test_moe = check_each(moe_call, in_types(LAYER))
test_a_shared_expert = check_each(moe_call, with_each(SHARED, [{"shared": True}]))


def name(scheme):
    return scheme["scheme"] + ("-int8" if "codes" in scheme else "")


@pytest.mark.parametrize("scheme", SCHEMES, ids=name)
def test_the_slack_of_an_exact_call_is_next_to_nothing(scheme):
    """The cases above would prove little if the doubt in h swamped them."""
    torch.default_generator.manual_seed(0)
    [near] = moe_call(lambda _: torch.float8_e4m3fn, size=(512, 256), exact=True, **scheme).expectations
    assert near.slack.median() < 2**-16 * near.value.abs().median()


@pytest.mark.parametrize("scheme", [NONE, TOKEN, BLOCK, MXFP4], ids=name)
def test_nan_stays_in_its_token(target, scheme):
    """An expert's tile holds the rows of many tokens."""
    call = moe_call(target.fp8_type, tokens=6, experts=2, exact=True, **scheme)
    for kernel in target.candidates(call):
        [clean], out = target.as_judged(call, kernel).expectations, call["out"]
        x = placed(call["x"])
        x[::2] = math.nan
        spoiled = call.but(x=x).expect(clean[1::2], Anything(out[::2]))
        assert spoiled.faults(target.run(spoiled, kernel)) == [], kernel


@pytest.mark.parametrize("scheme", [TENSOR, TOKEN, TOKEN_INT8, BLOCK], ids=name)
def test_tokens_of_zeros(target, scheme):
    """A scale of 0 would make NaN of them."""
    call = moe_call(target.fp8_type, **scheme)
    call["x"].zero_()
    target.check(call.but().expect(Near(call["out"], 0.0)))


@pytest.mark.parametrize("inner", [224, 192, 704, 1600])
def test_any_intermediate_size(target, inner):
    w1, w2 = Experts(filled((4, 2 * inner, 64), 1 / 64)), Experts(filled((4, 64, inner), 1 / 256))
    choices = filled((3, 2), 0.5, FP32), int32([[0, 1], [3, 1], [1, 0]])
    call = Call(tenon.moe, filled((3, 64), 1), *choices, w1, w2, out=poisoned((3, 64), BF16))
    target.check(call.expect(Near(call["out"], inner * 187 / 256 / 256)))  # silu(1) rounds to 187/256.


@pytest.mark.parametrize("sms", [1, 3])
@pytest.mark.parametrize("size", [(512, 136), (264, 512), (448, 448)], ids=str)
def test_a_block_goes_on_from_one_product_to_the_next(target, size, sms):
    """Hopper runs both in one launch, and claims the tile after a short one early. Either may be short."""
    with target.sms(sms):
        target.check(moe_call(target.fp8_type, tokens=5, experts=2, size=size))


def test_experts_are_summed_in_fp32_in_the_order_of_their_columns(target):
    """Each expert gives 32, so the weights are the terms. 2^24 + 1 is 2^24 in fp32."""
    w1, w2 = filled((3, 32, 16), 2), filled((3, 16, 16), 2**-9)  # g = u = 32, and h = 1024
    terms = [[2.0**24, 1, -(2.0**24)], [2.0**24, -(2.0**24), 1], [1 + 2.0**-20, -1, 0]]
    choices = placed(torch.tensor(terms)), int32([[0, 2, 1], [2, 1, 0], [0, 1, 2]])
    call = Call(
        tenon.moe, filled((3, 16), 1), *choices, Experts(w1), Experts(w2), out=poisoned((3, 16), BF16)
    )
    expected = torch.tensor([0, 32, 2.0**-15], dtype=BF16)[:, None].expand(3, 16)
    target.check(call.expect(Same(call["out"], expected)))


def test_groups_of_few_rows_keep_their_own_scales(target):
    """Codes are ones, token t has the scale 32 + t, and expert e has 2^e. silu(g) is g for so large a g."""
    counts = [0, 1, 8, 63, 65]
    ids = torch.repeat_interleave(torch.tensor(counts))[:, None]
    row_scales, expert_scales = 32.0 + torch.arange(len(ids))[:, None], 2.0 ** torch.arange(5)[:, None, None]
    w1 = Experts(filled((5, 32, 576), 1, target.fp8), filled((5, 1, 5), 1 / 576, FP32))
    w2 = Experts(filled((5, 576, 16), 1, target.fp8), placed(expert_scales.expand(5, 5, 1)))
    call = Call(
        tenon.moe,
        *(filled((len(ids), 576), 1, target.fp8), filled(ids.shape, 1, FP32), placed(ids.int()), w1, w2),
        scheme="block",
        x_scale=placed(row_scales.expand(-1, 5)),
        out=poisoned((len(ids), 576), BF16),
    )
    value = 16 * row_scales.square() * 2.0**ids
    target.check(call.expect(Near(call["out"], value, 16 * ROUNDOFF * value)))


@pytest.mark.parametrize("scheme", SCHEMES, ids=name)
def test_scratch_memory_grows_only_with_the_pairs(target, scheme):
    """A pair needs x quantised, h in two forms and y, and a few words. A plan reads no data."""
    hidden, inner = 1024, 256
    one = moe_call(target.fp8_type, tokens=1, experts=1, top_k=1, size=(hidden, inner), **scheme)

    def scratch(tokens, experts, kernel):
        with target.device:
            x, ids = torch.empty(tokens, hidden, dtype=BF16), torch.empty(tokens, 8, dtype=torch.int32)
            arguments = {
                "x": x,
                "weights": torch.empty(tokens, 8),
                "ids": ids,
                "scheme": one["scheme"],
                "out": x,
            }
            for w in ("w1", "w2"):
                parts = (
                    t if t is None else torch.empty(experts, *t.shape[1:], dtype=t.dtype) for t in one[w]
                )
                arguments[w] = Experts(*parts)
        return target.plan_in_place(tenon.moe, arguments, kernel).workspace_bytes

    for kernel in set(target.candidates(one)) - {
        "gpu.moe_gemv",
        "hopper.moe_stream",
    }:  # Those limit the tokens.
        small, big = (scratch(tokens, 256, kernel) for tokens in (4096, 40960))
        assert 0 < big <= 10.01 * small, kernel
        assert big <= 40960 * 8 * (3 * hidden + 3 * inner + 256), kernel
        assert scratch(40960, 8, kernel) >= 0.98 * big, kernel


@pytest.mark.once_per_device
@pytest.mark.parametrize(
    ("settings", "name", "shape"),
    [
        ({}, "w1.weight", (4, 512, 128)),
        ({}, "w1.weight", (4, 160, 512)),
        ({}, "w2.weight", (4, 256, 512)),
        ({}, "w2.weight", (3, 512, 256)),
        ({"scheme": "token"}, "w1.scales", (4, 1, 512)),
        ({"scheme": "token"}, "w1.scales", (4, 2, 1)),
        ({"scheme": "tensor"}, "w2.scales", (1, 1, 1)),
        ({"scheme": "block"}, "w1.scales", (4, 512, 1)),
        ({"scheme": "block"}, "w2.scales", (4, 2, 4)),
        ({"scheme": "block", "quantised_x": True}, "x_scale", (5, 1)),
        ({"scheme": "token", "quantised_x": True}, "x_scale", (5, 4)),
        ({"scheme": "mxfp4"}, "w1.weight", (4, 512, 512)),
        ({"scheme": "mxfp4"}, "w2.scales", (4, 512, 16)),
        ({"scheme": "mxfp4", "shuffled_scales": True}, "w2.scales", (4, 512, 8)),
        ({"scheme": "mxfp4", "shuffled_scales": True}, "w2.scales", (2016, 8)),
        ({"scheme": "mxfp4", "shuffled_scales": True}, "w1.scales", (2048, 24)),
    ],
    ids=str,
)
def test_experts_of_the_wrong_shape(target, settings, name, shape):
    call = moe_call(target.fp8_type, size=(512, 256), **settings)
    wrong = call.with_field(name, poisoned(shape, call.tensors()[name].dtype))
    refuses(target, wrong, re.escape(f"{name} has shape {list(shape)}"))


@pytest.mark.once_per_device
def test_mxfp4_experts_need_whole_groups(target):
    call = moe_call(target.fp8_type, scheme="mxfp4", size=(64, 32), gated=False)
    call = call.with_field("w1.weight", call["w1"].weight[:, :16])
    call = call.with_field("w1.scales", call["w1"].scales[:, :16])
    call = call.with_field("w2.weight", call["w2"].weight[..., :8])
    refuses(target, call, r"w2.weight has shape \[4, 64, 8\]")
