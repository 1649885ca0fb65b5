"""Bad input raises an error that names the operator and the argument, and nothing is written."""

import re

import pytest
import torch

import tenon
from tenon._testing.attention import paged_call, varlen_call
from tenon._testing.call import Call
from tenon._testing.gemm import linear_call, scaled_linear_call
from tenon._testing.memory import BF16, Mirror, filled, poisoned
from tenon._testing.rope import rope_and_cache_call
from tests.support.errors import refuses
from tests.support.samples import CASES, SAMPLES, cases_of, core_name, listed

pytestmark = pytest.mark.once_per_device  # Validation comes before any back end.


def blames(target, call, name, tensor, complaint):
    """With the tensor in the place of the argument `name`, the call is refused and the error names that."""
    __tracebackhide__ = True
    refuses(target, call.with_field(name, tensor), f"{cases_of(call).reported_name(name)} {complaint}")


@pytest.mark.parametrize("dtype", [torch.float64, torch.int16, torch.bool, torch.complex64], ids=str)
def test_every_tensor_has_its_type_checked(target, sample, dtype):
    for name, tensor in sample.tensors().items():
        if dtype != torch.bool or name not in cases_of(sample).masks.split():
            blames(target, sample, name, torch.zeros(tensor.shape, dtype=dtype), "has .*type")


def test_every_tensor_has_its_rank_checked(target, sample):
    for name, tensor in sample.tensors().items():
        blames(target, sample, name, tensor[(None,) * 7], "has rank")
        if tensor.numel() > 1 and name not in cases_of(sample).scalars.split():
            blames(target, sample, name, tensor[(0,) * tensor.dim()], "has (rank|shape)")


def test_every_size_is_checked(target, sample):
    """Which of two tensors that disagree gets the blame is not specified."""
    for name, tensor in sample.tensors().items():
        for dim in range(tensor.dim()):
            if (name, dim) not in cases_of(sample).free_sizes:
                shape = [size + (axis == dim) for axis, size in enumerate(tensor.shape)]
                refuses(
                    target, sample.with_field(name, poisoned(shape, tensor.dtype)), r"[\w.]+ has shape \["
                )


def test_every_last_stride_is_checked(target, sample):
    for name, tensor in sample.tensors().items():
        if tensor.numel() > 1 and cases_of(sample).strides(sample, name) != "any":
            spread = poisoned((*tensor.shape, 2), tensor.dtype)[..., 0]
            blames(target, sample, name, spread, "has strides")


def test_no_output_may_overlap_itself_or_another_argument(target, sample):
    tensors = sample.tensors()
    outputs = [
        name
        for name, t in tensors.items()
        if any(e.tensor.data_ptr() == t.data_ptr() for e in sample.expectations)
    ]
    assert set(outputs) == set(cases_of(sample).outputs.split()) & tensors.keys() != set()
    for name in outputs:
        output = tensors[name]
        blames(target, sample, name, output[:1].expand(output.shape), "has strides")
        for other in tensors.keys() - {name}:
            # The two share only the last bytes of one and the first of the other.
            first, second = tensors[other].nbytes, output.nbytes
            start = (first - 1) // 16 * 16
            memory = poisoned((start + second + 16,), torch.uint8)
            both = sample.with_field(
                other, memory[:first].view(tensors[other].dtype).view(tensors[other].shape)
            )
            both = both.with_field(name, memory[start : start + second].view(output.dtype).view(output.shape))
            a, b = map(cases_of(sample).reported_name, (name, other))
            refuses(target, both, f"({a} overlaps {b}|{b} overlaps {a})")


@pytest.mark.only_on("gpu", reason="mixing devices needs a GPU")
def test_every_tensor_has_its_device_checked(target, sample):
    mirror = Mirror(target.device)
    mirrored = sample.but(**mirror(sample.arguments))
    for name, tensor in sample.tensors().items():
        pattern = f"^{core_name(sample)}: (?=.*{cases_of(sample).reported_name(name)}).* is on .*, expected "
        with pytest.raises(ValueError, match=pattern):
            sample.operator(**mirrored.with_field(name, tensor.clone()).arguments)
    assert sample.but().faults(mirror) == []


def test_a_tensor_with_no_data_among_real_ones(target, sample):
    """A weight that was never loaded is on the meta device. It must not turn the call into a no-op."""
    mirror = Mirror(target.device)
    mirrored = sample.but(**mirror(sample.arguments))
    for name, tensor in sample.tensors().items():
        with target.force(), pytest.raises(ValueError, match=f"^{core_name(sample)}: .* is on .*, expected "):
            sample.operator(**mirrored.with_field(name, tensor.to("meta")).arguments)
    assert sample.but().faults(mirror) == []


@pytest.mark.parametrize(("operator", "name", "value", "complaint"), listed("bad_values"), ids=str)
def test_a_bad_value(target, operator, name, value, complaint):
    refuses(target, SAMPLES[operator](target.fp8_type).with_field(name, value), re.escape(complaint))


@pytest.mark.parametrize(("operator", "name", "dtype"), listed("bad_types"), ids=str)
def test_a_type_that_does_not_fit(target, operator, name, dtype):
    call = SAMPLES[operator](target.fp8_type)
    wrong = poisoned(call.tensors()[name].shape, dtype)
    blames(target, call, name, wrong, f"has type {str(dtype).removeprefix('torch.')}")


@pytest.mark.parametrize(("operator", "settings", "changes", "complaint"), listed("refused"))
def test_a_call_past_a_limit_or_of_no_valid_form(target, operator, settings, changes, complaint):
    call = CASES[operator].call(target.fp8_type, **settings)
    for name, value in changes.items():
        call = call.with_field(name, value)
    refuses(target, call, re.escape(complaint))


def test_an_error_says_what_came_and_what_was_expected(target):
    x, weight = (torch.ones(shape, dtype=BF16, device=target.device) for shape in [(3, 64), (32, 48)])
    with pytest.raises(ValueError, match=r"^linear: weight has shape \[32, 48\], expected \[\*, 64\]$"):
        tenon.linear(x, weight)


def test_a_shuffled_weight_with_fewer_columns_than_x(target):
    call = scaled_linear_call(target.fp8_type, k=48, shuffled=True)
    blames(target, call, "weight.codes", poisoned((32, 32), target.fp8), "has shape")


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


def test_a_pointer_inside_an_element():
    x = torch.frombuffer(bytearray(64), dtype=BF16, offset=1, count=8)
    with pytest.raises(ValueError, match=r"^rms_norm: x has a null or misaligned pointer"):
        tenon.rms_norm(x, None)


def test_a_sparse_tensor():
    x = torch.ones(3, 8, dtype=BF16)
    with pytest.raises(ValueError, match=r"^linear: weight .*, expected a dense tensor"):
        tenon.linear(x, x.to_sparse())
