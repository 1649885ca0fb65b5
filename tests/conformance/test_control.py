"""Asking for a kernel and forcing one, and the outputs that the Python layer allocates."""

import concurrent.futures

import pytest
import torch

import tenon
from tenon import _control, _library
from tenon._testing.attention import paged_call
from tenon._testing.call import Call
from tenon._testing.gemm import linear_call
from tenon._testing.judge import Near
from tenon._testing.memory import BF16, FP32, Mirror
from tests.support.samples import CASES, SAMPLES


@pytest.mark.parametrize("name", SAMPLES)
def test_plan_runs_nothing_and_names_what_then_runs(target, name):
    call, mirror = SAMPLES[name](target.fp8_type), Mirror(target.device)
    with target.force():
        with _control.count_calls() as planned:
            plan = tenon.plan(call.operator, **mirror(call.arguments))
        assert (planned, call.but().faults(mirror)) == ({}, [])
        with _control.count_calls() as ran:
            call.operator(**mirror(call.arguments))
    assert list(ran) == [plan.kernel]
    assert call.faults(mirror) == []


@pytest.mark.parametrize("name", SAMPLES)
def test_outputs_that_are_left_out_are_allocated_and_returned(target, name):
    call = SAMPLES[name](target.fp8_type)
    returned = CASES[name].returned.split()
    with target.force():
        result = call.operator(**Mirror(target.device)(call.arguments | dict.fromkeys(returned)))
    results = [] if result is None else result if isinstance(result, tuple) else [result]
    if hasattr(result, "_fields"):
        returned = [f"out.{field}" for field in result._fields]
    for key, tensor in zip(returned, results, strict=True):
        given = call.tensors()[key]
        [expectation] = [e for e in call.expectations if e.tensor.data_ptr() == given.data_ptr()]
        assert (tensor.dtype, tensor.shape, tensor.is_contiguous()) == (
            given.dtype,
            given.shape,
            True,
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


def test_a_kernel_of_another_operator_is_refused(target):
    call, mirror = linear_call(), Mirror(target.device)
    for kernel in ("cpu.norm", "gpu.norm", "fastest"):
        with (
            target.force(kernel),
            pytest.raises(ValueError, match=f"^linear: kernel is '{kernel}', expected one of"),
        ):
            call.operator(**mirror(call.arguments))
    assert call.but().faults(mirror) == []


def test_a_forced_kernel_never_gives_way_to_another(target):
    if not target.runs_gpu_code:
        pytest.skip("each CPU kernel takes every call")
    call, mirror = linear_call(m=300, k=7), Mirror(target.device)
    refusing = {name for name in target.kernels if ".linear" in name} - set(target.plan(call).candidates)
    assert refusing
    for kernel in refusing:
        with target.force(kernel), pytest.raises(RuntimeError, match=f"^linear: kernel {kernel} cannot run"):
            call.operator(**mirror(call.arguments))
    assert call.but().faults(mirror) == []


def test_a_plan_lists_the_chosen_configuration_first_and_each_can_be_pinned(target):
    call = linear_call(m=20, k=1024)
    plan = target.plan(call)
    assert plan.steps == plan.configurations[:1]
    for step in plan.configurations:
        with tenon.force(**step._asdict()):
            assert target.plan(call).steps == (step,)
    assert ("steps=(Step(" in repr(plan)) == target.runs_gpu_code


def test_a_pin_that_nothing_meets_is_refused(target):
    call, mirror = linear_call(), Mirror(target.device)
    message = r"^linear: no configuration with splits 5 can run this call, expected \(splits \d\)"
    with target.force(), tenon.force(splits=5), pytest.raises(RuntimeError, match=message):
        call.operator(**mirror(call.arguments))
    assert call.but().faults(mirror) == []


@pytest.mark.parametrize(
    "pin", [{"splits": 0}, {"stages": 2**31}, {"cluster": 2.0}, {"tile": 64}, {"tile": (8,)}]
)
def test_a_pin_must_be_positive_ints(pin):
    with pytest.raises(ValueError, match=f"^force: {next(iter(pin))} is .*, expected .* positive int"):
        tenon.force(**pin)


def test_a_mixed_batch_has_a_step_for_each_kind_of_sequence(target):
    if not target.runs_gpu_code:
        pytest.skip("the CPU has one kernel for attention")
    plan = target.plan(paged_call(target.fp8_type, kv_lens=[9, 30, 40], q_lens=[1, 12, 17], heads=(8, 2)))
    tiled = plan.kernel.replace("mixed", "tiled")
    assert [step.kernel for step in plan.steps][:3] == ["gpu.attention_stream"] * 2 + [tiled]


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


def test_a_back_end_refuses_tensors_of_another_device(target):
    if not target.is_gpu:
        pytest.skip("mixing devices needs a GPU")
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
