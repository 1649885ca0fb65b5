"""The rules of tools/amd_code against machine code that gives wrong results."""

import pytest

from tests.amd.test_code import ADD, LOAD, faults, loop

WRITE = "ds_write_b128 v9, v[0:3]"
WAIT = "s_waitcnt vmcnt(1) lgkmcnt(0)"
BARRIER = "s_barrier"


@pytest.mark.parametrize(
    ("lines", "address"),
    [
        ((WRITE, BARRIER), "1004"),
        (("ds_add_u32 v9, v0", "s_waitcnt vmcnt(0)", BARRIER), "1008"),
        ((WRITE, "s_waitcnt lgkmcnt(1)", BARRIER), "1008"),
        ((WRITE, "s_cbranch_scc0 skip", WAIT, "skip:", BARRIER), "100c"),
        (loop(BARRIER, WAIT, WRITE), "1000"),
    ],
    ids=["no wait", "another counter", "a partial wait", "a path round the wait", "the next pass of a loop"],
)
def test_a_barrier_before_a_write_has_finished(lines, address):
    expected = f"can reach the barrier at {address} with a write to LDS unfinished"
    assert faults(*lines, name="norm<Bf16>") == [expected]


@pytest.mark.parametrize(
    "lines",
    [
        loop(WAIT, BARRIER, WRITE),
        ("s_cbranch_scc0 skip", WRITE, WAIT, ADD, "skip:", BARRIER),
        ("ds_read_b32 v0, v9", "ds_bpermute_b32 v0, v1, v2", BARRIER),
    ],
)
def test_a_barrier_after_every_write(lines):
    assert faults(*lines, name="norm<Bf16>") == []


def test_an_mfma_takes_no_scales():
    plain, scaled = "v_mfma_f32_16x16x128_f8f6f4", "v_mfma_scale_f32_16x16x128_f8f6f4"
    assert faults(*loop(LOAD, plain), target="gfx950") == []
    assert faults(*loop(LOAD, plain), scaled, target="gfx950") == [
        f"uses {scaled}, whose constant scales some compilers misplace"
    ]
