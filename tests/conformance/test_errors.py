"""Bad input raises an error that names the operator and the argument, and nothing is written."""

import re

import pytest
import torch

import tenon
from tenon._testing.attention import paged_call, varlen_call
from tenon._testing.cache import empty_cache, write_cache_call
from tenon._testing.call import Call
from tenon._testing.gemm import linear_call, scaled_linear_call
from tenon._testing.memory import BF16, FP32, Mirror, filled, int32, poisoned
from tenon._testing.mla import mla_call, prepare_call, write_mla_call
from tenon._testing.moe import moe_call
from tenon._testing.quant import quantize_call
from tenon._testing.rope import rope_and_cache_call, rope_call
from tenon._testing.routing import route_call
from tests.support.errors import refuses
from tests.support.samples import CASES, SAMPLES, cases_of, core_name, listed

pytestmark = pytest.mark.once_per_device  # Validation comes before any back end.


def reported(call, name):
    return cases_of(call).reported_name(name)


@pytest.mark.parametrize("operator", SAMPLES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.int16, torch.bool, torch.complex64], ids=str)
def test_every_tensor_has_its_type_checked(target, operator, dtype):
    call = SAMPLES[operator](target.fp8_type)
    for name, tensor in call.tensors().items():
        refuses(
            target,
            call.with_field(name, torch.zeros(tensor.shape, dtype=dtype)),
            f"{reported(call, name)} has .*type",
        )


@pytest.mark.parametrize("operator", SAMPLES)
def test_every_tensor_has_its_rank_checked(target, operator):
    call = SAMPLES[operator](target.fp8_type)
    for name, tensor in call.tensors().items():
        refuses(target, call.with_field(name, tensor[(None,) * 7]), f"{reported(call, name)} has rank")
        if tensor.numel() > 1 and name not in CASES[operator].scalars.split():
            refuses(
                target,
                call.with_field(name, tensor[(0,) * tensor.dim()]),
                f"{reported(call, name)} has (rank|shape)",
            )


@pytest.mark.parametrize("operator", SAMPLES)
def test_every_size_is_checked(target, operator):
    """Which of two tensors that disagree gets the blame is not specified."""
    call = SAMPLES[operator](target.fp8_type)
    for name, tensor in call.tensors().items():
        for dim in range(tensor.dim()):
            if (name, dim) not in CASES[operator].free_sizes:
                shape = [size + (axis == dim) for axis, size in enumerate(tensor.shape)]
                refuses(target, call.with_field(name, poisoned(shape, tensor.dtype)), r"[\w.]+ has shape \[")


@pytest.mark.parametrize("operator", SAMPLES)
def test_every_last_stride_is_checked(target, operator):
    call = SAMPLES[operator](target.fp8_type)
    for name, tensor in call.tensors().items():
        if tensor.numel() > 1 and CASES[operator].strides(call, name) != "any":
            spread = poisoned((*tensor.shape, 2), tensor.dtype)[..., 0]
            refuses(target, call.with_field(name, spread), f"{reported(call, name)} has strides")


@pytest.mark.parametrize("operator", SAMPLES)
def test_no_output_may_overlap_itself_or_another_argument(target, operator):
    call = SAMPLES[operator](target.fp8_type)
    tensors = call.tensors()
    outputs = [
        name
        for name, t in tensors.items()
        if any(e.tensor.data_ptr() == t.data_ptr() for e in call.expectations)
    ]
    assert set(outputs) == set(CASES[operator].outputs.split()) & tensors.keys() != set()
    for name in outputs:
        output = tensors[name]
        refuses(
            target,
            call.with_field(name, output[:1].expand(output.shape)),
            f"{reported(call, name)} has strides",
        )
        for other in tensors.keys() - {name}:
            # The two share only the last bytes of one and the first of the other.
            first, second = tensors[other].nbytes, output.nbytes
            start = (first - 1) // 8 * 8
            memory = poisoned((start + second + 8,), torch.uint8)
            both = call.with_field(
                other, memory[:first].view(tensors[other].dtype).view(tensors[other].shape)
            )
            both = both.with_field(name, memory[start : start + second].view(output.dtype).view(output.shape))
            a, b = reported(call, name), reported(call, other)
            refuses(target, both, f"({a} overlaps {b}|{b} overlaps {a})")


