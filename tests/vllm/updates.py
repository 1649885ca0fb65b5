"""The ways in which a running engine gets new weights. Each first loses the old ones."""

from unittest import mock

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader

_CACHE_SCALES = "q_scale", "k_scale", "v_scale", "prob_scale"  # No checkpoint here has them.


def addresses(model):
    """Locate each tensor that a layer, its quantisation method or its attention back end holds."""
    found = {name: tensor.data_ptr() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    for name, layer in model.named_modules():
        for part in (getattr(layer, "impl", None), getattr(layer, "quant_method", None)):
            held = vars(part).items() if part is not None else ()
            found |= {f"{name}:{key}": value.data_ptr() for key, value in held if torch.is_tensor(value)}
    return found


def _forget(model, but=()):
    for name, parameter in model.named_parameters():
        if not name.endswith((*_CACHE_SCALES, *but)):
            parameter.data.zero_()


def reload(engine):
    never_reloaded = ("sinks",) if vllm.__version__.startswith("0.32.") else ()
    engine.apply_model(lambda model: _forget(model, never_reloaded))
    engine.collective_rpc("reload_weights")


def load_weights(engine):
    """Call the model's loader alone, as trainers do, with none of vLLM's steps before or after it."""
    config = engine.llm_engine.vllm_config

    @torch.no_grad()
    def load(model):
        _forget(model)
        with set_current_vllm_config(config):
            weights = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
            model.load_weights(weights)

    engine.apply_model(load)


def sleep(engine, level=1):
    # vLLM asserts that the card's free memory does not fall meanwhile, and other engines share the card.
    with mock.patch("torch.accelerator.get_memory_info", return_value=torch.accelerator.get_memory_info()):
        engine.sleep(level=level)
    engine.wake_up()


def deep_sleep(engine):
    sleep(engine, level=2)
    engine.collective_rpc("reload_weights")


UPDATES = {update.__name__: update for update in (reload, load_weights, sleep, deep_sleep)}
