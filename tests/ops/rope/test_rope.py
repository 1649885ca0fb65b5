"""RoPE, alone and fused with the cache write, against the reference and against each other."""

import pytest

import tenon
from tenon._testing.cache import LAYOUTS
from tenon._testing.call import Call
from tenon._testing.judge import Same
from tenon._testing.memory import BF16, FP16, FP32
from tenon._testing.rope import rope_and_cache_call, rope_call
from tests.support.cases import case, check_each, in_types, large

ROPE = [
    *(case(size=size, style=style) for size in (2, 32, 80, 128, 256, 512) for style in ("neox", "gptj")),
    case(tokens=1, heads=(32, 8), size=128, table=FP32),
    case(tokens=70, heads=(3, 1), size=96, table=FP32, style="gptj", in_place=True),
    case(heads=(3,)),
    case(size=128, width=64),
    case(size=128, width=32, tail=True, in_place=True),
    case(size=192, width=64, tail=True, style="gptj"),
    case(size=512, width=64, tail=True, style="gptj", heads=(2, 1)),
    case(size=301, width=270, tail=True, in_place=True),
    case(size=80, width=20),
    case(size=37, width=10, tail=True),
    case(size=37, width=10, tail=True, style="gptj", in_place=True),
    case(per_element=True),
    case(per_element=True, style="gptj", table=FP32),
    case(size=100, width=24, per_element=True, tail=True),
    case(offsets=True),
    case(wild=True),
    case(wild=True, offsets=True, style="gptj"),
    case(qkv=True, in_place=True),
    case(pad=8),
    case(pad=1, in_place=True),
    case(offset=1, qkv=True),
    case(axes=3, size=256, width=64, norm="qk"),
    case(axes=3, size=128, tokens=70, style="gptj", table=FP32, offsets=True, in_place=True),
    case(axes=4, size=512, per_element=True, wild=True),
    case(axes=1, size=37, width=10, tail=True, style="gptj", per_element=True),
    large(tokens=8192, heads=(32, 8), size=128, qkv=True, in_place=True, dtype=BF16),
]

FUSED = [
    *(case(layout=layout, size=128, zeros=True, skips=True, tokens=9) for layout in LAYOUTS),
    *(case(layout=layout, fp8=True, scales="scalar", style="gptj") for layout in LAYOUTS),
    case(tokens=1, heads=(32, 8), size=128, qkv=True, in_place=True, table=FP32),
    case(tokens=70, heads=(3, 1), size=32, page=3, k_out=False),
    case(size=256, page=1, per_element=True, offsets=True, wild=True),
    case(size=192, v_size=128, width=64, tail=True, layout="packed"),
    case(size=96, width=24, fp8="other", scales="token", layout="shuffled"),
    case(size=50, v_size=7, width=10, zeros=True, fp8=True, scales="token_by_head"),
    case(spare_tokens=3, zeros=True, skips=True, in_place=True),
    case(offset=1, pad=1, zeros=True),
    case(axes=3, size=128, skips=True, spare_tokens=2),
    large(tokens=8192, heads=(32, 8), size=128, qkv=True, in_place=True, zeros=True, dtype=BF16),
]

FUSED_WITH_NORM = [
    case(norm="qk", heads=(8, 2), size=128, qkv=True, in_place=True, layout="packed"),
    case(norm="qk", size=256, fp8=True, scales="token", zeros=True, skips=True, table=FP32),
    case(norm="qk", size=80, width=32, style="gptj", norm_eps=0.1, layout="classic"),
    case(norm="qk", size=38, offset=1, fp8=True, scales="scalar", k_out=False),
    case(norm="qk", size=512, heads=(3, 1), width=128, fp8=True, scales="token", skips=True),
    case(norm="q"),
    case(norm="k", size=32, v_size=128),
    large(norm="qk", tokens=4099, heads=(32, 8), size=128, fp8=True, scales="scalar", dtype=FP16),
]

test_rope = check_each(rope_call, in_types(ROPE))
test_rope_and_cache = check_each(rope_and_cache_call, in_types(FUSED + FUSED_WITH_NORM))


@pytest.mark.parametrize("settings", in_types(FUSED))
def test_fusing_changes_no_byte(target, settings):
    fused = rope_and_cache_call(target.fp8_type, **settings).but(k_out=None, zeros=None)
    q, k, cache = fused["q"], fused["k"], fused["cache"]
    rotated = target.run(Call(tenon.rope, q, k, fused["rotation"], q_out=q, k_out=k))
    written = target.run(Call(tenon.write_cache, rotated.fetch(k), fused["v"], cache, fused["slots"]))
    parts = [part for part in (cache.k, cache.v, cache.k_scale, cache.v_scale) if part is not None]
    fused.expect(Same(fused["q_out"], rotated.fetch(q)), *(Same(part, written.fetch(part)) for part in parts))
    target.check(fused)


@pytest.mark.parametrize(
    ("name", "place", "value"), [("axes", 5, 3), ("axes", 0, -1), ("positions", (2, 4), 50)]
)
def test_checked_indices_cover_every_axis(name, place, value):
    call = rope_call(axes=3)
    getattr(call["rotation"], name)[place] = value
    with tenon.check_indices(), pytest.raises(ValueError, match=f"{name} holds {value} at"):
        call.operator(**call.arguments)


def test_sections_follow_each_other_or_take_turns():
    assert tenon.section_axes([1, 2, 3]).tolist() == [0, 1, 1, 2, 2, 2]
    assert tenon.section_axes([4, 2, 1], interleaved=True).tolist() == [0, 1, 2, 0, 1, 0, 0]
    with pytest.raises(ValueError, match=r"sections is \[2, -1\]"):
        tenon.section_axes([2, -1])
