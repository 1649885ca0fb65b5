"""The back ends under test, and how a call is run on each of their kernels."""

import contextlib
import ctypes
import functools

import pytest
import torch

import tenon
from tenon import _control, _library
from tenon._testing.memory import Mirror

AMD_MODELS = ("model_gfx942", "model_gfx950")
WAVE_MODELS = ("model_cuda", *AMD_MODELS)

_SIMPLE = (
    *("norm", "activation", "shuffle", "rope", "merge", "quantize", "recode", "batched_linear"),
    *("mla_prepare", "merge_parts", "route", "sort_experts"),
)
_CPU_KERNELS = {f"cpu.{name}" for name in (*_SIMPLE, "linear", "attention", "mla", "moe")}
_GPU_KERNELS = {
    f"gpu.{name}"
    for name in (
        *_SIMPLE,
        "linear_stream",
        "linear_tiled",
        "attention_stream",
        "attention_tiled",
        "attention_mixed",
        "mla_stream",
        "mla_tiled",
        "moe_stream",
        "moe_tiled",
    )
}
_HOPPER_KERNELS = {
    f"hopper.{name}"
    for name in (
        "linear_stream",
        "linear_tiled",
        "attention_tiled",
        "attention_mixed",
        "mla_tiled",
        "moe_tiled",
    )
}


_replacements = {}


def _module(model):
    return _replacements.get(model, _library.DIRECTORY / f"libtenon_{model}.so")


def replace_model(name, path):
    """Take a wave model from another file. This must come before any other call here."""
    _replacements[name] = path


@functools.cache
def problems():
    """Map each back end to the reason that it cannot run here, which is empty if it can."""
    models = {
        name: "" if _module(name).is_file() else f"{_module(name)} is not built" for name in WAVE_MODELS
    }
    return {backend.name: "" if backend.devices else backend.problem for backend in tenon.backends()} | models


def is_gpu(name):
    return any(backend.name == name and backend.device_type != "cpu" for backend in tenon.backends())


def first_of_each_device(names):
    return list({is_gpu(name): name for name in reversed(names)}.values())


@functools.cache
def _backend(name):
    if name in WAVE_MODELS and all(backend.name != name for backend in tenon.backends()):
        _control.load_backend(_module(name))
    return next(backend for backend in tenon.backends() if backend.name == name)


@functools.cache
def _scheduler(model):
    library = ctypes.CDLL(_module(model))
    library.tenon_model_mirror.restype = ctypes.c_bool
    return library


@contextlib.contextmanager
def dirty_workspace(device, size, byte):
    """Arrange that the workspace which the binding is about to allocate is full of `byte`."""
    if device.type != "cpu":
        if size:  # PyTorch's allocator answers a request with the block just freed by an equal one.
            torch.full((size,), byte, dtype=torch.uint8, device=device)
        yield
        return
    m_perturb = -6  # glibc then fills each new allocation with the complement of the value's low byte.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(m_perturb, 0x100 | (byte ^ 0xFF))
    try:
        yield
    finally:
        mallopt(m_perturb, 0)


