"""The declared targets: their work, and that each contender's check tells right from wrong."""

import sys
import types

import pytest
import torch

from tenon import Quantized, reference
from tenon.bench.check import WrongResultError
from tenon.bench.targets import TARGETS, rope
from tenon.bench.targets.attention import Decode, Prefill
from tenon.bench.targets.gemm import Product
from tenon.bench.targets.norm import Rows
from tenon.bench.targets.scaled_gemm import ScaledProduct
from tenon.ops.cache import KvCache

CPU = torch.device("cpu")

SMALL_SHAPES = {
    "norm-large": Rows(3, 200),
    "norm-small": Rows(1, 64),
    "rope-cache": rope.Tokens(3),
    "linear-decode": Product(1, 48, 64),
    "linear-prefill": Product(40, 48, 64),
    "linear-cliffs": Product(17, 127, 129),
    "fp8-decode": ScaledProduct(1, 48, 64, "fp8"),
    "fp8-prefill": ScaledProduct(40, 48, 64, "fp8"),
    "int8-prefill": ScaledProduct(40, 48, 64, "int8"),
    "block-decode": ScaledProduct(1, 144, 256, "block"),
    "block-prefill": ScaledProduct(41, 144, 256, "block"),
    "block-cliffs": ScaledProduct(17, 127, 129, "block"),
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
        output[last] += (1 + right.abs() + output.abs().float().mean()).to(output.dtype)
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


def test_scaled_mm_gets_a_column_major_weight_and_its_scales_in_a_row(monkeypatch):
    """PyTorch has this form only on a GPU, so a stand-in holds the call to its rules."""

    def scaled_mm(a, b, scale_a, scale_b, *, out_dtype):
        assert (a.stride(), b.stride(), scale_a.shape, scale_b.shape) == ((64, 1), (1, 64), (3, 1), (1, 48))
        assert scale_a.is_contiguous() and scale_b.is_contiguous()
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    call = TARGETS["fp8-decode"].gpu.peer.draw(ScaledProduct(3, 48, 64, "fp8"), CPU)
    assert_check_tells_right_from_wrong(call)


def test_deep_gemm_gets_scales_in_its_own_layout(monkeypatch):
    def fp8_gemm_nt(a, b, d):
        assert (a[1].shape, a[1].stride(), b[1].shape) == ((5, 3), (1, 8), (2, 3))
        d.copy_(reference.scaled_linear(Quantized(*a), Quantized(*b)))

    monkeypatch.setitem(sys.modules, "deep_gemm", types.SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt))
    call = TARGETS["block-decode"].gpu.peer.draw(ScaledProduct(5, 144, 384, "block"), CPU)
    assert_check_tells_right_from_wrong(call)


@pytest.mark.parametrize("name", ["block-decode", "block-prefill"])
def test_deep_gemm_has_a_recorded_time_for_each_shape(name):
    setup = TARGETS[name].gpu
    assert set(setup.shapes) <= set(setup.peer.recorded_us["NVIDIA H100 80GB HBM3"])


@pytest.mark.parametrize(
    ("shape", "moved_bytes", "flops"),
    [
        (Rows(8192, 7168), 469_776_384, 0),
        (rope.Tokens(8), 198_656, 0),
        (Product(16, 7168, 2048), 29_655_040, 469_762_048),
        (ScaledProduct(16, 7168, 2048, "fp8"), 14_970_944, 469_762_048),
        (ScaledProduct(1, 2112, 7168, "block"), 15_154_240, 30_277_632),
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
