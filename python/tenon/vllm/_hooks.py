"""Attaches the plugin to vLLM, at two moments: when it settles its configuration, and builds a model."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import vllm
from torch import nn

from tenon.vllm import _switches

TESTED_VERSION = "0.32.0"


@functools.cache
def install() -> None:
    _switches.disabled_families()  # A misspelt family stops vLLM now, before it loads anything.
    with _naming_the_version():
        from vllm import envs
        from vllm.model_executor.model_loader.base_loader import BaseModelLoader
        from vllm.platforms import current_platform

        from tenon.vllm._scheduling import update_config
        from tenon.vllm._table import logger

        if not _is_tested():
            logger.warning("%s It goes on, but its results are unchecked.", _version_message())
        envs.environment_variables.update(_switches.declarations())
        platform_update = current_platform.check_and_update_config
        create_model = BaseModelLoader.create_model

    def create_model_on_tenon(
        loader: Any, vllm_config: Any, model_config: Any, prefix: str = ""
    ) -> nn.Module:
        # Only a worker gets here, so no other process touches the device.
        with _naming_the_version():
            from tenon.vllm import _layers

            return _layers.build(lambda: create_model(loader, vllm_config, model_config, prefix), vllm_config)

    current_platform.check_and_update_config = functools.partial(update_config, platform_update)
    BaseModelLoader.create_model = create_model_on_tenon


def _is_tested() -> bool:
    return str(vllm.__version__).partition("+")[0] == TESTED_VERSION


def _version_message() -> str:
    return (
        f"Tenon's plugin is tested with vLLM {TESTED_VERSION}, and this is vLLM {vllm.__version__}. "
        f"Install that version, or unset {_switches.USE}."
    )


@contextmanager
def _naming_the_version() -> Iterator[None]:
    """The plugin leans on vLLM's internals. When an untested version has moved one, say so."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        if _is_tested():
            raise
        raise RuntimeError(f"{_version_message()} It failed with: {error}") from error
