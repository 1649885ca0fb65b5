"""Attaches the plugin to vLLM, at two moments: when it settles its configuration, and builds a model."""

import functools
from collections.abc import Callable
from typing import Any

import vllm
from torch import nn

from tenon.vllm import _releases, _switches
from tenon.vllm._releases import Declined, declining_drift
from tenon.vllm._table import logger

_LEFT_TO_VLLM = "Tenon leaves the whole model to vLLM, because %s"


@functools.cache
def install() -> None:
    for variable in (_switches.DISABLE, _switches.ENABLE):
        _switches.families(variable)  # A misspelt family stops vLLM now, before it loads anything.
    if not _releases.is_supported():
        logger.warning(
            "Tenon's plugin is tested with vLLM %s, and this is vLLM %s. Check the results, or unset %s.",
            *(", ".join(_releases.SUPPORTED), vllm.__version__, _switches.USE),
        )
    try:
        with declining_drift():
            _attach()
    except Declined as reason:
        logger.warning(_LEFT_TO_VLLM, reason)


def _attach() -> None:
    from vllm import envs
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.platforms import current_platform

    from tenon.vllm._scheduling import update_config

    platform_update, create_model = current_platform.check_and_update_config, BaseModelLoader.create_model
    envs.environment_variables.update(_switches.declarations())

    def create_model_on_tenon(loader: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
        return _build(lambda: create_model(loader, vllm_config, *args, **kwargs), vllm_config)

    current_platform.check_and_update_config = functools.partial(update_config, platform_update)
    BaseModelLoader.create_model = create_model_on_tenon


def _build(create_model: Callable[[], nn.Module], config: Any) -> nn.Module:
    """Only a worker gets here, so no other process touches the device."""
    try:
        with declining_drift():
            from tenon.vllm import _layers
    except Declined as reason:
        logger.warning(_LEFT_TO_VLLM, reason)
        return create_model()
    return _layers.build(create_model, config)
