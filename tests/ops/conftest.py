from tests.conformance.conftest import pytest_runtest_call  # noqa: F401
