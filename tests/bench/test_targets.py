"""The declared targets: their work, and that each contender's check tells right from wrong."""

import sys
import types
from unittest import mock

import pytest
import torch

from tenon import Quantized, reference
from tenon._testing.memory import Mirror
from tenon._testing.models import DEEPSEEK_V3, KIMI_K3, Heads, Model, Moe
from tenon.bench.check import WrongResultError
from tenon.bench.target import TENON, Peer, as_given, draw
from tenon.bench.targets import TARGETS, mla, mla_prepare, rope
from tenon.bench.targets.attention import Attention
from tenon.bench.targets.batch import Sequences
from tenon.bench.targets.gemm import Product
from tenon.bench.targets.moe_inputs import Routed
from tenon.bench.targets.norm import Rows
from tenon.bench.targets.routing import Logits
from tenon.ops.cache import KvCache
from tests.bench import vllm_stand_in

pytestmark = pytest.mark.usefixtures("forget_peers")

CPU = torch.device("cpu")
TINY = Model("tiny", moe=Moe(6, 2, 256, 128))


def prefill(batch, length):
    return Attention((Sequences(batch, length, length),), Heads(32, 8), layout="unpaged")


def decode(batch, length, fp8=False):
    return Attention((Sequences(batch, 1, length),), Heads(32, 8), fp8=fp8, layout="packed")


def mla_decode(batch, length, heads, queries=1, **options):
    return mla.Decode(Sequences(batch, queries, length), heads, **options)


SMALL_SHAPES = {
    "norm-large": Rows(3, 200),
    "norm-small": Rows(1, 64),
    "rope-cache": rope.Tokens(3),
    "linear-decode": Product(1, 48, 64),
    "linear-prefill": Product(40, 48, 64),
    "linear-cliffs": Product(17, 127, 129),
    "fp8-decode": Product(1, 48, 64, "fp8"),
    "fp8-prefill": Product(40, 48, 64, "fp8"),
    "int8-prefill": Product(40, 48, 64, "int8"),
    "block-decode": Product(1, 144, 256, "block"),
    "block-prefill": Product(41, 144, 256, "block"),
    "block-cliffs": Product(17, 127, 129, "block"),
    "attn-prefill": prefill(2, 100),
    "attn-prefill-sdpa": prefill(2, 100),
    "attn-decode": decode(3, 40),
    "attn-decode-fp8": decode(3, 40, fp8=True),
    "mla-prep": mla_prepare.Queries(3, 5),
    "mla-few-heads": mla_decode(3, 70, 12, 4),
    "mla-fp8": mla_decode(3, 70, 12, fp8=True),
    "mla-128-heads": mla_decode(1, 40, 128, 2),
    "mla-page-1": mla_decode(3, 70, 3, 2, page=1),
    "routing": Logits(3),
    "moe-bf16": Routed(TINY, 2),
    "moe-block-decode": Routed(TINY, 1, "block"),
    "moe-block-prefill": Routed(TINY, 40, "block"),
    "moe-skewed": Routed(TINY, 20, "block", skewed=True),
    "moe-mxfp4": Routed(Model("narrow", moe=Moe(6, 2, 256, 96)), 3, "mxfp4"),
}


def judged(peer, shape):
    """Return the peer's result on a set of its inputs, and a check of it."""
    shape = peer.shape(shape)
    call = draw(shape, CPU)
    check = shape.judge(call, thorough=True)
    return peer.bind(call)(), lambda outputs: check(outputs, peer.slack)


def assert_check_tells_right_from_wrong(peer, shape):
    outputs, check = judged(peer, shape)
    check(outputs)
    for output in outputs if isinstance(outputs, tuple) else [outputs]:
        last = (-1,) * output.dim()
        right = output[last].clone()
        output[last] = right.float() + 1 + right.float().abs() + output.float().abs().mean()
        with pytest.raises(WrongResultError):
            check(outputs)
        output[last] = right


