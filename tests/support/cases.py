"""The forms in which tests/ops/FAMILY/ states its cases. Settings are keyword arguments of a builder."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

import pytest

from tenon._testing.memory import BF16, FP16, FP32

INT_MAX = 2**31 - 1
FAR_ROWS = 48

_SHORT_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}


def strides(free="", contiguous="", shuffled="", merged_rank=9):
    """Make a `Cases.strides`. `shuffled` tensors are contiguous if the call's layout is "shuffled".

    From `merged_rank` on, a tensor's leading axes must merge into one.
    """

    def allowed(call, name):
        if name in contiguous.split() or (name in shuffled.split() and call["layout"] == "shuffled"):
            return "contiguous"
        if name in free.split():
            return "any"
        return "in order" if call.tensors()[name].dim() >= merged_rank else "rows"

    return allowed


@dataclass
class Cases:
    """All that the shared tests know of one operator. Tensors are named as `Call.tensors` names them, and a
    string lists several with spaces between.
    """

    name: str
    build: Callable
    _: KW_ONLY

    sample: dict  # The settings of one small call, with every optional tensor that it can have
    options: dict = field(default_factory=dict)  # With these too, its scalars are off their defaults.
    draw: Callable  # Takes a `Draw` of tests/property/strategies.py, and returns valid settings.
    share: int = 1  # Of the drawn cases: 3 for an operator with several kernels, or many paths in one
    loud: Callable | None = None  # Its recipe, as in loudness.py,
    moves: tuple[str, str] | None = None  # or, if it only moves elements, their input and output

    # What the operator's arguments are
    core_name: str = ""  # The C++ operator, with which errors begin, if it has another name
    reported: Mapping = field(default_factory=dict)  # A tensor's name in errors, if not its last part
    outputs: str = "out"
    returned: str = "out"  # The arguments that are allocated and returned if they are left out
    tokens: Sequence[str] = ("x out",)  # The tensors whose first axis, second axis and so on counts tokens
    token_inputs: str = "x"  # Those that reach only their own token's results
    may_hide: str = ""  # "infinity", or "all" for NaN too, in such an input may give a finite result.
    strides: Callable = field(default_factory=strides)  # "any", "rows", "in order", "contiguous", "aligned"
    free_sizes: Collection[tuple[str, int]] = ()  # The axes that nothing else has to agree with
    scalars: str = ""  # The tensors that may also have rank 0
    any_rank: str = ""  # Those that have forms of several ranks
    masks: str = ""  # Those that may also be bool
    size_options: str = ""  # The integers that size an output or a loop

    # Faults to put into the sample
    bad_values: Sequence = ()  # (argument, value, the start of the complaint)
    bad_types: Sequence = ()  # (tensor, a type that some other argument takes)
    wild: Sequence = ()  # (tensor of indices, a place in it, a value that is out of range)

    # The settings of other calls. Each mapping has a label for its key.
    entangled: Mapping = field(default_factory=dict)  # Arguments share memory, or hold fp8.
    configurations: Mapping = field(default_factory=dict)  # With the sample, they admit every tile and split.
    splits: Mapping = field(default_factory=dict)  # A sum is split, and its order could vary.
    full_size: Mapping = field(default_factory=dict)  # Likewise, on a GPU
    threaded: Mapping = field(default_factory=dict)  # They cross the CPU kernels' own boundaries.
    deepest: Mapping = field(default_factory=dict)  # The CPU kernels take the most stack.
    refused: Sequence = ()  # (settings, arguments to change then, the start of the complaint)
    fp8: Sequence = ()  # (settings, the argument that is blamed for a flavour that the device lacks)
    far_apart: tuple | None = None  # (settings, up to four tensors of FAR_ROWS rows, to be moved far apart)

    def __post_init__(self):
        assert bool(self.loud) != bool(self.moves), f"{self.name} needs one of `loud` and `moves`"
        self.core_name = self.core_name or self.name

    def call(self, fp8_type, **settings):
        return _call(self.build, settings, fp8_type)

    def reported_name(self, tensor):
        return self.reported.get(tensor, tensor.rpartition(".")[2])

    def token_axes(self):
        return {name: axis for axis, names in enumerate(self.tokens) for name in names.split()}


def _call(build, settings, fp8_type):
    takes_fp8 = "fp8_type" in inspect.signature(build).parameters
    return build(**settings, fp8_type=fp8_type) if takes_fp8 else build(**settings)


def round_up(size, step):
    return -(-size // step) * step


def _label(value):
    if isinstance(value, dict):
        return f"({_name(value)})"
    if isinstance(value, list | tuple):
        return ".".join(map(_label, value)) if len(value) <= 6 else f"{len(value)}x"
    return _SHORT_NAMES.get(value) or str(value).removeprefix("torch.")


def _name(settings):
    return ",".join(key if value is True else f"{key}:{_label(value)}" for key, value in settings.items())


def case(**settings):
    """A case for `pytest.mark.parametrize`, named after its settings."""
    return pytest.param(settings, id=_name(settings) or "defaults")


def large(**settings):
    """A full-size case, which only a GPU runs."""
    return pytest.param(settings, id=_name(settings), marks=pytest.mark.large)


def with_each(cases, variants):
    """Repeat each case with every variant's settings, where it has none of its own."""
    result = {}
    for param, variant in itertools.product(cases, variants):
        settings = variant | param.values[0]
        result[repr(settings)] = pytest.param(settings, id=_name(settings), marks=param.marks)
    return list(result.values())


def in_types(cases, dtypes=(BF16, FP16)):
    return with_each(cases, [{"dtype": dtype} for dtype in dtypes])


@functools.lru_cache(maxsize=3)
def _shared(build, own_fp8, other_fp8):
    """Back ends that take the same types of fp8 share a call, so that its reference runs once."""
    return build(lambda other: other_fp8 if other else own_fp8)


def check_each(builder, cases):
    """Make the test that every kernel gives the reference's result for the builder's call in each case."""
    builds = [p._replace(values=[functools.partial(_call, builder, *p.values)]) for p in cases]

    @pytest.mark.parametrize("build", builds)
    def test(target, build):
        fp8 = target.fp8_type
        target.check(build(fp8) if target.is_gpu else _shared(build, fp8(), fp8(other=True)))

    return test
