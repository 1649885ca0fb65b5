"""What a refusal of bad input must look like."""

import pytest

from tenon._testing.memory import Mirror
from tests.support.samples import core_name


def refuses(target, call, pattern):
    """The error names the operator, goes on as `pattern` and says what was expected. Nothing is written."""
    __tracebackhide__ = True
    mirror = Mirror(target.device)
    with target.force(), pytest.raises(ValueError, match=f"^{core_name(call)}: {pattern}.*, expected ."):
        call.operator(**mirror(call.arguments))
    assert call.but().faults(mirror) == []
