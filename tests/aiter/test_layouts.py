"""A shuffled weight gives its product or an error, whichever function shuffled it and whichever reads it."""

import copy
import io
import warnings
from unittest import mock

import pytest
import torch
from torch.nn import Parameter

import tenon
from tenon import aiter, reference
from tenon._testing.memory import normal
from tenon.aiter.fused_moe import fused_moe
from tenon.aiter.ops.shuffle import shuffle_weight
from tenon.aiter.tuned_gemm import tgemm
from tenon.ops import _copies
from tests.aiter.forms import assert_near

pytestmark = pytest.mark.usefixtures("device")
either_shuffle = pytest.mark.parametrize(
    "shuffle", [tenon.shuffle_weight, shuffle_weight], ids=["tenon", "aiter"]
)


def reloaded(weight):
    file = io.BytesIO()
    torch.save(weight, file)
    return torch.load(io.BytesIO(file.getvalue()))


@either_shuffle
@pytest.mark.parametrize("carry", [lambda w: w, copy.deepcopy, reloaded], ids=["itself", "copy", "file"])
def test_a_marked_weight(shuffle, carry):
    x, plain = normal((3, 64)), normal((32, 64))
    weight, product = carry(shuffle(plain)), x.double() @ plain.double().T
    assert_near(tgemm.mm(x, weight), product)
    assert_near(tenon.linear(x, weight, layout="shuffled"), product)
    with pytest.raises(ValueError, match="linear: weight is shuffled, expected plain rows"):
        tenon.linear(x, weight)


UNMARKED = {
    "parameter": Parameter,
    "data": lambda w: w.data,
    "view": lambda w: w[:16],
    "clone": torch.clone,
    "moved": lambda w: w.to("cpu", copy=True).to(w.device),
    "buffer": lambda w: torch.empty_like(w).copy_(w),
    "stacked": lambda w: torch.stack([torch.zeros_like(w), w])[1],
    "copied_parameter": lambda w: copy.deepcopy(Parameter(w)),
    "saved_data": lambda w: reloaded(w.data),
}


@either_shuffle
@pytest.mark.parametrize("alias", UNMARKED.values(), ids=UNMARKED)
def test_an_alias_or_a_copy_of_it(shuffle, alias):
    x, plain = normal((3, 64)), normal((32, 64))
    weight = alias(shuffle(plain))
    with torch.no_grad():
        assert_near(tenon.linear(x, weight, layout="shuffled"), x.double() @ plain[: len(weight)].double().T)
    for product in (tgemm.mm, tenon.linear):
        with pytest.raises(ValueError, match="is shuffled, and has lost is_shuffled"):
            product(x, weight)


@either_shuffle
def test_the_8_bit_products(shuffle):
    fp8, one = aiter.dtypes.fp8, torch.ones(1)
    x, weight = tenon.Quantized(normal((3, 64), fp8), one), shuffle(normal((32, 64), fp8))
    for product in (
        lambda: tenon.scaled_linear(x, tenon.Quantized(weight, one)),
        lambda: tenon.batched_linear(normal((1, 3, 64)), tenon.Quantized(weight[None], one)),
        lambda: aiter.gemm_a8w8(x.codes, weight.view(torch.uint8), one, one),
    ):
        with pytest.raises(ValueError, match=r"is shuffled.*expected plain rows"):
            product()


@pytest.mark.parametrize(
    "order", [{"block_rows": 32}, {"chunk_bytes": 32}, {"interleave_halves": True}], ids=str
)
def test_another_order_is_refused_before_anything_is_written(order):
    weight, out = tenon.shuffle_weight(normal((64, 64)), **order), normal((3, 64)).zero_()
    for unmarked in (weight.data, weight.clone()):
        with pytest.raises(ValueError, match="weight is shuffled in another order"):
            tenon.linear(normal((3, 64)), unmarked, layout="shuffled", out=out)
    assert not out.any()


def test_a_weight_that_is_declared_plain():
    x, plain = normal((3, 64)), normal((32, 64))
    weight = tenon.shuffle_weight(plain).copy_(plain)
    weight.is_shuffled = False
    assert_near(tgemm.mm(x, weight), x.double() @ plain.double().T)
    with pytest.raises(ValueError, match="is_shuffled is False"):
        aiter.gemm_a8w8_bpreshuffle(x, weight, torch.ones(1), torch.ones(1))


