"""tools/amd_code, on small made-up listings and on the real library."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from tools.amd_code import check
from tools.amd_code.estimate import Pass, count_pass, estimate_tables, rival_of_memory
from tools.amd_code.flow import main_loop
from tools.amd_code.library import read_kernels
from tools.amd_code.listing import Kernel, parse_notes, short_name
from tools.amd_code.resources import waves_per_unit
from tools.amd_code.workloads import COMPUTE_BOUND, DECODE, Workload

LOAD = "global_load_dwordx4 v[0:3], v[4:5], off nt"
MFMA = "v_mfma_f32_16x16x16_bf16 a[0:3], v[0:1], v[2:3], a[0:3]"
WIDE = "v_mfma_f32_16x16x32_bf16 a[0:3], v[0:3], v[4:7], a[0:3]"
STORE = "global_store_dword v[4:5], v0, off"
ADD = "v_add_f32_e32 v0, v1, v2"
WRITE = "ds_write_b128 v9, v[0:3]"
WAIT = "s_waitcnt vmcnt(1) lgkmcnt(0)"
BARRIER = "s_barrier"


def kernel(*lines, name="linear_stream<Bf16>", target="gfx942", **resources):
    """Lay the lines out as llvm-objdump does. A line may be a label, which branches then name."""
    labels, code = {}, []
    for line in (*lines, "s_endpgm"):
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        else:
            code.append(line)
    text = ""
    for index, line in enumerate(code):
        opcode, _, operands = line.partition(" ")
        operands = (labels[operands] - index - 1) % 65536 if operands in labels else operands
        text += f"\t{opcode} {operands}   // {0x1000 + 4 * index:012X}: BF800000\n"
    return Kernel(name, target, disassembly=text, **resources)


def loop(*body, label="top"):
    return f"{label}:", *body, f"s_cbranch_scc1 {label}"


def faults(*lines, **options):
    return list(check.kernel_faults(kernel(*lines, **options)))


def test_good_kernels_pass():
    assert faults(*loop(LOAD, MFMA), STORE, scalar_spills=99, lds_bytes=65536) == []
    assert faults(*loop(LOAD, WIDE), target="gfx950", lds_bytes=163840) == []
    assert faults(STORE, name="norm<Bf16>") == []


@pytest.mark.parametrize(
    ("resources", "fault"),
    [
        ({"vector_spills": 3}, "spills 3 vector registers"),
        ({"scratch_bytes": 16}, "uses 16 bytes of scratch"),
        ({"dynamic_stack": True}, "uses scratch for a stack of unknown size"),
        ({"lds_bytes": 65540}, "needs 65540 bytes of LDS, and there are 65536"),
        ({"lds_bytes": 163844, "target": "gfx950"}, "needs 163844 bytes of LDS, and there are 163840"),
    ],
)
def test_resources_that_fail(resources, fault):
    assert faults(STORE, name="norm<Bf16>", **resources) == [fault]


@pytest.mark.parametrize(
    "lines",
    [(LOAD, MFMA), (*loop(LOAD, ADD), MFMA), ("s_branch end", *loop(LOAD, MFMA), "end:")],
    ids=["no loop", "outside the loop", "never reached"],
)
def test_an_mfma_must_be_in_a_loop(lines):
    assert faults(*lines, name="moe_tiled<Bf16>") == ["has no main loop with an MFMA"]


def test_wide_loads_must_be_in_the_main_loop():
    narrow = loop("global_load_dwordx2 v[0:1], v[4:5], off", MFMA, MFMA)
    fault = ["loads at most 8 bytes at a time in its main loop, expected 16"]
    assert faults(*loop(LOAD, *narrow, STORE, label="outer")) == fault
    assert faults(*loop(LOAD, MFMA, label="minor"), *narrow) == fault
    assert faults(*narrow, name="mla_stream<Bf16, true>") == fault
    assert faults(*narrow, name="mla_stream<Bf16, false>") == []


def test_gfx950_must_use_its_own_instructions():
    assert faults(*loop(LOAD, WIDE, MFMA), target="gfx950") == [
        "uses v_mfma_f32_16x16x16_bf16, which has a wider form"
    ]
    for name, opcode in [
        ("mla_stream<Bf16, true>", "v_cvt_pk_bf16_f32"),
        ("moe_stream<Fp4, Bf16>", "v_cvt_scalef32_pk_bf16_fp4"),
    ]:
        options = {"name": name, "target": "gfx950"}
        assert faults(opcode, *loop(LOAD, WIDE), **options) == [f"has no {opcode} in its main loop"]
        assert faults(*loop(LOAD, opcode, WIDE), **options) == []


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


@pytest.mark.parametrize(("byte", "passes"), [("", True), ("1,0", False), ("0,1", False), ("1,1", True)])
def test_fp4_comes_from_the_outer_bytes(byte, passes):
    convert = "v_cvt_scalef32_pk_bf16_fp4 v0, v1, 1.0" + (byte and f" op_sel:[{byte},0]")
    assert (faults(convert, name="norm<Bf16>", target="gfx950") == []) == passes


def test_a_missing_family_fails():
    kernels = [kernel(*loop(LOAD, MFMA), name=f"{family}<Bf16>") for family in check.MATRIX_FAMILIES]
    assert list(check.faults(kernels)) == []
    assert list(check.faults(kernels[1:])) == ["gfx942: no kernel matches linear_stream<.*"]
    kernels[0] = dataclasses.replace(kernels[0], vector_spills=1)
    assert list(check.faults(kernels)) == ["gfx942 linear_stream<Bf16>: spills 1 vector registers"]


def test_a_far_branch_closes_a_loop():
    far = [
        "s_getpc_b64 s[0:1]",
        "s_add_u32 s0, s0, 0xfffffff4",
        "s_addc_u32 s1, s1, -1",
        "s_setpc_b64 s[0:1]",
    ]
    assert len(main_loop(kernel(ADD, LOAD, MFMA, *far)).instructions) == 6


def test_what_a_pass_costs():
    lds = ["ds_read_b128 v[0:3], v9", "ds_write2st64_b32 v9, v0, v1", "ds_bpermute_b32 v0, v1, v2"]
    body = [LOAD, "flat_load_ushort v0, v[4:5]", "s_waitcnt vmcnt(0) lgkmcnt(0)", "s_waitcnt vmcnt(1)", *lds]
    work = count_pass(kernel(*loop(*body, MFMA, "v_mfma_f32_16x16x32_fp8_fp8 a[0:3]", ADD)))
    assert work == Pass(64 * 18, 64 * 16, 8192 + 16384, 32, 3, 64 * 28, 1, 1)
    assert work.cycles() == pytest.approx(
        {"memory": 1024 / 2.0755, "MFMA": 32, "vector": 12, "LDS": 56, "L1": 72}, rel=1e-4
    )


def test_the_usual_path_skips_rare_work_but_not_guarded_loads():
    guarded = [
        "s_and_saveexec_b64 s[2:3], vcc",
        "s_cbranch_execz a",
        LOAD,
        "a:",
        "s_or_b64 exec, exec, s[2:3]",
    ]
    work = count_pass(kernel(*loop(*guarded, "s_cbranch_scc0 b", ADD, ADD, "b:", MFMA)))
    assert (work.loaded, work.vector_instructions) == (1024, 1)


def test_the_usual_path_takes_one_arm_of_a_choice():
    slow = ["s_mov_b64 s[2:3], -1", "s_cbranch_scc0 join", MFMA, ADD, ADD, "s_mov_b64 s[2:3], 0", "join:"]
    quick = ["s_andn2_b64 vcc, exec, s[2:3]", "s_cbranch_vccnz end", MFMA, ADD, "end:"]
    work = count_pass(kernel(*loop(LOAD, *slow, *quick)))
    assert (work.mfma_cycles, work.vector_instructions) == (16, 2)


def test_notes_and_names():
    fields = {
        "group_segment_fixed_size": 4096,
        "max_flat_workgroup_size": 128,
        "name": "_Z1k",
        "private_segment_fixed_size": 12,
        "sgpr_count": 40,
        "sgpr_spill_count": 5,
        "uses_dynamic_stack": "true",
        "vgpr_count": 100,
        "vgpr_spill_count": 3,
    }
    text = "amdhsa.kernels:\n  - .agpr_count: 4\n    .args:\n      - .offset: 0\n        .name: p\n"
    text += "".join(f"    .{key}: {value}\n" for key, value in fields.items())
    assert parse_notes(text, "gfx942") == [Kernel("_Z1k", "gfx942", 128, 100, 40, 3, 5, 12, True, 4096)]
    long = (
        "void tenon::gpu::(anonymous namespace)::a_kernel<tenon::gpu::Fp8, (tenon::gpu::Access)2>(tenon::P)"
    )
    assert short_name(long) == "a<Fp8, Access 2>"


@pytest.mark.parametrize(
    ("card", "registers", "lds", "waves"),
    [("gfx942", 30, 0, 32), ("gfx942", 129, 0, 12), ("gfx942", 64, 33000, 4), ("gfx950", 64, 33000, 16)],
)
def test_occupancy(card, registers, lds, waves):
    assert waves_per_unit(Kernel("k", card, vector_registers=registers, lds_bytes=lds)) == waves


def test_a_renamed_kernel_is_reported():
    with pytest.raises(LookupError, match="expected one of: linear_stream<Bf16>"):
        Workload("", "linear_stream<Bf16, 1>").find([kernel()], "gfx942")


def test_every_decode_kernel_is_bound_by_memory_on_paper(hip_library):
    kernels = read_kernels(hip_library)
    for workload in DECODE:
        share, resource = rival_of_memory(workload, count_pass(workload.find(kernels, "gfx942")))
        assert share <= 1, f"{workload.title} is bound by {resource}"
    page = estimate_tables(kernels)
    assert all(f"| {workload.title} |" in page for workload in COMPUTE_BOUND)


@pytest.mark.parametrize(
    ("path", "message"), [("nothing.so", "does not exist"), (__file__, "found no AMD kernel")]
)
def test_the_command_fails_without_kernels(path, message):
    command = [sys.executable, "-m", "tools.amd_code", "--library", path, "check"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1
    assert message in result.stderr
