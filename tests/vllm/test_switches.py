"""The environment variables, and the messages about vLLM's version."""

import subprocess
import sys
from unittest import mock

import pytest

import tenon.vllm


@pytest.fixture
def unhooked(monkeypatch):
    """Let a test install the plugin, and take its hooks out afterwards."""
    from vllm import envs
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.platforms import current_platform

    from tenon.vllm import _hooks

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
    from vllm.envs import compile_factors

    off = compile_factors()
    tenon.vllm.register()
    on = compile_factors()
    monkeypatch.setenv("VLLM_TENON_DISABLE", "rope")
    assert off != on != compile_factors()


def test_an_untested_version_gets_a_warning(unhooked, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.33.0")
    with mock.patch("tenon.vllm._table.logger") as logger:
        tenon.vllm.register()
    [(_, (_, message), _)] = logger.warning.mock_calls
    assert "tested with vLLM 0.32.0, and this is vLLM 0.33.0" in message


def test_a_version_that_lacks_a_hook_is_refused(unhooked, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.9.0")
    monkeypatch.delattr(unhooked, "create_model")
    with pytest.raises(RuntimeError, match=r"this is vLLM 0\.9\.0\. Install that version.*create_model"):
        tenon.vllm.register()
