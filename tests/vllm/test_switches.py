"""The environment variables, and releases of vLLM that the plugin does not know."""

import io
import logging
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from vllm import envs
from vllm.envs import compile_factors
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform

import tenon.vllm
from tenon.vllm import _hooks, _layers, _switches
from tenon.vllm._card import Card, card
from tests.vllm.serving import table_rows


@pytest.fixture
def unhooked(monkeypatch):
    """Let a test install the plugin, and take its hooks out afterwards."""
    monkeypatch.setenv("VLLM_USE_TENON", "1")
    monkeypatch.setattr(BaseModelLoader, "create_model", BaseModelLoader.create_model)
    monkeypatch.setattr(current_platform, "check_and_update_config", current_platform.check_and_update_config)
    with mock.patch.dict(envs.environment_variables):
        yield BaseModelLoader
    _hooks.install.cache_clear()


def test_without_the_switch_nothing_of_vllm_is_even_imported(monkeypatch):
    monkeypatch.delenv("VLLM_USE_TENON", raising=False)
    program = "import sys, tenon.vllm; tenon.vllm.register(); assert 'vllm' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("VLLM_USE_TENON", "yes", "VLLM_USE_TENON is 'yes', expected 0 or 1"),
        ("VLLM_TENON_DISABLE", "norm,gemm", "VLLM_TENON_DISABLE names 'gemm', expected some of norm, "),
        ("VLLM_TENON_ENABLE", "all", "VLLM_TENON_ENABLE names 'all', expected some of norm, "),
    ],
)
def test_a_bad_value_is_named(unhooked, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        tenon.vllm.register()


def test_registering_again_changes_nothing(unhooked):
    stock = unhooked.create_model
    tenon.vllm.register()
    hooked = unhooked.create_model
    tenon.vllm.register()
    assert stock is not hooked is unhooked.create_model


def test_the_switches_key_vllms_cache_of_compiled_models(unhooked, monkeypatch):
    off = compile_factors()
    tenon.vllm.register()
    on = compile_factors()
    monkeypatch.setenv("VLLM_TENON_DISABLE", "rope")
    assert off != on != compile_factors()


def test_another_build_of_the_same_version_has_another_key(monkeypatch, tmp_path):
    before = _switches.declarations()["VLLM_USE_TENON"]()
    assert before == _switches._build_digest.__wrapped__()
    (tmp_path / "libtenon_torch.so").write_bytes(b"other schemas")
    monkeypatch.setattr("tenon._library.DIRECTORY", tmp_path)
    assert before != _switches._build_digest.__wrapped__()


@pytest.fixture
def log():
    """Return a function that gives what the plugin has logged."""
    stream, logger = io.StringIO(), logging.getLogger("vllm.tenon")
    level = logger.level
    logger.setLevel(logging.INFO)
    with mock.patch.object(logger, "handlers", [logging.StreamHandler(stream)]):
        yield stream.getvalue
    logger.setLevel(level)


def test_an_untested_version_gets_a_warning(unhooked, monkeypatch, log):
    monkeypatch.setattr("vllm.__version__", "0.33.0")
    tenon.vllm.register()
    assert "tested with vLLM 0.32.0, 0.35.0, 0.36.0, and this is vLLM 0.33.0" in log()


def test_a_version_that_lacks_a_hook_runs_without_tenon(unhooked, monkeypatch, log):
    monkeypatch.setattr("vllm.__version__", "0.9.0")
    monkeypatch.delattr(unhooked, "create_model")
    tenon.vllm.register()
    assert re.search(r"leaves the whole model to vLLM, because .* vLLM 0\.9\.0: .*create_model", log())


@pytest.fixture
def table(config, monkeypatch, log):
    """Return a function that builds a norm and an activation with freshly imported families."""
    monkeypatch.setattr(_layers, "is_local_first_rank", lambda: True)
    monkeypatch.setattr(_layers, "_load", _layers._load.__wrapped__)
    monkeypatch.setattr(_layers, "_ORDER", ("linear", "norm", "activation"))
    monkeypatch.delitem(sys.modules, "tenon.vllm._activation", raising=False)

    def build():
        model = torch.nn.ModuleDict({"norm": RMSNorm(8, dtype=torch.bfloat16), "act": SiluAndMul()})
        assert _layers.build(lambda: model, config) is model
        return table_rows(log())

    return build


def test_a_moved_name_costs_one_family(table, monkeypatch):
    monkeypatch.delattr("vllm.model_executor.layers.activation.SituAndMul")
    rows = table()
    assert "cannot import name 'SituAndMul'" in rows["activation", "vLLM"][1]
    assert rows["norm", "Tenon"] == (1, "rms_norm, add_rms_norm")


def test_a_new_argument_costs_one_family(table, monkeypatch):
    monkeypatch.setattr(UnquantizedLinearMethod, "apply", lambda self, layer, x, bias=None, gate=None: x)
    monkeypatch.setattr(RMSNorm, "forward_native", lambda self, x, residual=None, scale=1: x)
    rows = table()
    assert rows["linear", "vLLM"][1].endswith("has a new argument, gate")
    assert rows["norm", "vLLM"][1].endswith("has a new argument, scale")
    assert rows["activation", "Tenon"] == (1, "gated_activation (silu)")


@pytest.mark.parametrize(
    ("name", "portable", "measured"),
    [("NVIDIA H200", False, True), ("NVIDIA H200", True, False), ("B200", True, False)],
)
def test_the_table_says_when_a_card_has_not_been_measured(table, monkeypatch, log, name, portable, measured):
    monkeypatch.setattr("tenon.vllm._layers.card", lambda: Card(name, "cuda", portable))
    table()
    assert (f"Tenon has not been measured on {name}" not in log()) == measured


def test_a_card_without_code_is_refused_with_the_reason(monkeypatch):
    monkeypatch.setattr("tenon.linear", mock.Mock(side_effect=RuntimeError("linear: device 0 is sm_75")))
    with pytest.raises(RuntimeError, match=r"VLLM_USE_TENON is set, but .*: device 0 is sm_75"):
        card.__wrapped__()
