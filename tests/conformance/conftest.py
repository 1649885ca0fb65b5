"""On the AMD models, every launch of the suite runs in both orders."""

import pytest

from tests.support.targets import AMD_MODELS


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """`Target.run` sees to that itself. A test that launches in another way is run again."""
    target = item.funcargs.get("target")
    if target is None or target.name not in AMD_MODELS:
        return (yield)
    before = target.launches_in_one_order()
    result = yield
    if target.launches_in_one_order() > before:
        with target.opposite_order():
            item.runtest()
    return result
