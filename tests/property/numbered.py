"""Numbered cases. The operator, the seed, the number and the size decide a call, on any back end."""

import functools
import os
import random
import zlib
from pathlib import Path

import pytest
import torch

from tests.property.layouts import scattered
from tests.property.strategies import given_one_draw
from tests.support.samples import CASES

SEED = int(os.environ.get("TENON_SEED", "0"))

_MOST_TRIES = 300  # To shrink a failure, unless TENON_CASE asks for that case alone


class _OutOfTries(BaseException):
    """Hypothesis lets it through."""


def build(draw, target, operator, settings):
    draw.story.append(f"{operator}: {', '.join(f'{k}={v!r}' for k, v in settings.items())}")
    return CASES[operator].call(target.fp8_type, **settings)


def drawn_call(draw, target, operator):
    """Build a valid call, on the CPU."""
    call = build(draw, target, operator, CASES[operator].draw(draw))
    if draw.chance(0.6):
        call = scattered(call, draw)
        places = (f"{k} {t.stride()}+{t.data_ptr() % 16}" for k, t in call.tensors().items())
        draw.story.append("moved to strides + bytes past alignment: " + ", ".join(places))
    return call


class NumberedCases:
    """The cases of one test."""

    def __init__(self, node, target, operator):
        self._node, self._target, self._operator = node, target, operator

    def check(self, check, default_cases):
        """Call `check(draw)` on each. `default_cases` counts those of all operators together."""
        __tracebackhide__ = True
        numbers = self._numbers(default_cases)
        if not numbers:
            pytest.skip("this shard has no case of the operator")
        passed = sum(self._passes(check, number) for number in numbers)
        self._node.user_properties.append(("drawn", passed))
        if not passed:
            pytest.skip("no kernel that matches --kernel takes any of the calls")

    def _numbers(self, default):
        if "TENON_CASE" in os.environ:
            return [int(os.environ["TENON_CASE"])]
        total, shares = int(os.environ.get("TENON_CASES", default)), sum(c.share for c in CASES.values())
        shard, shards = map(int, os.environ.get("TENON_SHARD", "0/1").split("/"))
        assert 0 <= shard < shards, "TENON_SHARD is i/n, with i from 0 to n - 1"
        return range(shard, -(-total * CASES[self._operator].share // shares), shards)

    def _size(self, seed):
        share = {"gpu": 0.4, "model": 0, "cpu": 0.1}[self._target.kind]
        size = os.environ.get("TENON_SIZE") or (
            "large" if random.Random(f"size {seed}").random() < share else "small"
        )
        assert size in ("small", "large"), "TENON_SIZE is small or large"
        return size

    def _passes(self, check, number):
        """Return False if --kernel matches no kernel that takes the call."""
        __tracebackhide__ = True
        seed, alone = f"{SEED} {self._operator} {number}", "TENON_CASE" in os.environ
        size, reports = self._size(seed), []
        command = (
            f"TENON_SEED={SEED} TENON_CASE={number} TENON_SIZE={size} "
            f"pytest '{self._node.nodeid}' --backend {self._target.name}"
        )
        if path := os.environ.get("TENON_LAST_CASE"):  # A crash leaves no report.
            Path(path).write_text(command + "\n")
        tries = skips = 0

        def attempt(draw):
            nonlocal tries, skips
            if (tries := tries + 1) > _MOST_TRIES and not alone:
                raise _OutOfTries
            draw.number = number
            torch.default_generator.manual_seed(zlib.crc32(seed.encode()))
            try:
                check(draw)
            except pytest.skip.Exception:
                skips += 1
            except (Exception, pytest.fail.Exception) as error:
                notes = getattr(error, "__notes__", [])
                reports.append("\n".join([*draw.story, f"{type(error).__name__}: {error}", *notes]))
                raise

        try:
            given_one_draw(seed, attempt, size == "large")
        except (Exception, pytest.fail.Exception, _OutOfTries) as error:
            if not reports:
                raise
            shrunk = f"Shrunk:\n{reports[-1]}" if len(reports) > 1 else "It did not fail again."
            report = f"As drawn:\n{reports[0]}\n\n{shrunk}\n\nRerun: {command}"
            raise pytest.fail.Exception(report, pytrace=alone) from error if alone else None
        return not skips


def drawn_test(operators=CASES, **counts):
    """Make a test of `check(target, operator, draw)`, with so many cases on each kind of back end."""

    def decorate(check):
        @pytest.mark.parametrize("operator", operators)
        def test(request, target, operator):
            cases = NumberedCases(request.node, target, operator)
            cases.check(functools.partial(check, target, operator), counts[target.kind])

        return test

    return decorate
