"""The declared targets: their work, and that each contender's check tells right from wrong."""

import sys
import types
from unittest import mock

import pytest
import torch

import tenon
from tenon import Quantized, reference
from tenon.bench.check import WrongResultError
from tenon.bench.experts import DEEPSEEK, KIMI, Model, Routed
from tenon.bench.target import Peer
from tenon.bench.targets import TARGETS, mla_prepare, rope
from tenon.bench.targets.attention import Decode, Prefill
from tenon.bench.targets.gemm import Product
from tenon.bench.targets.mla import LatentDecode
from tenon.bench.targets.norm import Rows
from tenon.bench.targets.routing import Logits
from tenon.bench.targets.scaled_gemm import ScaledProduct
from tenon.ops.cache import KvCache

pytestmark = pytest.mark.usefixtures("forget_peers")

CPU = torch.device("cpu")
TINY = Model("tiny", 6, 2, 256, 128)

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
    "mla-prep": mla_prepare.Queries(3, 5),
    "mla-few-heads": LatentDecode(3, 70, 12, 4),
    "mla-fp8": LatentDecode(3, 70, 12, fp8=True),
    "mla-128-heads": LatentDecode(1, 40, 128, 2),
    "mla-page-1": LatentDecode(3, 70, 3, 2, page=1),
    "routing": Logits(3),
    "moe-bf16": Routed(TINY, 2),
    "moe-block-decode": Routed(TINY, 1, "block"),
    "moe-block-prefill": Routed(TINY, 40, "block"),
    "moe-skewed": Routed(TINY, 20, "block", skewed=True),
    "moe-mxfp4": Routed(TINY._replace(inner=96), 3, "mxfp4"),
}


def assert_check_tells_right_from_wrong(call):
    outputs = call.run()
    call.check(outputs)
    for output in outputs if isinstance(outputs, tuple) else [outputs]:
        last = (-1,) * output.dim()
        right = output[last].clone()
        output[last] = right.float() + 1 + right.float().abs() + output.float().abs().mean()
        with pytest.raises(WrongResultError):
            call.check(outputs)
        output[last] = right


@pytest.mark.parametrize("name", TARGETS)
def test_tenon_is_checked(name):
    assert_check_tells_right_from_wrong(TARGETS[name].draw(SMALL_SHAPES[name], CPU))


@pytest.mark.parametrize("name", [name for name in TARGETS if isinstance(TARGETS[name].cpu.peer, Peer)])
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


def test_unfused_mla_preparation_gives_the_same_bytes():
    outputs = []
    for operator in (mla_prepare._tenon, mla_prepare._unfused):

        def keep(inputs, *scales, operator=operator):
            q = operator(inputs, *scales)
            outputs.append(torch.cat([x.view(torch.uint8).flatten() for x in (q, inputs.cache)]))
            return q

        torch.manual_seed(0)
        assert_check_tells_right_from_wrong(mla_prepare._draw(keep, mla_prepare.Queries(8, 12), CPU))
    assert torch.equal(*outputs)


def test_the_mla_preparation_check_covers_the_cache():
    def operator(inputs, *scales):
        return mla_prepare._formula(inputs._replace(slots=inputs.slots ^ 1), *scales)

    call = mla_prepare._draw(operator, mla_prepare.Queries(3, 2), CPU)
    with pytest.raises(WrongResultError, match="the cache is wrong"):
        call.check(call.run())


def test_pages_of_1_come_shuffled_in_one_list(monkeypatch):
    monkeypatch.setattr(tenon, "mla_attention", spy := mock.Mock(wraps=tenon.mla_attention))
    TARGETS["mla-page-1"].draw(LatentDecode(2, 30, 3, page=1), CPU).run()
    cache, (pages, starts, _) = spy.call_args.args[2:4]
    assert (cache.shape, starts.tolist()) == ((60, 1, 576), [0, 30, 60])
    assert pages.tolist() != sorted(pages.tolist()) == list(range(60))