def test_what_a_shuffle_leaves_plain_is_not_refused():
    x, both = normal((3, 64)), normal((2, 32, 64))
    product = x.double() @ both[0].double().T
    tenon.shuffle_weight(normal((32, 64)), out=both[1])
    assert_near(tenon.linear(x, both[0]), product)
    assert_near(tenon.linear(x, tenon.shuffle_weight(both[0], chunk_bytes=128)), product)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_that_is_refilled(mode):
    with mode():
        x, plain = normal((3, 64)), normal((32, 64))
        buffer, product = plain.clone(), x.double() @ plain.double().T
        for _ in range(2):
            assert_near(tenon.linear(x, buffer.copy_(plain)), product)
            with pytest.raises(ValueError, match="weight is shuffled"):
                tenon.linear(x, buffer.copy_(tenon.shuffle_weight(plain)))
            assert_near(tenon.linear(x, buffer, layout="shuffled"), product)


def test_a_plain_weight_is_not_taken_for_a_copy():
    """The shuffle of a simple matrix is another simple one, and a plan writes nothing."""
    x, one_hot, plain = normal((3, 64)), normal((32, 64)).zero_(), normal((32, 64))
    one_hot[0, 9] = 1
    tenon.plan(tenon.shuffle_weight, normal((32, 64)), out=plain.clone())
    for weight in (tenon.shuffle_weight(one_hot).clone(), plain):
        assert_near(tenon.linear(x, weight), x.double() @ weight.double().T)


def test_two_orders_that_give_the_same_bytes():
    x, plain = normal((3, 64)), normal((32, 64))
    weight = tenon.shuffle_weight(plain).clone()
    tenon.shuffle_weight(plain, interleave_halves=True)
    assert_near(tenon.linear(x, weight, layout="shuffled"), x.double() @ plain.double().T)


def test_a_weight_is_examined_once(monkeypatch):
    x, plain, never_shuffled = normal((3, 64)), normal((32, 64)), normal((37, 64))
    tenon.shuffle_weight(plain)
    grids = mock.Mock(wraps=_copies._grids)
    monkeypatch.setattr(_copies, "_grids", grids)
    for weight in (plain, plain, plain.detach(), never_shuffled):
        tenon.linear(x, weight)
    assert grids.call_count == 1


@pytest.mark.parametrize("alias", [Parameter, torch.clone])
def test_compiled_code_refuses_it_too(alias):
    x, plain = normal((3, 64)), normal((32, 64))
    layer = torch.compile(lambda weight: tenon.linear(x, weight), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_near(layer(alias(plain)), x.double() @ plain.double().T)
        with pytest.raises(ValueError, match="weight is shuffled"):
            layer(alias(tenon.shuffle_weight(plain)))


def test_the_facade_warns_of_a_weight_that_may_be_plain():
    x, routed = normal((3, 64)), tenon.route(torch.randn(3, 4), 2)
    plain = normal((4, 224, 64)), normal((4, 64, 112))  # No other test shuffles these.
    loaded = [reference.shuffle_weight(w) for w in plain]
    with pytest.warns(UserWarning, match="fused_moe: w. is read as shuffled, but is not known"):
        expected = fused_moe(x, *loaded, *routed)
    for weight in loaded:
        weight.is_shuffled = True
    with warnings.catch_warnings(action="error"):
        assert torch.equal(fused_moe(x, *loaded, *routed), expected)
        shards = [shuffle_weight(w)[2:].clone() for w in plain]
        fused_moe(x, *shards, *routed, expert_mask=torch.tensor([0, 0, 1, 1], dtype=torch.int32))


def test_the_mark_holds_in_compiled_code():
    x, plain = normal((3, 64)), normal((32, 64))
    layer = torch.compile(lambda: tgemm.mm(x, tenon.shuffle_weight(plain)), backend="eager", fullgraph=True)
    assert_near(layer(), x.double() @ plain.double().T)


def test_the_native_experts():
    x, routed = normal((3, 64)), tenon.route(torch.randn(3, 4), 2)
    w1, w2 = normal((4, 64, 64)), normal((4, 64, 32))

    def run(w1, w2, **options):
        return tenon.moe(x, *routed, tenon.Experts(w1), tenon.Experts(w2), **options)

    interleaved = tenon.shuffle_weight(w1, chunk_bytes=128, interleave_halves=True)
    torch.testing.assert_close(run(interleaved, w2, interleaved=True), run(w1, w2), rtol=0.02, atol=0.5)
    with pytest.raises(ValueError, match=r"moe: w1\.weight is shuffled"):
        run(interleaved, w2)
    with pytest.raises(ValueError, match=r"moe: w2\.weight is shuffled"):
        run(w1, shuffle_weight(w2))
    with pytest.raises(ValueError, match=r"moe: w1\.weight is shuffled in another order"):
        run(shuffle_weight(w1), shuffle_weight(w2), layout="shuffled", interleaved=True)
