"""The package as `aiter`. Installing cannot be undone, so each case has a process of its own."""

import inspect
import os
import re
import subprocess
import sys
import textwrap
from argparse import ArgumentTypeError
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tenon
from tenon import aiter
from tenon.aiter.jit.utils import chip_info
from tenon.aiter.ops.flydsl.moe_common import GateMode
from tenon.aiter.ops.triton.utils import types
from tenon.aiter.ops.triton.utils._triton.kernel_repr import make_kernel_repr
from tenon.aiter.tuned_gemm import get_GEMM_A16W16_tuned_config
from tenon.cli import main

MANUAL = (Path(__file__).parents[2] / "docs" / "aiter.md").read_text(encoding="utf-8")


def listed(table):
    """Each (module, name) in one of the manual's tables of names."""
    return [
        (module.replace("NAME", name), name)
        for modules, names in re.findall(r"^\| (`aiter.*?) \| (.*?) \|", table, re.MULTILINE)
        for module in re.findall(r"`(aiter[\w.]*)`", modules)
        for name in re.findall(r"`([\w.]+)`", names)
    ]


IN_THE_PACKAGE, IN_MODULES = map(listed, MANUAL.split("| Module | Names |")[1:])


def run(script):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_install_gives_every_path_and_opens_no_back_end():
    assert len(IN_THE_PACKAGE) > 50 and len(IN_MODULES) > 40
    run(f"""
        import importlib, importlib.util, inspect, operator, pathlib, sys, torch, tenon.aiter
        assert "aiter" not in sys.modules and not hasattr(torch.ops.aiter, "paged_attention_v1")
        tenon.aiter.install()
        tenon.aiter.install()

        import aiter
        assert aiter is tenon.aiter and importlib.util.find_spec("aiter")
        for function in (aiter.paged_attention_v1, aiter.paged_attention_ragged):
            schema = getattr(torch.ops.aiter, function.__name__).default._schema
            assert [each.name for each in schema.arguments] == list(inspect.signature(function).parameters)
        for path, name in {IN_THE_PACKAGE + IN_MODULES}:
            module = importlib.import_module(path)
            assert module is importlib.import_module("tenon." + path), path
            operator.attrgetter(name)(module)
        assert importlib.util.find_spec("aiter.no_such_module") is None

        def opened():
            return "libtenon_cpu" in pathlib.Path("/proc/self/maps").read_text()

        assert not opened() and not torch.cuda.is_initialized()
        aiter.dtypes.fp8
        assert opened()
    """)


def test_install_does_not_replace_an_aiter_in_use():
    run("""
        import sys, types, pytest, torch, tenon.aiter
        other = sys.modules["aiter"] = types.ModuleType("aiter")
        with pytest.raises(RuntimeError, match="before `import aiter`"):
            tenon.aiter.install()
        assert sys.modules["aiter"] is other and not hasattr(torch.ops.aiter, "paged_attention_v1")
    """)


def test_fp8_follows_a_gfx942():
    run("""
        import torch, tenon
        card = tenon.Backend("hip", "cuda", torch.float8_e4m3fnuz, ("gfx942",), "")
        absent = tenon.Backend("cuda", "cuda", torch.float8_e4m3fn, (), "no device")
        tenon.backends = lambda: [absent, card]
        from tenon.aiter import dtypes
        assert dtypes.d_dtypes["fp8"] == dtypes.fp8 == torch.float8_e4m3fnuz
    """)


def test_the_package_has_its_modules_names():
    for path, name in IN_THE_PACKAGE:
        assert getattr(aiter, name) is getattr(import_module(f"tenon.{path}"), name), name


def test_dtypes():
    default = next(backend for backend in tenon.backends() if backend.devices)
    assert aiter.dtypes.fp8 == default.fp8
    assert aiter.dtypes.d_dtypes["bf16"] == aiter.dtypes.bf16 == torch.bfloat16
    assert aiter.dtypes.d_dtypes["fp4x2"] == torch.float4_e2m1fn_x2
    assert aiter.dtypes.str2Dtype("fp8") == aiter.dtypes.d_dtypes["fp8"] == default.fp8
    assert not hasattr(aiter.dtypes, "fp9")


@pytest.mark.parametrize(
    ("reader", "text", "meaning"),
    [
        ("str2bool", "Yes", True),
        ("str2bool", "0", False),
        ("str2bool", False, False),
        ("str2tuple", "512", 512),
        ("str2tuple", "512,", (512,)),
        ("str2tuple", "(16, 1)", (16, 1)),
        ("str2Dtype", "bf16", torch.bfloat16),
        ("str2Dtype", "None", None),
        ("str2Dtype", "per_token,i8,none", (aiter.QuantType.per_Token, torch.int8, None)),
    ],
)
def test_options_are_read(reader, text, meaning):
    assert repr(getattr(aiter.dtypes, reader)(text)) == repr(meaning)