@pytest.mark.parametrize("operator", SAMPLES)
def test_every_tensor_has_its_device_checked(target, operator):
    if not target.is_gpu:
        pytest.skip("mixing devices needs a GPU")
    call, mirror = SAMPLES[operator](target.fp8_type), Mirror(target.device)
    mirrored = call.but(**mirror(call.arguments))
    for name, tensor in call.tensors().items():
        pattern = f"^{core_name(call)}: (?=.*{reported(call, name)}).* is on .*, expected "
        with pytest.raises(ValueError, match=pattern):
            call.operator(**mirrored.with_field(name, tensor.clone()).arguments)
    assert call.but().faults(mirror) == []


@pytest.mark.parametrize("operator", SAMPLES)
def test_a_tensor_with_no_data_among_real_ones(target, operator):
    """A weight that was never loaded is on the meta device. It must not turn the call into a no-op."""
    call, mirror = SAMPLES[operator](target.fp8_type), Mirror(target.device)
    mirrored = call.but(**mirror(call.arguments))
    for name, tensor in call.tensors().items():
        with target.force(), pytest.raises(ValueError, match=f"^{core_name(call)}: .* is on .*, expected "):
            call.operator(**mirrored.with_field(name, tensor.to("meta")).arguments)
    assert call.but().faults(mirror) == []


@pytest.mark.parametrize(("operator", "name", "value", "complaint"), listed("bad_values"), ids=str)
def test_a_bad_value(target, operator, name, value, complaint):
    refuses(target, SAMPLES[operator](target.fp8_type).with_field(name, value), re.escape(complaint))


@pytest.mark.parametrize(("operator", "name", "dtype"), listed("bad_types"), ids=str)
def test_a_type_that_does_not_fit(target, operator, name, dtype):
    call = SAMPLES[operator](target.fp8_type)
    complaint = f"{reported(call, name)} has type {str(dtype).removeprefix('torch.')}"
    refuses(target, call.with_field(name, poisoned(call.tensors()[name].shape, dtype)), complaint)


def test_an_error_says_what_came_and_what_was_expected(target):
    x, weight = (torch.ones(shape, dtype=BF16, device=target.device) for shape in [(3, 64), (32, 48)])
    with pytest.raises(ValueError, match=r"^linear: weight has shape \[32, 48\], expected \[\*, 64\]$"):
        tenon.linear(x, weight)


def test_sizes_that_a_quantised_type_cannot_hold(target):
    refuses(target, scaled_linear_call(target.fp8_type, 1, 1, 2**17, torch.int8), "x has shape")
    call = quantize_call(target.fp8_type, codes=torch.float4_e2m1fn_x2)
    refuses(target, call.but(x=filled((3, 65), 1)), "x gives rows of 65")
    call = scaled_linear_call(target.fp8_type, k=48, shuffled=True)
    refuses(target, call.with_field("weight.codes", poisoned((32, 32), target.fp8)), "weight has shape")


def test_scales_that_would_be_ignored_or_are_missing(target):
    one = filled((1,), 1, FP32)
    for name in ("q_scale", "kv_scale"):
        for build in (mla_call, prepare_call):
            refuses(target, build(target.fp8_type).with_field(name, one), f"{name} is given")
    for name in ("w1.scales", "x_scale", "h_scale"):
        refuses(target, moe_call(target.fp8_type).with_field(name, one), f"{name} is given")
    quantised = moe_call(target.fp8_type, scheme="token", quantised_x=True)
    refuses(target, quantised.but(x_scale=None), "x_scale is missing")


