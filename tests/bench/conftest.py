"""Fixtures of the benchmark's tests."""

import pytest

from tenon.bench import ceilings, peers, timing


@pytest.fixture
def forget_peers():
    """The loaders remember what they found, which must not outlive a test's stand-ins."""
    yield
    for loader in vars(peers).values():
        if hasattr(loader, "cache_clear"):
            loader.cache_clear()


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setitem(ceilings._BUFFER_BYTES, "cpu", 2**20)
    monkeypatch.setitem(ceilings._MATRIX_SIZE, "cpu", 64)
    monkeypatch.setitem(timing._LIMITS, "cpu", timing._Limits(2**20, 4, 1, 1e-3))
