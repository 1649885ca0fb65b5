"""Numbered cases. The operator, the seed, the number and the size decide a call, on any machine."""

import contextlib
import dataclasses
import inspect
import os

import pytest
import torch

from tests.property.dice import Dice
from tests.property.drawers import DRAWERS
from tests.property.layouts import scattered

SEED = int(os.environ.get("TENON_SEED", "0"))

# These have several kernels, or many paths in one, so they get three times the cases of the others.
_INTRICATE = ("linear", "scaled_linear", "varlen_attention", "paged_attention", "mla_attention", "moe")
_SHARES = {operator: 3 if operator in _INTRICATE else 1 for operator in DRAWERS}


def _numbers(operator, default):
    if "TENON_CASE" in os.environ:
        return [int(os.environ["TENON_CASE"])]
    count = -(-int(os.environ.get("TENON_CASES", default)) * _SHARES[operator] // sum(_SHARES.values()))
    shard, shards = map(int, os.environ.get("TENON_SHARD", "0/1").split("/"))
    assert 0 <= shard < shards, "TENON_SHARD is i/n, with i from 0 to n - 1"
    return range(shard, count, shards)


def _size(target, operator, number):
    if size := os.environ.get("TENON_SIZE"):
        assert size in ("small", "large"), "TENON_SIZE is small or large"
        return size
    share = 0.4 if target.is_gpu else 0 if target.runs_gpu_code else 0.1
    return "large" if Dice(f"size {SEED} {operator} {number}").chance(share) else "small"


@dataclasses.dataclass
class Draw:
    operator: str
    number: int
    size: str
    story: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.dice = Dice(f"{SEED} {self.operator} {self.number}", self.size == "large")

    def call(self, target, operator=None):
        """Build the next valid call, on the CPU."""
        builder, settings = DRAWERS[operator or self.operator](self.dice)
        self.story.append(f"{builder.__name__}({', '.join(f'{k}={v!r}' for k, v in settings.items())})")
        torch.default_generator.manual_seed(self.dice.getrandbits(32))
        takes_fp8 = "fp8_type" in inspect.signature(builder).parameters
        call = builder(*[target.fp8_type] * takes_fp8, **settings)
        if self.dice.chance(0.6):
            call = scattered(call, self.dice)
            places = (f"{k} {t.stride()}+{t.data_ptr() % 16}" for k, t in call.tensors().items())
            self.story.append("moved to strides + bytes past alignment: " + ", ".join(places))
        return call


class Draws:
    """The cases of one test. Each failure is kept with its command, and the other cases still run."""

    _MOST_FAILURES = 5

    def __init__(self, node, target, operator):
        self._node, self._target, self._operator = node, target, operator
        self._failures = []

    def check(self, check, default_cases):
        """Call `check(draw)` on each. `default_cases` counts those of all operators together."""
        __tracebackhide__ = True
        numbers = _numbers(self._operator, default_cases)
        if not numbers:
            pytest.skip("this shard has no case of the operator")
        passed = 0
        for number in numbers:
            draw = Draw(self._operator, number, _size(self._target, self._operator, number))
            with self._reporting(draw):
                check(draw)
                passed += 1
            if len(self._failures) == self._MOST_FAILURES:
                break
        self._node.user_properties.append(("drawn", passed))
        if self._failures:
            pytest.fail("\n\n".join(self._failures), pytrace=False)
        if not passed:
            pytest.skip("no kernel that matches --kernel takes any of the calls")

    @contextlib.contextmanager
    def _reporting(self, draw):
        command = (
            f"TENON_SEED={SEED} TENON_CASE={draw.number} TENON_SIZE={draw.size} "
            f"pytest '{self._node.nodeid}' --backend {self._target.name}"
        )
        announce(command)
        try:
            yield
        except pytest.skip.Exception:
            pass  # --kernel matches no kernel that takes this call.
        except (Exception, pytest.fail.Exception) as error:
            if "TENON_CASE" in os.environ:
                error.add_note("\n".join(draw.story))
                raise
            lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]
            self._failures.append("\n".join([*draw.story, *lines, f"Rerun: {command}"]))


def announce(command):
    """A crash leaves no report, so TENON_LAST_CASE may name a file that always holds the current case."""
    if path := os.environ.get("TENON_LAST_CASE"):
        with open(path, "w") as file:
            print(command, file=file)
