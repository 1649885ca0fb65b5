"""Fixtures of the benchmark's tests."""

import pytest

from tenon.bench import peers


@pytest.fixture
def forget_peers():
    """The loaders remember what they found, which must not outlive a test's stand-ins."""
    yield
    for loader in vars(peers).values():
        if hasattr(loader, "cache_clear"):
            loader.cache_clear()