@pytest.mark.parametrize("name", TARGETS)
def test_tenon_and_its_peer_are_checked(name):
    setup = TARGETS[name].cpu
    for shape in setup.fixed if name == "eager" else [SMALL_SHAPES[name]]:
        for peer in (TENON, *setup.peers):
            assert_check_tells_right_from_wrong(peer, shape)


@pytest.mark.parametrize("fault", ["no write", "wrong slot", "stray write"])
def test_the_rope_check_covers_the_whole_cache_whatever_ran_before(fault):
    call = draw(shape := rope.Tokens(3), CPU)
    as_given(call)()
    check, cache = shape.judge(call, thorough=True), call["cache"]
    faulty = {"no write": {"cache": Mirror(CPU)(cache)}, "wrong slot": {"slots": call["slots"] ^ 1}}
    q_out = as_given(call.but(**faulty.get(fault, {})))()
    if fault == "stray write":
        cache.v[tuple((cache.v == 0).nonzero()[-1])] = 1
    with pytest.raises(WrongResultError, match="the cache is wrong"):
        check(q_out, 1)


def test_unfused_mla_preparation_gives_the_same_bytes():
    call, outputs = draw(mla_prepare.Queries(8, 12), CPU), []
    for peer in (TENON, TARGETS["mla-prep"].cpu.extra):
        cache = call["cache"].zero_()
        outputs.append(torch.cat([x.view(torch.uint8).flatten() for x in (peer.bind(call)(), cache)]))
    assert torch.equal(*outputs)


def test_the_mla_preparation_check_covers_the_cache():
    peer = Peer("wrong slots", lambda call: as_given(call.but(slots=call["slots"] ^ 1)))
    q_out, check = judged(peer, mla_prepare.Queries(3, 2))
    with pytest.raises(WrongResultError, match="the cache is wrong"):
        check(q_out)


@pytest.mark.parametrize("query", [0, 95, 152, 247, 304])
def test_a_named_target_checks_the_start_middle_and_end_of_an_inner_prompt(query):
    shape = prefill(3, 400)._replace(heads=Heads(1, 1, 64, 64))
    out, check = judged(TENON, shape)
    out[400 + query] += 1
    with pytest.raises(WrongResultError, match="sequence 1 "):
        check(out)


def test_pages_of_1_come_shuffled_in_one_list():
    call = draw(mla_decode(2, 30, 3, page=1), CPU)
    cache, (pages, starts, _) = call["cache"], call["block_table"]
    assert (cache.shape, starts.tolist()) == ((60, 1, 576), [0, 30, 60])
    assert pages.tolist() != sorted(pages.tolist()) == list(range(60))


def test_flash_mla_gets_a_bf16_cache_and_plans_once(monkeypatch):
    plan = mock.Mock(return_value=("plan", None))
    attend = mock.Mock(side_effect=vllm_stand_in.flash_mla_with_kvcache)
    module = types.SimpleNamespace(get_mla_metadata=plan, flash_mla_with_kvcache=attend)
    monkeypatch.setitem(sys.modules, "flash_mla", module)
    assert_check_tells_right_from_wrong(TARGETS["mla-fp8"].gpu.peer, mla_decode(2, 100, 12, 4, fp8=True))
    assert attend.call_count == 2  # The first call fills in the plan, and must not be among the timed ones.
    cache = attend.call_args.args[1]
    assert (cache.shape, cache.dtype) == ((4, 64, 1, 576), torch.bfloat16)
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
    outputs, check = judged(TARGETS["moe-block-decode"].gpu.peer, Routed(TINY, 10, "block"))
    module.set_pdl.assert_called_once_with(True)
    check(outputs)
    outputs[1].neg_()
    with pytest.raises(WrongResultError, match="expert"):
        check(outputs)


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
    assert_check_tells_right_from_wrong(TARGETS["attn-decode"].gpu.extra, decode(4, 150))
    plan.assert_called_once_with(4, 1, 160, 32, 8, 128, mock.ANY, cu_seqlens_q=None, page_size=16)
    assert plan.call_args.args[-1].tolist() == [150] * 4


