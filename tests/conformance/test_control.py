"""Asking for a kernel and forcing one, and the outputs that the Python layer allocates."""

import concurrent.futures
import math

import pytest
import torch

import tenon
from tenon import _control, _library
from tenon._testing.attention import paged_call
from tenon._testing.call import Call
from tenon._testing.gemm import linear_call
from tenon._testing.judge import Near
from tenon._testing.memory import BF16, FP32, Mirror
from tests.support.errors import raises
from tests.support.samples import cases_of


def test_plan_runs_nothing_and_names_what_then_runs(target, sample):
    mirror = Mirror(target.device)
    with target.force():
        with _control.count_calls() as planned:
            plan = tenon.plan(sample.operator, **mirror(sample.arguments))
        assert (planned, sample.but().faults(mirror)) == ({}, [])
        with _control.count_calls() as ran:
            sample.operator(**mirror(sample.arguments))
    assert list(ran) == [plan.kernel]
    assert sample.faults(mirror) == []


def test_outputs_that_are_left_out_are_allocated_and_returned(target, sample):
    returned = cases_of(sample).returned.split()
    with target.force():
        result = sample.operator(**Mirror(target.device)(sample.arguments | dict.fromkeys(returned)))
    results = [] if result is None else result if isinstance(result, tuple) else [result]
    if hasattr(result, "_fields"):
        returned = [f"out.{field}" for field in result._fields]
    for key, tensor in zip(returned, results, strict=True):
        given = sample.tensors()[key]
        [expectation] = [e for e in sample.expectations if e.tensor.data_ptr() == given.data_ptr()]
        assert (tensor.dtype, tensor.shape) == (given.dtype, given.shape) and tensor.is_contiguous()
        if isinstance(expectation, Near):  # What a caller's output would keep is zeros.
            expectation = Near(
                given,
                *(
                    torch.as_tensor(x).nan_to_num(0, math.inf, -math.inf)
                    for x in (expectation.value, expectation.slack)
                ),
            )
        assert not expectation.fault(tensor.cpu()[: len(expectation.tensor)])  # A sorted list ends early.


def test_linear_takes_leading_dimensions_in_any_order(target):
    call = linear_call(m=(2, 3), out=FP32)
    [expected] = call.expectations
    x, weight = Mirror(target.device)([call["x"].transpose(0, 1), call["weight"]])
    with target.force():
        out = tenon.linear(x, weight, out_dtype=FP32)
    assert out.dtype == FP32
    assert not expected.fault(out.cpu().transpose(0, 1))


def test_broadcast_inputs_are_read_in_place(target):
    whole = linear_call()
    [expected] = whole.expectations
    call = whole.but(x=whole["x"][:1].expand(3, -1))
    target.check(call.expect(Near(call["out"], expected.value[:1], expected.slack[:1])))


@pytest.mark.parametrize("kernel", ["cpu.norm", "gpu.norm", "fastest"])
def test_a_kernel_of_another_operator_is_refused(target, kernel):
    with target.force(kernel):
        raises(target, linear_call(), ValueError, f"^linear: kernel is '{kernel}', expected one of")


@pytest.mark.only_on("gpu", "model", reason="each CPU kernel takes every call")
def test_a_forced_kernel_never_gives_way_to_another(target):
    call = linear_call(m=300, k=7)
    refusing = {name for name in target.kernels if ".linear" in name} - set(target.plan(call).candidates)
    assert refusing
    for kernel in refusing:
        with target.force(kernel):
            raises(target, call, RuntimeError, f"^linear: kernel {kernel} cannot run")


def test_a_plan_lists_the_chosen_configuration_first_and_each_can_be_pinned(target):
    call = linear_call(m=20, k=1024)
    plan = target.plan(call)
    assert plan.steps == plan.configurations[:1]
    for step in plan.configurations:
        with tenon.force(**step._asdict()):
            assert target.plan(call).steps == (step,)
    assert ("steps=(Step(" in repr(plan)) == target.runs_gpu_code


def test_a_pin_that_nothing_meets_is_refused(target):
    message = r"^linear: no configuration with splits 5 can run this call, expected \(splits \d\)"
    with tenon.force(splits=5):
        raises(target, linear_call(), RuntimeError, message)


@pytest.mark.parametrize(
    "pin", [{"splits": 0}, {"stages": 2**31}, {"cluster": 2.0}, {"tile": 64}, {"tile": (8,)}]
)
def test_a_pin_must_be_positive_ints(pin):
    with pytest.raises(ValueError, match=f"^force: {next(iter(pin))} is .*, expected .* positive int"):
        tenon.force(**pin)


@pytest.mark.only_on("gpu", "model", reason="the CPU has one kernel for attention")
def test_a_mixed_batch_has_a_step_for_each_kind_of_sequence(target):
    plan = target.plan(paged_call(target.fp8_type, kv_lens=[9, 30, 40], q_lens=[1, 12, 17], heads=(8, 2)))
    kernels = sorted(step.kernel for step in plan.steps)
    assert kernels == [plan.kernel.replace("mixed", kind) for kind in ("stream", "tiled")]


def backend_now():
    return tenon.plan(tenon.rms_norm, torch.ones(1, 8, dtype=BF16), None).backend


def test_the_default_is_the_first_back_end_that_can_run():
    usable = [b.name for b in tenon.backends() if b.devices and b.device_type == "cpu"]
    assert backend_now() == usable[0]
    assert all(bool(backend.devices) != bool(backend.problem) for backend in tenon.backends())


def test_an_unknown_back_end_is_refused():
    with (
        tenon.force(backend="tpu"),
        pytest.raises(ValueError, match=r"^rms_norm: backend is 'tpu', expected one of"),
    ):
        backend_now()


def test_a_file_that_is_no_back_end_is_refused(tmp_path):
    before = tenon.backends()
    for path in (tmp_path / "missing.so", _library.DIRECTORY / "libtenon.so"):
        with pytest.raises(RuntimeError, match=f"^load_backend: .*{path.name}"):
            _control.load_backend(path)
    assert tenon.backends() == before


@pytest.mark.only_on("gpu", reason="mixing devices needs a GPU")
def test_a_back_end_refuses_tensors_of_another_device(target):
    with target.force(), pytest.raises(ValueError, match=r"^rms_norm: x is on the CPU, expected"):
        backend_now()


def test_forcing_nests_and_ends_with_its_block():
    default = backend_now()
    with tenon.force(backend="cpu_portable"):
        with pytest.raises(ValueError, match="backend is 'tpu'"), tenon.force(backend="tpu"):
            backend_now()
        with tenon.force(kernel="cpu.norm"):
            assert backend_now() == "cpu_portable"
        assert backend_now() == "cpu_portable"
    assert backend_now() == default


def test_forcing_holds_for_one_thread():
    default = backend_now()
    with tenon.force(backend="tpu"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(backend_now).result() == default


def test_a_failed_plan_leaves_calls_running(target):
    call = linear_call()
    with pytest.raises(ValueError, match="weight has shape"):
        target.plan(Call(tenon.linear, call["x"], call["weight"][:, :8]))
    target.check(call)
