"""What a refusal of bad input must look like."""

import pytest

from tenon._testing.memory import Mirror
from tests.support.samples import core_name


def raises(target, call, error, message):
    """The call raises this error, and writes nothing."""
    __tracebackhide__ = True
    mirror = Mirror(target.device)
    with target.force(), pytest.raises(error, match=message):
        call.operator(**mirror(call.arguments))
    assert call.but().faults(mirror) == []


def refuses(target, call, pattern):
    """The error names the operator, goes on as `pattern` and says what was expected."""
    __tracebackhide__ = True
    raises(target, call, ValueError, f"^{core_name(call)}: {pattern}.*, expected .")