def test_scaled_mm_gets_a_column_major_weight_and_its_scales_in_a_row(monkeypatch):
    """PyTorch has this form only on a GPU, so a stand-in holds the call to its rules."""

    def scaled_mm(a, b, scale_a, scale_b, *, out_dtype):
        assert (a.stride(), b.stride(), scale_a.shape, scale_b.shape) == ((64, 1), (1, 64), (3, 1), (1, 48))
        assert scale_a.is_contiguous() and scale_b.is_contiguous()
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    assert_check_tells_right_from_wrong(TARGETS["fp8-decode"].gpu.peer, Product(3, 48, 64, "fp8"))


def test_cublas_gets_padded_sizes_and_block_scales_by_column(monkeypatch):
    def scaled_mm(a, b, scale_a, scale_b, *, out_dtype):
        assert (a.shape, b.shape, scale_a.stride(), scale_b.stride()) == (
            (8, 384),
            (384, 256),
            (1, 8),
            (1, 3),
        )
        return reference.scaled_linear(Quantized(a, scale_a), Quantized(b.T, scale_b.T)).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    assert_check_tells_right_from_wrong(TARGETS["block-decode"].gpu.extra, Product(5, 144, 384, "block"))


def test_deep_gemm_gets_scales_in_its_own_layout(monkeypatch):
    def fp8_gemm_nt(a, b, d):
        assert (a[1].shape, a[1].stride(), b[1].shape) == ((5, 3), (1, 8), (2, 3))
        d.copy_(reference.scaled_linear(Quantized(*a), Quantized(*b)))

    module = types.SimpleNamespace(
        fp8_gemm_nt=fp8_gemm_nt, m_grouped_fp8_gemm_nt_masked=None, set_pdl=mock.Mock()
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    assert_check_tells_right_from_wrong(TARGETS["block-decode"].gpu.peer, Product(5, 144, 384, "block"))
    module.set_pdl.assert_called_once_with(True)


@pytest.mark.parametrize(
    ("shape", "moved_bytes", "flops"),
    [
        (Rows(8192, 7168), 469_776_384, 0),
        (rope.Tokens(8), 198_656, 0),
        (Product(16, 7168, 2048), 29_655_040, 469_762_048),
        (Product(16, 7168, 2048, "fp8"), 14_970_944, 469_762_048),
        (Product(1, 2112, 7168, "block"), 15_154_240, 30_277_632),
        (prefill(4, 4096), 335_544_320, 549_890_031_616),
        (decode(64, 4096), 2**30 + 2**20, 2**32),
        (decode(64, 4096, fp8=True), 2**29 + 2**20, 2**32),
        (mla_prepare.Queries(8, 12), 180_736, 0),
        (mla_decode(64, 4096, 16), 304_218_112, 9_126_805_504),
        (mla_decode(8, 8192, 12, 4, fp8=True), 38_584_320, 6_845_104_128),
        (Routed(DEEPSEEK_V3.rank(8), 8), 57 * 11_010_048 + 229_888, 704_643_072),
        (Routed(DEEPSEEK_V3.rank(8), 4096, "block"), 256 * 5_506_368 + 117_702_656, 360_777_252_864),
        (Routed(KIMI_K3.rank(8), 8, "mxfp4"), 120 * 2_193_408 + 115_712, 1_056_964_608),
    ],
)
def test_work(shape, moved_bytes, flops):
    work = shape.work()
    assert (work.read_bytes + work.written_bytes, work.flops) == (moved_bytes, flops)


def test_each_cliff_is_one_step_from_its_neighbour():
    setup = TARGETS["linear-cliffs"].gpu
    assert {setup.peer.shape(shape)[:3] for shape in setup.fixed} == {(16, 7168, 2048), (4096, 7168, 2048)}
    for shape in setup.fixed:
        assert sum(a != b for a, b in zip(shape, setup.peer.shape(shape), strict=True)) == 1
