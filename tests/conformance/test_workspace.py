"""No call takes more than 1 GiB of workspace, and one that runs in slices gives the same result."""

import math
from contextlib import nullcontext

import pytest
import torch

import tenon
from tenon import Experts, KvCache
from tenon._testing.call import Call
from tenon._testing.gemm import linear_call, scaled_linear_call
from tenon._testing.memory import BF16, FP16, FP32
from tenon._testing.moe import moe_call
from tests.support.cases import case
from tests.support.process import vast

CEILING = 1 << 30
INT32 = torch.int32
SMALL_LAYER = {"tokens": 11, "experts": 1, "size": (64, 32), "routing": "repeated"}
VAST_LAYER = {"tokens": 1100, "top_k": 64, "experts": 2, "among": 2048, "size": (16, 4096), "dtype": FP16}


def _workspaces(target, operator, *args, **kwargs):
    """The bytes that each kernel which takes the call asks for."""
    arguments = Call(operator, *args, **kwargs).arguments
    kernels = target.plan_in_place(operator, arguments).candidates
    return [target.plan_in_place(operator, arguments, kernel).workspace_bytes for kernel in kernels]


def _deepseek(target, tokens, experts=256, inner=256, dtype=BF16, scheme="block"):
    def matrices(n, k):
        if scheme == "none":
            return Experts(vast((experts, n, k), dtype))
        scales = (n // 128, k // 128) if scheme == "block" else (1, 1)
        return Experts(vast((experts, n, k), target.fp8), vast((experts, *scales), FP32))

    with target.device:
        x = vast((tokens, 7168), dtype)
        choices = vast((tokens, 8), FP32), vast((tokens, 8), INT32)
        layer = matrices(2 * inner, 7168), matrices(7168, inner)
        mask = vast((256,), INT32) if experts < 256 else None
    return _workspaces(target, tenon.moe, x, *choices, *layer, scheme=scheme, expert_mask=mask, out=x)


@pytest.mark.parametrize(
    "settings",
    [case(), case(experts=32, inner=2048), case(scheme="tensor"), case(scheme="none", dtype=FP16)],
)
def test_the_expert_layer_has_a_ceiling(target, settings):
    """Slices are equal, so there may be two of just over half the ceiling."""
    sizes = _deepseek(target, 65_536, **settings)
    assert min(sizes) > CEILING / 2 and max(sizes) <= CEILING


@pytest.mark.only_on("gpu", "model", reason="a slice costs a CPU nothing")
def test_a_usual_prefill_is_one_slice(target):
    """Beside a slab of y, the workspace has x's codes and h for every token."""
    usual, twice = _deepseek(target, 8192), _deepseek(target, 16_384)
    assert all(b - a >= 0.9 * 8192 * (7168 + 8 * 256) for a, b in zip(usual, twice, strict=True))


@pytest.mark.parametrize("k", [7168, 7169])
def test_linear_has_a_ceiling(target, k):
    with target.device:
        x, weight, out = vast((100_000, k), BF16), vast((100_000, k), BF16), vast((100_000, 8), BF16)
        wide = vast((64, 100_000), BF16)
    assert max(_workspaces(target, tenon.linear, x, weight[:8], out=out)) <= CEILING
    assert max(_workspaces(target, tenon.linear, x[:64], weight, out=wide)) <= CEILING


@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (1, 16), (1, 8192), (8192, 1), (512, 16)])
def test_attention_has_a_ceiling(target, batch, queries):
    """Each sequence may have a million keys."""
    with target.device:
        pages = vast((batch, 4096), INT32), vast((batch,), INT32)
        q = vast((batch * queries, 128, 576), BF16)
        out = vast((batch * queries, 128, 512), BF16)
        cache = KvCache(*(vast((4, 256, 8, 256), BF16) for _ in range(2)), "nhd")
        latents = vast((4, 256, 576), BF16)
    paged = _workspaces(target, tenon.paged_attention, q[..., :256], cache, *pages, out=out[..., :256])
    mla = _workspaces(
        target, tenon.mla_attention, *q.split([512, 64], -1), latents, *pages, scale=1.0, out=out
    )
    assert max(paged + mla) <= CEILING


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (1, 200), (64, 64), (64, 2000)])
def test_attentions_workspace_does_not_grow_with_the_context(target, batch, tokens):
    def workspaces(pages):
        with target.device:
            sequences = vast((batch, pages), INT32), vast((batch,), INT32)
            q, out = vast((tokens, 16, 576), BF16), vast((tokens, 16, 512), BF16)
            latents, starts = vast((4, 256, 576), BF16), {"cu_seqlens_q": vast((batch + 1,), INT32)}
        cache = KvCache(*latents[:, :, None, :256].chunk(2, -1))
        paged = _workspaces(
            target, tenon.paged_attention, q[..., :128], cache, *sequences, **starts, out=out[..., :128]
        )
        mla = _workspaces(
            target, tenon.mla_attention, *q.split(512, -1), latents, *sequences, **starts, scale=1.0, out=out
        )
        return sorted(paged), sorted(mla)

    assert workspaces(1 << 9) == workspaces(1 << 12) == workspaces(1 << 20)


