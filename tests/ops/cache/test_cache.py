"""The write to a paged cache, in every layout."""

from tenon._testing.cache import LAYOUTS, write_cache_call
from tenon._testing.memory import BF16
from tests.support.cases import case, check_each, in_types, large

WRITE_CACHE = [
    *(case(layout=layout, tokens=21, size=128, skips=True) for layout in LAYOUTS),
    *(case(layout=layout, tokens=21, fp8=True, scales="scalar") for layout in LAYOUTS),
    *(case(layout=layout, size=80, page=48, fp8="other", scales="token", skips=True) for layout in LAYOUTS),
    *(case(layout=layout, size=192, v_size=128, offset=1) for layout in LAYOUTS),
    case(page=1, size=32),
    case(page=3, size=256, layout="classic"),
    case(page=3, size=37, v_size=5, layout="hnd"),
    case(page=8, size=96, layout="shuffled"),
    case(page=128, size=256, fp8=True, scales="token_by_head", layout="classic"),
    case(page=256, size=21, fp8=True, scales="token"),
    case(size=32, v_size=256, fp8=True, scales="token", layout="packed"),
    case(size=512, fp8=True, scales="token", layout="shuffled"),
    case(size=64, v_size=300, fp8=True, scales="token", skips=True),
    case(fp8="other"),
    case(fp8=True, scales=("token", None)),
    case(fp8=True, scales=("scalar", "token")),
    case(scales="scalar"),
    case(qkv=True, spare_tokens=3),
    case(pad=3, cache_pad=8),
    case(cache_pad=1, layout="classic"),
    case(cache_pad=4, fp8=True, scales="scalar"),
    large(tokens=8192, heads=8, size=128, layout="shuffled", fp8=True, scales="token", dtype=BF16),
]

test_write_cache = check_each(write_cache_call, in_types(WRITE_CACHE))
