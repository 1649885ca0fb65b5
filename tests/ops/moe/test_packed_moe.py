"""The expert layer with packed weights."""

import pytest

from tenon._testing.memory import BF16, FP16, FP32
from tenon._testing.packed import packed_moe_call
from tests.ops.gemm.test_packed import FORMATS
from tests.support.cases import case, check_each, in_types, large, with_each
from tests.support.errors import refuses

test_every_format = check_each(
    packed_moe_call,
    [
        *in_types(
            with_each([case(tokens=24, experts=3, top_k=1, routing=[1, 3, 20], size=(160, 48))], FORMATS)
        ),
        *with_each([case(tokens=2, size=(70, 22), pad=1, offset=1, bias=FP32)], FORMATS),
        *with_each([case(tokens=2, size=(256, 128))], FORMATS),
        *(case(tokens=2, experts=20, top_k=k, size=(64, 32), dtype=BF16, skips=True) for k in (11, 16, 17)),
        case(size=(33, 9), group=0, zeros=True, gated=False, weight_first=True),
        case(tokens=70, experts=2, size=(64, 80), activation="swiglu", limit=7.0, bias=BF16, format="mxfp4"),
        case(among=7, skips=True, live=3, in_place=True, activation="situ", beta=4.0, linear_beta=25.0),
        case(dtype=FP16, loud=True),
        *(
            large(tokens=tokens, experts=16, top_k=4, size=size, **form)
            for tokens in (1, 40, 600)
            for size, form in (
                ((2880, 2880), {"format": "mxfp4", "bias": BF16}),
                ((7168, 256), {"group": 32}),
            )
        ),
    ],
)


@pytest.mark.once_per_device
def test_two_formats_are_refused(target):
    call, other = (packed_moe_call(target.fp8_type, format=kind) for kind in ("int4", "mxfp4"))
    refuses(target, call.but(w2=other["w2"]), "w2.format is not w1's")