@pytest.mark.parametrize("reader", ["str2bool", "str2tuple", "str2Dtype"])
@pytest.mark.parametrize("text", ["", "fp9"])
def test_a_bad_option_is_argparses_error(reader, text):
    with pytest.raises(ArgumentTypeError, match=f"got '{text}', expected"):
        getattr(aiter.dtypes, reader)(text)


@pytest.mark.parametrize(
    ("hip", "devices", "name"),
    [("6.4", ("MI300X",), "gfx942"), (None, ("H100",), "sm_90"), ("6.4", (), "cpu")],
)
def test_get_gfx_names_the_card(monkeypatch, hip, devices, name):
    card = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", major=9, minor=0)
    monkeypatch.setattr(
        chip_info, "backends", lambda: [tenon.Backend("gpu", "cuda", torch.int8, devices, "")]
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {1: card}.get)
    assert aiter.get_gfx() == name


def test_sglang_does_not_find_the_count_that_turns_on_wvspltk():
    assert hasattr(chip_info, "get_cu_num") == hasattr(aiter, "wvSpltK")


@pytest.mark.parametrize(
    ("level", "lines"),
    [("info", ["3 rows"]), ("ERROR", []), ("loud", ["AITER_LOG_LEVEL is 'loud', expected one of", "3 rows"])],
)
def test_the_logger_prints_from_its_level_on(monkeypatch, level, lines):
    monkeypatch.setenv("AITER_LOG_LEVEL", level)
    printed = run("from tenon.aiter import logger; logger.debug('hidden'); logger.info('%d rows', 3)")
    ours = [line for line in printed.splitlines() if line.startswith("[aiter] ")]
    assert all(line.startswith(f"[aiter] {start}") for line, start in zip(ours, lines, strict=True))


def test_enums_have_aiters_values():
    quant = "No per_Tensor per_Token per_1x32 per_1x128 per_128x128 per_256x128 per_1024x128"
    assert " ".join(aiter.QuantType(value).name for value in range(8)) == quant
    assert (
        " ".join(aiter.ActivationType(value).name for value in range(-1, 4)) == "No Silu Gelu Swiglu Situv2"
    )
    assert [GateMode.SEPARATED.value, GateMode.INTERLEAVE.value] == ["separated", "interleave"]


def test_functions_with_old_keywords_show_the_current_signature():
    assert list(inspect.signature(aiter.layer_norm).parameters)[3] == "epsilon"
    assert list(inspect.signature(aiter.pa_fwd_asm).parameters)[:3] == ["Q", "K", "V"]


def test_the_command_reaches_a_programs_workers_and_keeps_its_settings():
    worker = """
        import importlib.util, os, sys, types, pytest
        assert importlib.util.find_spec("aiter") and "tenon" not in sys.modules
        from aiter.ops.topk import topk_gating
        import aiter, tenon.aiter
        assert aiter is tenon.aiter and topk_gating is aiter.topk_gating
        assert os.environ["VLLM_ROCM_USE_AITER"] == "1" and os.environ["VLLM_ROCM_USE_AITER_CUSTOM_AR"] == "0"
        assert os.environ["SGLANG_USE_AITER"] == "0" and sys.argv[1:] == ["--help"]

        assert not hasattr(aiter, "mla_reduce_v1")
        sys.modules["sglang"] = types.ModuleType("sglang")
        with pytest.raises(NotImplementedError, match="SGLANG_AITER_FP8_PREFILL_ATTN=0"):
            aiter.mla_reduce_v1()
        sys.exit(7)
    """
    engine = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', *sys.argv[1:]]))"
    command = [
        sys.executable,
        "-m",
        "tenon",
        "aiter",
        sys.executable,
        "-c",
        engine,
        textwrap.dedent(worker),
        "--help",
    ]
    done = subprocess.run(
        command, env=os.environ | {"SGLANG_USE_AITER": "0"}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 7, done.stderr


def test_the_command_names_a_missing_program(capsys):
    assert main(["aiter", "./no-such-engine"]) == 1
    assert "cannot run ./no-such-engine: No such file" in capsys.readouterr().err


def test_what_sglangs_own_kernels_ask_for():
    name = make_kernel_repr("decode", ["TILE", "SCALE"])
    assert name(SimpleNamespace(constants={"TILE": 16, "SCALE": 0.5})) == "decode_TILE_16_SCALE_0_5"
    assert types.e4m3_dtype == aiter.dtypes.fp8
    assert get_GEMM_A16W16_tuned_config(1, 7168, 1536, False, "torch.bfloat16", "torch.bfloat16") is None
