"""Hopper's GEMMs hold a mainloop for each width of wgmma, and a plan reaches only one of them."""

import pytest
import torch

import tenon
from tenon._testing.gemm import gated_linear_call, linear_call, scaled_linear_call
from tenon._testing.memory import BF16, FP16, FP32
from tenon._testing.packed import packed_linear_call, packed_moe_call
from tests.ops.gemm.test_packed import FORMATS

TILES = [(64, width) for width in range(16, 129, 16)] + [(128, width) for width in range(48, 257, 16)]
TOKENS = (9, 27, 50, 90, 121)

pytestmark = pytest.mark.only_on("gpu", "model", reason="only Hopper has wgmma")


def check_pinned(target, call, kernel, **pins):
    if kernel not in target.kernels:
        pytest.skip("only Hopper has wgmma")
    with tenon.force(**pins):
        steps = [step for step in target.configurations(call, every=True) if step.kernel == kernel]
    assert steps
    target.check(call, steps)


def check_tile(target, call, tile, **pins):
    check_pinned(
        target, call, "hopper.linear_stream" if tile[0] == 64 else "hopper.linear_tiled", tile=tile, **pins
    )


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_width_in_16_bits(target, tile):
    """With one SM, a block stores a tile while it multiplies the next."""
    width = tile[1]
    with target.sms(1):
        check_tile(target, linear_call(19, 3 * width - 8, 72, BF16, bias=True), tile, cluster=1)
    check_tile(target, linear_call(3, width + 16, 136, FP16, shuffled=True), tile, cluster=2)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_width_with_an_activation(target, tile):
    """With one SM, a tile is activated during the next, or after it if K is short. The last is narrow."""
    with target.sms(1):
        call = gated_linear_call(19, tile[1] + 8, 136, FP16 if tile[1] % 32 else BF16)
        check_pinned(target, call, "hopper.gated_linear", tile=tile, cluster=1)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_width_in_8_bits(target, tile):
    """Tiles start inside blocks of scales, and K is an odd and an even number of blocks."""
    width = tile[1]
    for k in (256, 272):
        check_tile(
            target,
            scaled_linear_call(target.fp8_type, 11, 2 * width + 120, k, scales="block"),
            tile,
            cluster=1,
        )
    call = scaled_linear_call(target.fp8_type, 5, width + 3, 144, torch.int8, bias=FP32, out=FP32)
    check_tile(target, call, tile, cluster=2)


@pytest.mark.parametrize("width", range(48, 257, 16))
def test_every_width_with_the_operands_swapped(target, width):
    def check(call, **pins):
        check_pinned(target, call, "hopper.linear_transposed", tile=(width, 128), **pins)

    with target.sms(1):
        check(linear_call(2 * width - 3, 136, 72, BF16, bias=True), cluster=1)
    check(linear_call(width + 1, 208, 136, FP16, shuffled=True), cluster=2)
    check(scaled_linear_call(target.fp8_type, width - 7, 24, 272, bias=FP32))
    check(scaled_linear_call(target.fp8_type, width + 9, 72, 144, torch.int8), cluster=2)


@pytest.mark.parametrize("width", [48, 112, 256])
def test_every_split_of_k(target, width):
    """Each split owns some of a tile's warps. The sums of the widest tile take the stages' place."""
    tile, n = (128, width), 2 * width - 8
    check_tile(target, linear_call(121, n, 520, BF16, bias=True), tile)
    check_tile(target, scaled_linear_call(target.fp8_type, 37, n, 1040, scales="block", out=FP32), tile)
    swapped = scaled_linear_call(target.fp8_type, width - 7, 200, 1040, torch.int8)
    check_pinned(target, swapped, "hopper.linear_transposed", tile=(width, 128))


def test_equal_rows_of_a_split_k_get_equal_bits(target):
    """Different splits own them, and all must add in the same order."""
    call = scaled_linear_call(target.fp8_type, 128, 48, 1024, scales="block", out=FP32)
    for part in call["x"]:
        part[1:] = part[0].clone()
    if "hopper.linear_tiled" not in target.kernels:
        pytest.skip("only Hopper has wgmma")
    with tenon.force(tile=(128, 48), splits=4):
        out = target.run(call, "hopper.linear_tiled").fetch(call["out"])
    assert out.isfinite().all()
    assert torch.equal(out, out[:1].expand_as(out))


@pytest.mark.parametrize("k", [192, 256, 448])
def test_warpgroups_end_their_tiles_in_turn(target, k):
    """From four K blocks. The last tile of rows has nothing for the second warpgroup."""
    with target.sms(2):
        check_tile(target, linear_call(2 * 128 + 9, 520, k, BF16, bias=True), (128, 256), splits=1)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("form", FORMATS, ids=lambda form: f"{form['format']}-{form.get('group')}")
def test_every_width_of_packed_weights(target, form, dtype):
    for m, rows in zip(TOKENS, (256, 192, 128, 64, 64), strict=True):
        call = packed_linear_call(target.fp8_type, m=m, n=rows + 6, k=160, dtype=dtype, **form)
        check_pinned(target, call, "hopper.packed_linear", tile=(128, rows), splits=1 + m % 2)
    layer = {"tokens": sum(TOKENS), "experts": len(TOKENS), "top_k": 1, "routing": TOKENS, "size": (40, 16)}
    check_pinned(
        target,
        packed_moe_call(target.fp8_type, dtype=dtype, **layer, **form),
        "hopper.packed_moe",
        tile=(128, 256),
    )


def test_the_last_round_of_packed_weights_goes_apart(target):
    """On four SMs, the first round is 256 rows of x."""
    with target.sms(4):
        call = packed_linear_call(target.fp8_type, m=2 * 128 + 70, n=300, k=256, bias=FP32)
        check_pinned(target, call, "hopper.packed_linear_tail")
