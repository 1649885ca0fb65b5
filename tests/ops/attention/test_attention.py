"""Attention over packed and paged keys, and the merge, against the reference."""

import math

import pytest

from tenon._testing.attention import merge_call, paged_call, varlen_call
from tenon._testing.cache import LAYOUTS
from tenon._testing.judge import Anything
from tenon._testing.memory import BF16, FP16, FP32, Mirror
from tests.ops.attention.cases import FULL_STEP, MIXED_STEP
from tests.support.cases import case, check_each, in_types, large

HEAD_SIZES = (32, 64, 80, 96, 128, 160, 192, 256, 320, 512)
PAGES = (1, 3, 8, 16, 48, 128, 256)

VARLEN = [
    case(q_lens=[1], heads=(1, 1)),
    # Either side of the tiles of 16, 64 and 128 queries, and of 32, 64 and 128 keys
    case(q_lens=[15, 16, 17, 31, 32, 33], causal=True),
    case(q_lens=[63, 64, 65], heads=(2, 1), size=128, causal=True),
    case(q_lens=[127, 128, 129], heads=(1, 1), size=128, causal=True),
    case(q_lens=[17, 129, 64, 3], kv_lens=[127, 65, 128, 257], heads=(1, 1), size=128),
    case(q_lens=[300], heads=(2, 2), causal=True, lse=False),
    case(q_lens=[70], kv_lens=[650], heads=(2, 1), size=128, causal=True),
    # Either side of a tile of 256 packed rows, for each width of head, with several bands of KV heads
    *(
        case(q_lens=[127, 129], heads=(2, 1), size=size, v_size=v_size, causal=True, dtype=BF16)
        for size, v_size in [(64, 64), (128, 128), (192, 128), (256, 256)]
    ),
    case(q_lens=[300, 5, 40], heads=(11, 11), size=32, causal=True, dtype=BF16),
    # With more queries than keys, the first causal rows see nothing.
    case(q_lens=[150, 5], kv_lens=[10, 2], heads=(2, 1), size=128, causal=True),
    case(q_lens=[0, 20, 0, 7, 70, 0], kv_lens=[9, 40, 0, 0, 70, 0], size=128, causal=True, margin=3),
    case(q_lens=[1, 2, 3, 0] * 35, heads=(2, 1), causal=True),
    *(case(q_lens=[70, 3], kv_lens=[135, 40], heads=(2, 1), size=size, causal=True) for size in HEAD_SIZES),
    case(q_lens=[130, 9], kv_lens=[140, 70], heads=(2, 2), size=192, v_size=128, causal=True),
    case(q_lens=[40], size=64, v_size=128),
    case(q_lens=[40], size=128, v_size=40),
    *(case(q_lens=[35, 3], size=size, heads=(2, 1), causal=True) for size in (1, 8, 36, 77, 250, 509)),
    *(
        case(q_lens=[29, 2], kv_lens=[45, 70], heads=heads, causal=True)
        for heads in [(3, 3), (6, 2), (7, 1), (16, 2)]
    ),
    case(q_lens=[200, 9], heads=(1, 1), size=128, causal=True, window=(70, -1)),
    case(q_lens=[140], kv_lens=[400], heads=(2, 1), window=(33, 20)),
    case(q_lens=[140], kv_lens=[60], heads=(2, 1), window=(-1, 5)),
    case(q_lens=[140], heads=(2, 1), window=(10, -1)),
    case(q_lens=[70, 3], window=(0, 0)),
    # Each end of a window falls just before, on and just after the edge of a tile.
    *(
        case(q_lens=[2] * 5, kv_lens=[*range(383, 388)], heads=(1, 1), size=size, window=(255, 0), page=page)
        for size, page in [(64, 16), (128, None), (256, None)]
    ),
    case(q_lens=[40], window=(8, 8), causal=True),
    case(q_lens=[40], window=(2**31 - 1, 2**31 - 1)),
    case(q_lens=[70, 9], size=128, soft_cap=3.0, causal=True),
    case(q_lens=[70, 9], soft_cap=50.0, scale=0.3),
    case(q_lens=[70, 9], heads=(2, 1), size=192, v_size=128, alibi=True, causal=True),
    case(q_lens=[70, 9], heads=(2, 1), size=256, soft_cap=30.0, causal=True),
    case(q_lens=[70, 9], kv_lens=[140, 4], size=128, alibi=True),
    case(q_lens=[70, 9], kv_lens=[140, 30], alibi="batch", causal=True),
    case(q_lens=[70, 9], kv_lens=[140, 4], size=128, sinks=True, causal=True),
    case(q_lens=[135], heads=(2, 1), causal=True, window=(40, 0), soft_cap=5.0, alibi=True, sinks=True),
    case(q_lens=[70], kv_lens=[200], heads=(2, 1), q_std=40.0, causal=True),
    case(q_lens=[40], scale=0.0, causal=True),
    case(q_lens=[40], scale=-0.2, causal=True),
    case(q_lens=[1, 70, 2, 1, 20], kv_lens=[30, 70, 9, 5, 66], size=128, causal=True, min_query_len=2),
    case(q_lens=[1, 70, 2, 1, 20], kv_lens=[30, 70, 9, 5, 66], causal=True, max_query_len=1),
    case(q_lens=[1, 70, 2, 21, 20], causal=True, min_query_len=2, max_query_len=20),
    case(q_lens=[1, 70, 2, 21, 20], causal=True, min_query_len=2, max_query_len=20, may_skip=False),
    *(
        case(q_lens=[70, 1, 9], kv_lens=[80, 300, 9], size=128, fp8_q=True, q_scales=q, fp8=True, scales=kv)
        for q, kv in [("scalar", "scalar"), ("kv_head", None), ("row", "token")]
    ),
    case(q_lens=[70, 9], fp8_q="other", q_scales=None, size=37, offset=1, margin=2),
    case(q_lens=[70, 9], size=192, v_size=128, fp8="other", scales="token_by_head", page=16, causal=True),
    case(q_lens=[3], kv_lens=[0], fp8=True, scales="token"),
    case(q_lens=[70, 9], size=128, causal=True, qkv=True, lse="transposed", margin=2),
    case(q_lens=[70, 9], size=128, causal=True, pad=8),
    case(q_lens=[70, 9], causal=True, pad=3),
    case(q_lens=[70, 9], causal=True, offset=1),
    *(case(q_lens=[70, 3], kv_lens=[270, 50], heads=(2, 1), size=128, page=p, causal=True) for p in PAGES),
    case(q_lens=[40, 5], kv_lens=[300, 5], heads=(2, 1), page=64, causal=True, window=(50, 0)),
    case(q_lens=[40, 0, 5], kv_lens=[100, 9, 0], heads=(2, 1), page=32, size=192, v_size=128),
    large(q_lens=[1024] * 16, heads=(32, 8), size=128, causal=True, max_query_len=1024, dtype=BF16),
    large(q_lens=[16384], heads=(8, 2), size=128, causal=True, dtype=BF16),
    large(q_lens=[4096, 1, 777, 0, 2049], heads=(28, 4), size=128, causal=True, qkv=True, dtype=FP16),
    large(q_lens=[2000, 1500], heads=(16, 16), size=192, v_size=128, causal=True, dtype=BF16),
    large(
        q_lens=[3000, 500], heads=(16, 8), size=256, causal=True, window=(1023, 0), soft_cap=50.0, dtype=BF16
    ),
    large(q_lens=[2500, 900], heads=(64, 8), causal=True, window=(127, 0), sinks=True, dtype=BF16),
    large(q_lens=[3000, 500], heads=(8, 2), size=512, causal=True, dtype=BF16),
    large(q_lens=[4096, 777], heads=(16, 4), size=128, fp8_q=True, fp8=True, scales="scalar", dtype=BF16),
    large(q_lens=[1500] * 3, heads=(20, 20), size=80, alibi=True, dtype=FP16),
    large(
        q_lens=[2048, 300], kv_lens=[6000, 4097], heads=(32, 8), size=128, page=16, causal=True, dtype=BF16
    ),
]

