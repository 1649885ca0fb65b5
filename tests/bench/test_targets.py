"""The declared targets: their work, and that each contender's check tells right from wrong."""

import sys
import types

import pytest
import torch

from tenon import reference
from tenon.bench.check import WrongResultError
from tenon.bench.targets import TARGETS, rope
from tenon.bench.targets.attention import Decode, Prefill
from tenon.bench.targets.gemm import Product
from tenon.bench.targets.norm import Rows
from tenon.ops.cache import KvCache

CPU = torch.device("cpu")

SMALL_SHAPES = {
    "norm-large": Rows(3, 200),
    "norm-small": Rows(1, 64),
    "rope-cache": rope.Tokens(3),
    "linear-decode": Product(1, 48, 64),
    "linear-prefill": Product(40, 48, 64),
    "linear-cliffs": Product(17, 127, 129),
    "attn-prefill": Prefill(2, 100),
    "attn-decode": Decode(3, 40),
    "attn-decode-fp8": Decode(3, 40, fp8=True),
}


def assert_check_tells_right_from_wrong(call):
    outputs = call.run()
    call.check(outputs)
    for output in outputs if isinstance(outputs, tuple) else [outputs]:
        last = (-1,) * output.dim()
        right = output[last].clone()
        output[last] += 1 + right.abs() + output.abs().mean()
        with pytest.raises(WrongResultError):
            call.check(outputs)
        output[last] = right


@pytest.mark.parametrize("name", TARGETS)
def test_tenon_is_checked(name):
    assert_check_tells_right_from_wrong(TARGETS[name].draw(SMALL_SHAPES[name], CPU))


@pytest.mark.parametrize("name", TARGETS)
def test_the_peer_is_checked(name):
    peer = TARGETS[name].cpu.peer
    assert_check_tells_right_from_wrong(peer.draw(peer.shape(SMALL_SHAPES[name]), CPU))


@pytest.mark.parametrize("fault", ["no write", "wrong slot", "stray write"])
def test_the_rope_check_covers_the_whole_cache(fault):
    def operator(q, k, v, rotation, kv, slots):
        target = kv.clone() if fault == "no write" else kv
        q_out = rope._tenon(q, k, v, rotation, target, slots ^ 1 if fault == "wrong slot" else slots)
        if fault == "stray write":
            kv[tuple((kv == 0).nonzero()[-1])] = 1
        return q_out

    call = rope._draw(operator, rope.Tokens(3), CPU)
    with pytest.raises(WrongResultError, match="the cache is wrong"):
        call.check(call.run())


def test_decode_reads_shuffled_pages_of_16_from_a_packed_cache(monkeypatch):
    """A stand-in for FlashAttention-3 sees the inputs, which Tenon's are drawn like."""

    def flash_attn_with_kvcache(q, k_cache, v_cache, *, cache_seqlens, page_table):
        assert k_cache.shape == v_cache.shape == (40, 16, 8, 128)
        assert v_cache.data_ptr() - k_cache.data_ptr() == 2 * 128
        blocks = page_table.flatten().tolist()
        assert blocks != sorted(blocks) == list(range(40))
        out = reference.paged_attention(q[:, 0], KvCache(k_cache, v_cache), page_table, cache_seqlens)
        return out[:, None]

    module = types.SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
    assert_check_tells_right_from_wrong(TARGETS["attn-decode"].gpu.extra.draw(Decode(4, 160), CPU))


@pytest.mark.parametrize(
    ("shape", "moved_bytes", "flops"),
    [
        (Rows(8192, 7168), 469_776_384, 0),
        (rope.Tokens(8), 198_656, 0),
        (Product(16, 7168, 2048), 29_655_040, 469_762_048),
        (Prefill(4, 4096), 335_544_320, 549_890_031_616),
        (Decode(64, 4096), 2**30 + 2**20, 2**32),
        (Decode(64, 4096, fp8=True), 2**29 + 2**20, 2**32),
    ],
)
def test_work(shape, moved_bytes, flops):
    work = shape.work()
    assert (work.read_bytes + work.written_bytes, work.flops) == (moved_bytes, flops)


def test_each_cliff_is_one_step_from_its_neighbour():
    setup = TARGETS["linear-cliffs"].gpu
    assert {setup.peer.shape(shape) for shape in setup.shapes} == {(16, 7168, 2048), (4096, 7168, 2048)}
    for shape in setup.shapes:
        assert sum(a != b for a, b in zip(shape, setup.peer.shape(shape), strict=True)) == 1