def test_the_limits_of_latents_and_of_routing(target):
    refuses(target, mla_call(target.fp8_type, size=(520, 8)), r"q_latent has shape \[2, 4, 520\]")
    refuses(target, mla_call(target.fp8_type, size=(8, 72)), r"q_rope has shape \[2, 4, 72\]")
    refuses(target, write_mla_call(target.fp8_type, size=(520, 8)), r"kv_latent has shape \[5, 520\]")
    refuses(
        target, mla_call(target.fp8_type, table="last_page").but(kv_lens=int32([5, 40])), "last_page_lens is"
    )
    refuses(target, route_call(experts=2049), r"logits has shape \[5, 2049\]")
    refuses(target, route_call(experts=70, top_k=65), r"ids has shape \[5, 65\]")


def test_heads_over_256_are_refused(target):
    refuses(target, varlen_call(size=264, v_size=64), r"q has shape \[14, 4, 264\]")
    refuses(target, varlen_call(v_size=264), r"v has shape \[14, 2, 264\]")
    refuses(target, rope_call(size=258), r"q has shape \[5, 4, 258\]")
    refuses(target, write_cache_call(target.fp8_type, v_size=257), "(cache.)?v has shape")


def test_layouts_refuse_sizes_that_they_cannot_hold(target):
    shape = {"blocks": 3, "heads": 2, "size": 64}
    call = write_cache_call(target.fp8_type)
    refuses(target, call.but(cache=empty_cache("shuffled", BF16, page=12, **shape)), "cache.k has shape")
    refuses(target, call.but(cache=empty_cache("nhd", BF16, page=0, **shape)), "cache.k has shape")
    refuses(
        target,
        call.but(cache=empty_cache("nhd", BF16, page=16, scales="token", **shape)),
        "k_scale has shape",
    )
    narrow = write_cache_call(target.fp8_type, size=68)
    refuses(target, narrow.but(cache=empty_cache("classic", BF16, page=16, **shape)), "cache.k has shape")
    for n, k in [(24, 64), (32, 60)]:
        refuses(target, linear_call(n=n, k=k).but(layout="shuffled"), rf"weight has shape \[{n}, {k}\]")
    refuses(target, linear_call(pad=8).but(layout="shuffled"), "weight has strides")


def test_only_some_outputs_may_be_their_inputs(target):
    attention, product = varlen_call(), linear_call(n=64, k=64)
    refuses(target, attention.but(out=attention["q"]), "out overlaps q")
    refuses(target, product.but(out=product["x"]), "out overlaps x")
    norm = SAMPLES["add_rms_norm"](target.fp8_type)
    refuses(target, norm.but(out=norm["x"], residual_out=norm["x"]), "out overlaps residual_out")
    fused = rope_and_cache_call(target.fp8_type, in_place=True)
    refuses(target, fused.but(zeros=fused["q"]), "q_out overlaps zeros")


def test_sizes_that_overflow(target):
    row = filled((1, 8), 1)
    refuses(target, Call(tenon.rms_norm, row.expand(2**31, 8), None, out=row), "x has shape")
    refuses(
        target, Call(tenon.linear, row.expand(2**20, 2**20, 8), row, out=filled((1, 1), 1)), "x has shape"
    )
    call = paged_call(target.fp8_type)
    k = call["cache"].k[:1].expand(2**27, -1, -1, -1)
    refuses(target, call.but(cache=tenon.KvCache(k, k)), "cache.k has shape")


def test_leading_dimensions_that_do_not_merge(target):
    x = filled((4, 3, 2, 64), 1)[:, :2]
    refuses(target, Call(tenon.rms_norm, x, None), "x has strides")
    product = linear_call(m=(4, 2))
    refuses(target, product.but(out=poisoned((4, 3, 32), BF16)[:, :2]), "out has strides")


def test_a_pointer_inside_an_element():
    x = torch.frombuffer(bytearray(64), dtype=BF16, offset=1, count=8)
    with pytest.raises(ValueError, match=r"^rms_norm: x has a null or misaligned pointer"):
        tenon.rms_norm(x, None)


def test_a_sparse_tensor():
    x = torch.ones(3, 8, dtype=BF16)
    with pytest.raises(ValueError, match=r"^linear: weight .*, expected a dense tensor"):
        tenon.linear(x, x.to_sparse())