MIXED = {"q_lens": [1, 4, 70, 0, 5, 16, 17, 1], "kv_lens": [150, 90, 70, 0, 5, 200, 60, 1], "heads": (4, 1)}

PAGED = [
    # Either side of each bound between a mixed kernel's parts
    case(**MIXED, sinks=True),
    case(**MIXED, fp8=True, scales="scalar", window=(40, 0)),
    case(**MIXED, min_query_len=4, max_query_len=17),
    case(**MIXED, max_query_len=16),
    # A wrong hint, as in a graph that was captured on another batch
    *(case(**MIXED_STEP, heads=(2, 1), max_query_len=hint, may_skip=False, dtype=BF16) for hint in (1, 8)),
    *(
        case(**MIXED, fp8_q=True, q_scales=q, fp8=kv is not None, scales=kv, spare_tokens=2)
        for q, kv in [("scalar", "scalar"), ("row", "token"), ("kv_head", None)]
    ),
    case(kv_lens=[700, 9], fp8_q=True, q_scales="kv_head", fp8=True, soft_cap=3.0, alibi=True, sinks=True),
    case(kv_lens=[70, 9], fp8_q="other", fp8=True, fp8_out=True, out_scale=0.01, size=20),
    case(kv_lens=[600, 40], q_lens=[1, 20], heads=(4, 1), size=512, fp8=True, scales="token", sinks=True),
    case(kv_lens=[70, 40], q_lens=[2, 20], heads=(2, 1), size=512, v_size=64, layout="shuffled"),
    *(
        large(**FULL_STEP, heads=heads, size=size, max_query_len=1, may_skip=False, dtype=BF16, **types)
        for heads, size in [((32, 8), 128), ((16, 16), 64), ((16, 1), 512)]
        for types in [{}, {"fp8": True, "scales": "token"}, {"fp8": True, "scales": "scalar", "fp8_q": True}]
    ),
    large(q_lens=[1] * 50 + [4] * 12 + [1024, 17], kv_lens=[4096] * 64, heads=(32, 4), size=128, dtype=BF16),
    *(case(layout=layout, kv_lens=[1, 31, 32, 33, 150], size=128) for layout in LAYOUTS),
    *(
        case(layout=layout, kv_lens=[63, 0, 65, 129], size=128, fp8=True, scales="scalar")
        for layout in LAYOUTS
    ),
    *(case(layout=layout, kv_lens=[100, 7], page=48, fp8="other", scales="token") for layout in LAYOUTS),
    *(case(layout=layout, kv_lens=[140, 20], q_lens=[70, 3], heads=(2, 1), size=128) for layout in LAYOUTS),
    *(
        case(layout=layout, kv_lens=[90], q_lens=40, heads=(2, 1), fp8=True, scales="token")
        for layout in LAYOUTS
    ),
    *(case(layout=layout, kv_lens=[70, 3], size=192, v_size=128, offset=1) for layout in LAYOUTS),
    *(case(page=page, kv_lens=[257, 128, 5]) for page in PAGES),
    *(case(page=page, kv_lens=[140, 5], layout="classic") for page in (1, 3, 8, 128)),
    *(case(page=page, kv_lens=[140, 5], layout="shuffled") for page in (8, 256)),
    *(case(size=size, kv_lens=[70, 17]) for size in (*HEAD_SIZES, 1, 20, 77)),
    *(
        case(size=size, kv_lens=[70, 17], fp8=True, scales="scalar", layout="hnd")
        for size in (24, 80, 256, 35)
    ),
    case(size=256, kv_lens=[70, 17], layout="shuffled", fp8=True, scales="token_by_head"),
    case(size=96, v_size=37, kv_lens=[70, 17], layout="classic"),
    case(size=192, v_size=128, kv_lens=[70, 17], layout="packed"),
    *(
        case(heads=heads, kv_lens=[70, 33])
        for heads in [(1, 1), (3, 3), (8, 1), (18, 2), (16, 1), (34, 2), (71, 1)]
    ),
    # Few long sequences are split, and ragged ones balanced.
    case(kv_lens=[4100], heads=(4, 1), size=128),
    case(kv_lens=[3, 2500, 0, 700, 64], heads=(2, 1), sinks=True),
    case(kv_lens=[1500, 600], heads=(2, 1), fp8=True, scales="token", q_lens=3, layout="shuffled"),
    case(kv_lens=[40, 5], spare_pages=2000),
    case(kv_lens=[32, 16], spare_pages=0),
    case(kv_lens=[(7 * b) % 45 for b in range(300)], heads=(2, 1), size=32),
    case(kv_lens=[0, 0]),
    case(kv_lens=[0, 9], sinks=True),
    case(kv_lens=[66, 130, 2], q_lens=4, size=128),
    case(kv_lens=[66, 130], q_lens=5, heads=(8, 2), causal=False),
    case(kv_lens=[66, 9, 130, 1, 0], q_lens=[2, 0, 7, 1, 1], spare_tokens=3, max_query_len=7),
    case(kv_lens=[66, 90, 130], q_lens=[1, 40, 1], max_query_len=1),
    case(kv_lens=[66, 90, 130], q_lens=[1, 40, 1], min_query_len=2, layout="packed"),
    case(kv_lens=[1000, 130, 20], window=(127, 0), size=128),
    case(kv_lens=[1400, 70], window=(700, 0), heads=(2, 1), page=3, q_lens=2),
    case(kv_lens=[200, 49], window=(0, 0), layout="shuffled"),
    case(
        kv_lens=[200, 49], window=(20, 1), q_lens=4, causal=False, layout="classic", fp8=True, scales="token"
    ),
    case(kv_lens=[300], q_lens=[100], window=(60, 0), heads=(2, 1), size=128, layout="packed"),
    case(kv_lens=[700, 9], soft_cap=3.0, scale=0.2, fp8=True, scales="scalar"),
    case(kv_lens=[700, 9], alibi=True, q_lens=2),
    case(kv_lens=[700, 9], alibi="batch", sinks=True, soft_cap=30.0, window=(400, 0), lse="transposed"),
    case(kv_lens=[900, 9], q_std=40.0, lse=False),
    case(kv_lens=[900, 9], fp8=True, scales="token", v_std=1e-3),
    case(kv_lens=[70, 9], fp8="other"),
    case(kv_lens=[70, 9], fp8=True, scales=("token", "scalar"), layout="classic", page=8),
    case(kv_lens=[70, 9], fp8=True, scales=(None, "token"), layout="classic", page=3),
    case(kv_lens=[150, 20], q_lens=[70, 0], heads=(2, 1), size=192, v_size=128, fp8=True, scales="scalar"),
    case(kv_lens=[70, 9], scales="scalar"),
    case(kv_lens=[90], q_lens=70, heads=(2, 1), size=128, scales="scalar", out_scale=0.3),
    case(kv_lens=[900, 0, 9], fp8_out=True, out_scale=0.003),
    case(kv_lens=[70, 9], fp8_out="other", size=37),
    case(kv_lens=[90], q_lens=70, heads=(2, 1), size=128, fp8_out=True, out_scale=0.02),
    case(kv_lens=[70, 9], pad=8),
    case(kv_lens=[70, 9], pad=3, fp8=True, scales="scalar"),
    large(kv_lens=[8192], heads=(32, 8), size=128, dtype=BF16),
    large(kv_lens=[8192] * 8, heads=(32, 8), size=128, layout="shuffled", dtype=BF16),
    large(
        kv_lens=[(613 * b) % 2048 for b in range(64)], heads=(32, 8), size=128, layout="packed", dtype=FP16
    ),
    large(kv_lens=[100 + b for b in range(160)], heads=(32, 8), size=128, layout="classic", dtype=BF16),
    large(
        kv_lens=[4096] * 8, heads=(64, 8), size=128, fp8=True, scales="scalar", layout="shuffled", dtype=BF16
    ),
    large(kv_lens=[131072, 5, 3000], q_lens=4, heads=(8, 1), size=128, fp8=True, scales="token", dtype=FP16),
    large(kv_lens=[9000, 300] * 4, heads=(16, 8), size=256, page=1, window=(4095, 0), dtype=BF16),
    large(
        kv_lens=[5000, 900, 2048],
        q_lens=[1500, 1, 2048],
        heads=(32, 8),
        size=128,
        layout="packed",
        dtype=BF16,
    ),
    large(kv_lens=[4000, 900], q_lens=[1500, 700], heads=(32, 8), size=128, page=128, fp8=True, dtype=BF16),
]