in_slices = pytest.mark.only_on("model", reason="only a wave model's ceiling can be lowered")

SLICED_LAYERS = [
    case(in_place=True, pad=8),
    case(size=(784, 32), bias=BF16),  # y in slabs
    case(size=(640, 128), scheme="block", shared=True),
    case(dtype=FP16, live=4, weight_first=True),
    case(scheme="tensor", in_place=True, exact=False),
    case(scheme="tensor", dtype=FP16, codes=torch.int8, live=7, skips=True),
    case(scheme="tensor", quantised_x=True),
    case(scheme="block", quantised_x=True, by_column=True, size=(128, 128)),
]


def _check_in_slices(target, call, share):
    """Each kernel, with that share of the workspace that it wants, is right and gives the same bits."""
    for kernel in target.candidates(call):
        if kernel.endswith("_gemv"):  # It takes so few tokens that it has no slices.
            continue
        ceiling = int(share * target.plan_in_place(call.operator, call.arguments, kernel).workspace_bytes)
        with target.workspace_ceiling(ceiling):
            assert target.plan_in_place(call.operator, call.arguments, kernel).workspace_bytes <= ceiling
            sliced = target.run(call, kernel)
        assert call.faults(sliced) == [], kernel
        assert torch.equal(sliced.memory(call["out"]), target.run(call, kernel).memory(call["out"])), kernel


@in_slices
@pytest.mark.parametrize("settings", SLICED_LAYERS)
def test_the_expert_layer_in_slices(target, settings):
    _check_in_slices(target, moe_call(target.fp8_type, **SMALL_LAYER | settings), 0.7)


@in_slices
def test_unaligned_products_in_slices(target):
    _check_in_slices(target, linear_call(m=41, n=8, k=33, bias=True), 0.7)
    _check_in_slices(target, scaled_linear_call(target.fp8_type, m=41, n=8, k=130, scales="block"), 0.7)


@pytest.mark.once_per_device
@pytest.mark.parametrize("settings", [case(live=1000), case(scheme="tensor", in_place=True)])
@pytest.mark.only_on("cpu", "gpu", reason="too slow on a wave model")
def test_a_layer_past_the_ceiling(target, settings):
    """h alone would take 1,100 MiB, but few of the experts are local."""
    call = moe_call(target.fp8_type, **VAST_LAYER | settings)
    assert target.plan(call).workspace_bytes <= CEILING
    target.check(call)


@pytest.mark.once_per_device
@pytest.mark.parametrize("codes", [{}, {"codes": torch.int8}], ids=["fp8", "int8"])
@pytest.mark.parametrize("where", ["x", "h"])
def test_an_infinite_token_shows_in_its_row_alone_under_a_scale_over_slices(target, codes, where):
    on_model = target.kind == "model"
    call = moe_call(target.fp8_type, scheme="tensor", **SMALL_LAYER if on_model else VAST_LAYER, **codes)
    if where == "x":
        call["x"][0, 0] = math.inf
    call["ids"][0, 0] = 0 if on_model else call["expert_mask"].argmax()  # A local expert
    call["weights"][0, 0] = 1 if where == "x" else 1e30  # Gate times up overflows.
    call.arguments["weight_first"] = where == "h"
    call["out"].fill_(7)  # Poison would pass for NaN.
    with (
        target.workspace_ceiling(int(0.7 * target.plan(call).workspace_bytes)) if on_model else nullcontext()
    ):
        out = target.run(call, target.plan(call).kernel).fetch(call["out"])
    assert out[0].isnan().all()
    assert out[1:].isfinite().all()
