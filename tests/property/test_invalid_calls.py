"""Runs refusals.py in a child process, which must neither crash nor hang."""

import os

import pytest

from tests.support.process import run_pytest


@pytest.mark.once_per_device
def test_invalid_calls_are_refused(target):
    patience = 120 + int(os.environ.get("TENON_CASES", "0")) / 4
    status, output = run_pytest("tests/property/refusals.py", "--backend", target.name, timeout=patience)
    assert status == 0, output