MERGE = [
    *(case(shape=(9, 3, size), empties=True) for size in (1, 20, 64, 128, 512, 577)),
    case(shape=(70, 5, 80), lse=False),
    case(lse="transposed", pad=8),
    case(pad=1, offset=1),
    case(lse_std=200.0),
    *(case(shape=(12, 3, 256), in_place=side, empties=True) for side in "ab"),
    case(shape=(3, 2, 1100), in_place="a", lse="transposed"),
    *(case(tokens_with_a=count, empties=True) for count in (0, 4, 9)),
    case(out_scale=0.3),
    case(fp8_out=True, out_scale=0.004, empties=True),
    case(shape=(9, 3, 37), fp8_out="other"),
    large(shape=(8192, 32, 128), empties=True, in_place="a", dtype=BF16),
]

test_varlen_attention = check_each(varlen_call, in_types(VARLEN))
test_paged_attention = check_each(paged_call, in_types(PAGED))
test_merge_attention = check_each(merge_call, in_types(MERGE, (BF16, FP16, FP32)))


@pytest.mark.parametrize("size", [64, 128])
def test_nan_stays_in_its_sequence(target, size):
    """A tile that runs past the end of a sequence holds the next one's rows."""
    call = varlen_call(q_lens=[5, 70, 9], size=size, causal=True, lse=False)
    [clean], out = call.expectations, call["out"]
    for name in "qkv":
        call[name][:5] = call[name][75:] = math.nan
    target.check(call.but().expect(clean[5:75], Anything(out[:5]), Anything(out[75:])))


@pytest.mark.parametrize("build", [varlen_call, paged_call])
@pytest.mark.parametrize(("fp8", "dtype"), [(False, FP16), (True, BF16)])
def test_fp8_queries_give_the_type_of_the_keys_or_bf16(target, build, fp8, dtype):
    call = build(fp8_type=target.fp8_type, fp8_q=True, fp8=fp8, dtype=dtype, lse=False)
    with target.force():
        out = call.operator(**Mirror(target.device)(call.without("out")))
    assert out.dtype == dtype
    assert not call.expectations[0].fault(out.cpu())