class Target:
    """One back end."""

    def __init__(self, name, kernel_filter=""):
        backend = _backend(name)
        self.name = name
        self.device = torch.device(backend.device_type)
        self.is_gpu = backend.device_type != "cpu"
        self.runs_gpu_code = self.is_gpu or name in WAVE_MODELS
        self.fp8 = backend.fp8
        self.ran = set()
        self._kernel_filter = kernel_filter
        self._paired_launches = 0

    @property
    def kernels(self):
        """Every kernel that the back end should have."""
        if self.name == "model_cuda" or (
            self.name == "cuda" and torch.cuda.get_device_capability() == (9, 0)
        ):
            return _GPU_KERNELS | _HOPPER_KERNELS
        return _GPU_KERNELS if self.runs_gpu_code else _CPU_KERNELS

    def fp8_type(self, other=False):
        """The back end's own fp8 flavour or, where it takes both, optionally the other."""
        return self.other_fp8 if other and not self.runs_gpu_code else self.fp8

    @property
    def other_fp8(self):
        return torch.float8_e4m3fn if self.fp8 == torch.float8_e4m3fnuz else torch.float8_e4m3fnuz

    def force(self, kernel=None):
        return tenon.force(backend=self.name, kernel=kernel)

    def plan(self, call):
        with self.force():
            return tenon.plan(call.operator, **Mirror(self.device)(call.arguments))

    def candidates(self, call):
        """The kernels to force for a call."""
        plan = self.plan(call)
        assert plan.backend == self.name
        assert plan.kernel in plan.candidates
        assert set(plan.candidates) <= self.kernels, "a new kernel must be listed in this file"
        chosen = [kernel for kernel in plan.candidates if self._kernel_filter in kernel]
        if not chosen:
            pytest.skip(f"no kernel that matches --kernel {self._kernel_filter} takes this call")
        return chosen

    def launch(self, operator, arguments, kernel, workspace_byte=0xFF):
        """Run on tensors that are already on the device, and prove that `kernel`, once, did the work."""
        with self.force(kernel):
            size = tenon.plan(operator, **arguments).workspace_bytes
            with _control.count_calls() as counts, dirty_workspace(self.device, size, workspace_byte):
                result = operator(**arguments)
        assert {name: calls for name, (calls, _) in counts.items()} == {kernel: 1}
        self.ran.add(kernel)
        return result

    @contextlib.contextmanager
    def opposite_order(self):
        """Within the block, a wave model takes blocks, waves and lanes the other way round."""
        mirror = _scheduler(self.name).tenon_model_mirror
        before = mirror(False)
        mirror(not before)
        try:
            yield
        finally:
            mirror(before)

    @contextlib.contextmanager
    def workspace_ceiling(self, size):
        """Within the block, a wave model slices the calls that need more workspace than this."""
        ceiling = ctypes.c_size_t.in_dll(_scheduler(self.name), "tenon_model_workspace_ceiling")
        before, ceiling.value = ceiling.value, size
        try:
            yield
        finally:
            ceiling.value = before

    def launches_in_one_order(self):
        """A count that grows with each launch on a wave model, except those of `run` on an AMD one."""
        return _scheduler(self.name).tenon_model_launches() - self._paired_launches

    def run(self, call, kernel=None, workspace_byte=0xFF):
        """Run on a copy of the arguments, and return the `Mirror` that holds it.

        An AMD model runs twice, in opposite orders, and must give the same bits.
        """
        kernel = kernel or self.plan(call).kernel

        def once():
            mirror = Mirror(self.device)
            self.launch(call.operator, mirror(call.arguments), kernel, workspace_byte)
            return mirror

        if self.name not in AMD_MODELS:
            return once()
        before = self.launches_in_one_order()
        first = once()
        with self.opposite_order():
            second = once()
        self._paired_launches += self.launches_in_one_order() - before
        changed = [n for n, t in call.tensors().items() if not torch.equal(first.memory(t), second.memory(t))]
        assert not changed, f"{kernel}: the order of blocks, waves or lanes changes {', '.join(changed)}"
        return first

    def as_judged(self, call, kernel):
        """The call, with what it expects of this kernel."""
        if call.on_hopper and self.is_gpu and kernel.startswith("hopper."):
            return call.but().expect(*call.on_hopper())
        return call

    def check(self, call):
        """Run the call on each kernel that takes it, and report every one that is wrong."""
        __tracebackhide__ = True
        assert call.expectations
        verdicts = {}
        for kernel in self.candidates(call):
            try:
                verdicts[kernel] = self.as_judged(call, kernel).faults(self.run(call, kernel))
            except RuntimeError as error:
                error.add_note(f"while running {kernel}")
                raise
        if any(verdicts.values()):
            lines = [
                f"{kernel}: " + ("\n    ".join(faults) or "right") for kernel, faults in verdicts.items()
            ]
            pytest.fail("\n".join(sorted(lines, key=lambda line: line.endswith("right"))), pytrace=False)
