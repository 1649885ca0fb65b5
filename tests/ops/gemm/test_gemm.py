"""The linear layer and the weight shuffle against the reference."""

import math

import pytest
import torch

from tenon._testing.gemm import linear_call, shuffle_call
from tenon._testing.judge import Anything
from tenon._testing.memory import BF16, FP16, FP32
from tests.support.cases import case, check_each, in_types, large

ROW_COUNTS = (1, 7, 8, 9, 16, 17, 32, 33, 64, 100, 128, 129, 300)

LINEAR = [
    *(case(m=m, n=136, k=200, bias=m % 2 == 1) for m in ROW_COUNTS),
    *(case(m=m, n=80, k=136, bias=m % 2 == 0, shuffled=True) for m in ROW_COUNTS),
    # Either side of the tile widths, and of a step along K
    *(case(m=m, n=n, k=k) for m, n, k in [(3, 63, 56), (65, 64, 64), (5, 65, 72), (127, 129, 128)]),
    *(case(m=m, n=n, k=64, bias=True) for m, n in [(130, 175), (20, 176), (66, 177), (257, 257), (2, 353)]),
    *(case(m=m, n=n, k=k, shuffled=True) for m, n, k in [(1, 16, 8), (130, 176, 72), (40, 272, 192)]),
    # Enough tiles that Hopper picks each of its widths, for single blocks and for pairs
    case(m=3, n=9000, k=8, dtype=BF16),
    case(m=3, n=17008, k=8, shuffled=True, dtype=FP16),
    case(m=3, n=23249, k=8, bias=True, dtype=BF16),
    case(m=129, n=8456, k=8, bias=True, dtype=BF16),
    case(m=129, n=11632, k=8, shuffled=True, dtype=FP16),
    # An odd stride gives eight rows every alignment. They end at each distance from a tile's last columns.
    *(
        case(m=19, n=n, k=8, out_pad=1 - n % 2, dtype=BF16)
        for n in (*range(119, 130), 351, 703, 17007, 23295)
    ),
    # Whole and partial tiles of the portable kernel's medium and large shapes, on a wave model's few units
    *(case(m=m, n=n, k=200, bias=True, dtype=BF16) for m, n in [(380, 630), (500, 1270)]),
    *(case(m=m, n=n, k=256, shuffled=True, dtype=FP16) for m, n in [(380, 624), (500, 1264)]),
    # Long enough to be split, and to wrap a pipeline's stages
    case(m=1, n=48, k=7168),
    case(m=4, n=17, k=4104, bias=True),
    case(m=16, n=32, k=8200, shuffled=True, bias=FP32, out=FP32),
    case(m=40, n=40, k=2056, bias=True, out_pad=1),
    case(m=130, n=48, k=1096, shuffled=True),
    # A router's few columns, either side of a block's turn along K
    *(
        case(m=m, n=n, k=k, bias=True, pad=8)
        for m, n, k in [(2, 1, 8200), (2, 7, 8192), (8, 6, 4096), (3, 5, 2056)]
    ),
    # No 16-byte loads
    case(m=1, n=1, k=1),
    case(m=5, n=19, k=7, bias=True),
    case(m=2, n=33, k=2051),
    case(m=70, n=130, k=100),
    case(m=9, n=40, k=128, pad=3),
    case(m=70, n=40, k=128, offset=1),
    case(m=9, n=48, k=128, offset=4, shuffled=True),
    case(m=70, n=48, k=72, pad=1, shuffled=True),
    # Views and types
    case(m=9, n=40, k=72, pad=8, out_pad=8),
    case(m=140, n=72, k=72, pad=24, out_pad=16),
    case(m=140, n=64, k=64, out_pad=3, bias=True),
    case(m=(2, 3, 4), n=24, k=64, bias=True),
    case(m=(), n=24, k=64),
    case(m=3, n=70, k=256, bias=FP32, out=FP32),
    case(m=150, n=136, k=128, bias=FP32, out=FP32),
    case(m=150, n=67, k=128, bias=BF16, out=FP32, out_pad=1),
    case(m=6, n=64, k=128, bias=FP16, out=BF16),
    case(m=70, n=64, k=128, bias=BF16, out=FP16),
    case(m=3, n=20, k=0, bias=True),
    case(m=70, n=20, k=0),
    large(m=1, n=7168, k=2048, dtype=BF16),
    large(m=16, n=2112, k=7168, dtype=BF16),
    large(m=1, n=24576, k=1536, shuffled=True, dtype=FP16),
    large(m=16, n=7168, k=16384, bias=True, dtype=BF16),
    large(m=32, n=24576, k=4096, dtype=BF16),
    large(m=8, n=50257, k=1024, out=FP32, dtype=FP16),
    large(m=64, n=4096, k=12288, shuffled=True, dtype=BF16),
    large(m=128, n=6144, k=4096, bias=True, dtype=FP16),
    large(m=300, n=1024, k=53248, dtype=BF16),
    large(m=4096, n=2112, k=7168, dtype=BF16),
    large(m=4096, n=7168, k=2048, shuffled=True, bias=True, dtype=FP16),
    large(m=4097, n=4099, k=1032, bias=FP32, out=FP32, dtype=BF16),
    large(m=4096, n=7167, k=2048, bias=True, dtype=FP16),
    large(m=4093, n=2111, k=64, dtype=BF16),
    large(m=2000, n=3000, k=1001, dtype=BF16),
    large(m=70, n=9000, k=2051, bias=True, dtype=BF16),  # The weight is realigned in several slabs.
]

SHUFFLE = [
    case(shape=(16, 8)),
    case(shape=(48, 200), dtype=FP16),
    case(shape=(32, 48), dtype=torch.float8_e4m3fn),
    case(shape=(32, 48), dtype=torch.float8_e4m3fnuz),
    case(shape=(3, 32, 64), dtype=torch.int8),
    case(shape=(32, 12), dtype=FP32),
    case(shape=(16, 6), dtype=torch.int64),
    case(shape=(64, 64), block_rows=32, chunk_bytes=32),
    case(shape=(15, 48), block_rows=5, chunk_bytes=48),
    case(shape=(96, 64), interleave_halves=True),
    case(shape=(2, 64, 64), dtype=torch.uint8, interleave_halves=True, pad=16),
    case(shape=(32, 64), pad=3),
    case(shape=(32, 64), dtype=torch.uint8, offset=1),
    large(shape=(8, 2048, 2048), interleave_halves=True),
]

test_linear = check_each(linear_call, in_types(LINEAR))
test_shuffle_weight = check_each(shuffle_call, SHUFFLE)


@pytest.mark.parametrize("m", [5, 70])
def test_nan_stays_in_its_row_and_column(target, m):
    call = linear_call(m=m, n=24, k=72)
    [clean], out = call.expectations, call["out"]
    call["x"][1::2] = math.nan
    call["weight"][1::2] = math.nan
    target.check(call.but().expect(clean[::2, ::2], Anything(out[1::2]), Anything(out[:, 1::2])))
