"""The gfx942 model under AddressSanitizer, which also sees stray reads, and accesses to shared memory."""

import re

from tests.amd.suite import built_model, run_cases


def test_a_tenth_of_the_cases():
    files = "ops conformance/test_edge_cases.py conformance/test_indices.py"
    status, output = run_cases(built_model("asan"), f"{files} --one-in 10", asan=True)
    assert status == 0, output
    assert int(re.search(r"(\d+) passed", output)[1]) >= 150
