"""The gfx942 model under AddressSanitizer, which also sees stray reads, and accesses to shared memory."""

import re

from tests.amd.suite import built_model, run_cases

FAMILIES = "activation attention edge_cases gemm indices mla moe norm quant rope routing scaled_gemm"


def test_a_tenth_of_the_cases():
    files = " ".join(f"test_{family}.py" for family in FAMILIES.split())
    status, output = run_cases(built_model("asan"), f"{files} --one-in 10", asan=True)
    assert status == 0, output
    assert int(re.search(r"(\d+) passed", output)[1]) >= 150
