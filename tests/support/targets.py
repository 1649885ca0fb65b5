"""The back ends under test, and how a call is run on each of their kernels."""

import contextlib
import ctypes
import functools

import pytest
import torch

import tenon
from tenon import _control, _library
from tenon._testing.judge import Same
from tenon._testing.memory import Mirror

AMD_MODELS = ("model_gfx942", "model_gfx950")
WAVE_MODELS = ("model_cuda", *AMD_MODELS)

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


def kind(name):
    return "gpu" if is_gpu(name) else "model" if name in WAVE_MODELS else "cpu"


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
    library.tenon_model_sms.restype = ctypes.POINTER(ctypes.c_int)
    return library


@contextlib.contextmanager
def _set(variable, value):
    before, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = before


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


def differences(call, first, second):
    """The arguments whose memory differs between two mirrors."""
    return [name for name, t in call.tensors().items() if not torch.equal(first.memory(t), second.memory(t))]


class Target:
    """One back end."""

    def __init__(self, name, kernel_filter="", every_configuration=False):
        backend = _backend(name)
        self.name = name
        self.device = torch.device(backend.device_type)
        self.kind = kind(name)
        self.is_gpu, self.runs_gpu_code = self.kind == "gpu", self.kind != "cpu"
        self.fp8 = backend.fp8
        self.ran = set()
        self._kernel_filter = kernel_filter
        self._every_configuration = every_configuration or self.is_gpu
        self._paired_launches = 0

    @property
    def shipped(self):
        """Every configuration that this device can run. A field that a call decides is 0."""
        lacks_wgmma = self.name == "cuda" and torch.cuda.get_device_capability() != (9, 0)
        return {
            s for s in _control.shipped(self.name) if not (lacks_wgmma and s.kernel.startswith("hopper."))
        }

    @property
    def kernels(self):
        return {step.kernel for step in self.shipped}

    def fp8_type(self, other=False):
        """The back end's own fp8 flavour or, where it takes both, optionally the other."""
        return self.other_fp8 if other and not self.runs_gpu_code else self.fp8

    @property
    def other_fp8(self):
        return torch.float8_e4m3fn if self.fp8 == torch.float8_e4m3fnuz else torch.float8_e4m3fnuz

    def force(self, kernel=None):
        return tenon.force(backend=self.name, kernel=kernel)

    def plan(self, call):
        return self.plan_in_place(call.operator, Mirror(self.device)(call.arguments))

    def plan_in_place(self, operator, arguments, kernel=None):
        """The plan for tensors that are already on the device."""
        with self.force(kernel or None):
            return tenon.plan(operator, **arguments)

    def candidates(self, call):
        """The kernels to force for a call."""
        plan = self.plan(call)
        assert plan.backend == self.name
        assert plan.kernel in plan.candidates
        chosen = [kernel for kernel in plan.candidates if self._kernel_filter in kernel]
        if not chosen:
            pytest.skip(f"no kernel that matches --kernel {self._kernel_filter} takes this call")
        return chosen

    def launch(self, operator, arguments, kernel, workspace_byte=0xFF):
        """Run on tensors that are already on the device, and prove that `kernel`, once, did the work.

        An empty call has the kernel "", and must launch nothing.
        """
        size = self.plan_in_place(operator, arguments, kernel).workspace_bytes
        dirty = dirty_workspace(self.device, size, workspace_byte)
        with self.force(kernel or None), _control.count_calls() as counts, dirty:
            result = operator(**arguments)
        assert {name: calls for name, (calls, _) in counts.items()} == ({kernel: 1} if kernel else {})
        self.ran.update(counts)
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

    def workspace_ceiling(self, size):
        """Within the block, a wave model slices the calls that need more workspace than this."""
        return _set(ctypes.c_size_t.in_dll(_scheduler(self.name), "tenon_model_workspace_ceiling"), size)

    def sms(self, count):
        """Within the block, a wave model has this many SMs. None, or another back end, changes nothing."""
        if count is None or self.name not in WAVE_MODELS:
            return contextlib.nullcontext()
        return _set(_scheduler(self.name).tenon_model_sms().contents, count)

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
        changed = differences(call, first, second)
        assert not changed, f"{kernel}: the order of blocks, waves or lanes changes {', '.join(changed)}"
        return first

    def as_judged(self, call, kernel):
        """The call, with what it expects of this kernel."""
        return call.for_kernel(kernel) if self.is_gpu else call

    def as_repeated(self, call, kernel=None):
        """Run the call, which must be right. Return it expecting the very bits that it gave."""
        kernel = kernel or self.plan(call).kernel
        judged, mirror = self.as_judged(call, kernel), self.run(call, kernel)
        assert judged.faults(mirror) == [], kernel
        return call.but().expect(*(Same(e.tensor, mirror.fetch(e.tensor)) for e in judged.expectations))

    def configurations(self, call, every=False):
        """The cheapest configuration of each kernel that takes the call, or all of them."""
        kernels, steps = self.candidates(call), self.plan(call).configurations
        if every or self._every_configuration:
            return [step for step in steps if step.kernel in kernels]
        return [next(step for step in steps if step.kernel == kernel) for kernel in kernels]

    def check(self, call, steps=None):
        """Run the call in each of its `configurations`, and report every one that is wrong."""
        __tracebackhide__ = True
        assert call.expectations
        verdicts = {}
        for step in steps or self.configurations(call):
            try:
                with tenon.force(**step._asdict()):
                    verdicts[step] = self.as_judged(call, step.kernel).faults(self.run(call, step.kernel))
            except (AssertionError, RuntimeError) as error:
                error.add_note(f"while running {step}")
                raise
        if any(verdicts.values()):
            lines = [
                f"{step.kernel}: " + "\n    ".join([*faults, str(step)] if faults else ["right"])
                for step, faults in verdicts.items()
            ]
            pytest.fail("\n".join(sorted(lines, key=lambda line: line.endswith("right"))), pytrace=False)