def test_flash_mla_gets_a_bf16_cache_and_plans_once(monkeypatch):
    def flash_mla_with_kvcache(q, cache, table, lengths, width, plan, splits, *, softmax_scale, causal):
        assert (cache.shape, cache.dtype, plan, splits) == ((4, 64, 1, 576), torch.bfloat16, "plan", None)
        parts = q.flatten(0, 1).split([width, 64], -1)
        out = reference.mla_attention(
            *parts, cache[:, :, 0], table, lengths, scale=softmax_scale, causal=causal
        )
        return out.unflatten(0, q.shape[:2]), None

    plan = mock.Mock(return_value=("plan", None))
    attend = mock.Mock(side_effect=flash_mla_with_kvcache)
    module = types.SimpleNamespace(get_mla_metadata=plan, flash_mla_with_kvcache=attend)
    monkeypatch.setitem(sys.modules, "flash_mla", module)
    peer = TARGETS["mla-fp8"].gpu.peer
    call = peer.draw(peer.shape(LatentDecode(2, 100, 12, 4, fp8=True)), CPU)
    attend.assert_called_once()  # The first call fills in the plan, and must not be among the timed ones.
    assert_check_tells_right_from_wrong(call)
    plan.assert_called_once_with(mock.ANY, 48, 1)


def test_deep_gemm_gets_each_experts_count_of_rows(monkeypatch):
    def masked(a, b, d, counts, typical):
        assert (a[1].stride()[1:], counts.dtype, counts.sum(), typical) == ((1, 128), torch.int32, 20, 4)
        d.fill_(torch.nan)
        for e, rows in enumerate(counts.tolist()):
            x, weight = (Quantized(codes[e], scales[e]) for codes, scales in (a, b))
            d[e, :rows] = reference.scaled_linear(x, weight)[:rows]

    module = types.SimpleNamespace(fp8_gemm_nt=None, m_grouped_fp8_gemm_nt_masked=masked, set_pdl=mock.Mock())
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    call = TARGETS["moe-block-decode"].gpu.peer.draw(Routed(TINY, 10, "block"), CPU)
    module.set_pdl.assert_called_once_with(True)
    call.check(outputs := call.run())
    outputs[1].neg_()
    with pytest.raises(WrongResultError, match="expert"):
        call.check(outputs)


def test_decode_reads_shuffled_pages_of_16_from_a_packed_cache(monkeypatch):
    """A stand-in for FlashAttention-3 sees the inputs, which Tenon's are drawn like."""

    def flash_attn_with_kvcache(q, k_cache, v_cache, *, cache_seqlens, page_table, scheduler_metadata):
        assert scheduler_metadata == "plan"
        assert k_cache.shape == v_cache.shape == (40, 16, 8, 128)
        assert v_cache.data_ptr() - k_cache.data_ptr() == 2 * 128
        blocks = page_table.flatten().tolist()
        assert blocks != sorted(blocks) == list(range(40))
        out = reference.paged_attention(q[:, 0], KvCache(k_cache, v_cache), page_table, cache_seqlens)
        return out[:, None]

    plan = mock.Mock(return_value="plan")
    module = types.SimpleNamespace(
        get_scheduler_metadata=plan, flash_attn_with_kvcache=flash_attn_with_kvcache
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
    assert_check_tells_right_from_wrong(TARGETS["attn-decode"].gpu.extra.draw(Decode(4, 150), CPU))
    plan.assert_called_once_with(4, 1, 160, 32, 8, 128, mock.ANY, cu_seqlens_q=None, page_size=16)
    assert plan.call_args.args[-1].tolist() == [150] * 4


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

    module = types.SimpleNamespace(
        fp8_gemm_nt=fp8_gemm_nt, m_grouped_fp8_gemm_nt_masked=None, set_pdl=mock.Mock()
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    call = TARGETS["block-decode"].gpu.peer.draw(ScaledProduct(5, 144, 384, "block"), CPU)
    module.set_pdl.assert_called_once_with(True)
    assert_check_tells_right_from_wrong(call)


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
        (mla_prepare.Queries(8, 12), 180_736, 0),
        (LatentDecode(64, 4096, 16), 304_218_112, 9_126_805_504),
        (LatentDecode(8, 8192, 12, 4, fp8=True), 38_584_320, 6_845_104_128),
        (Routed(DEEPSEEK, 8), 57 * 11_010_048 + 229_888, 704_643_072),
        (Routed(DEEPSEEK, 4096, "block"), 256 * 5_506_368 + 117_702_656, 360_777_252_864),
        (Routed(KIMI, 8, "mxfp4"), 120 * 2_193_408 + 115_712, 1_056_964_608),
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
