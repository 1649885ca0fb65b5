"""Builds a model without weights from its config, with transformers' own classes."""

from typing import Any, NamedTuple

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from tenon._check.learn import kimi_k3
from tenon._checkpoint.config import empty_model, make_config, model_type
from tenon._checkpoint.fields import Fields
from tenon._checkpoint.files import text_fields

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


class UnknownModel(ValueError):
    """transformers has no class for it."""


class Built(NamedTuple):
    """`model` is on the meta device. `fields` is the part of the config that describes its text model."""

    model: Any
    fields: Fields
    is_wrapped: bool


def build(root: Fields) -> Built:
    """Build the text model alone if transformers can, and else with the towers that go with it."""
    outer, text = root.name("model_type"), text_fields(root)
    if outer in CONFIG_MAPPING:
        config = make_config(root, outer)
    elif outer == "kimi_k3":
        return Built(kimi_k3.build(text, _instantiate), text, text is not root)
    else:
        config = make_config(text, _known_type(text, outer))
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(f"{outer} has an encoder too, expected a decoder-only language model")
    if getattr(config, "hidden_act", None) == "situ" and config.model_type == "kimi_linear":
        return Built(kimi_k3.build(text, _instantiate), text, False)
    text_config = config.get_text_config(decoder=True)
    if text_config.model_type in _CAUSAL:
        return Built(_instantiate(text_config), text, text is not root)
    if config.model_type in _CAUSAL:
        return Built(_instantiate(config), text, text is not root)
    if config.model_type in _WITH_IMAGES:
        return Built(_instantiate(config, transformers.AutoModelForImageTextToText), text, True)
    raise ValueError(f"transformers has no causal language model of type {outer}")


def _known_type(text: Fields, outer: str) -> str:
    """A model that brings its own type may still name one of transformers' classes, as vLLM goes by."""
    named = (each for each, name in _CAUSAL.items() if name in text.names("architectures"))
    kinds = model_type(text, outer), *named
    if known := next((each for each in kinds if each in _CAUSAL), None):
        return known
    raise UnknownModel(f"transformers {transformers.__version__} has no model of type {outer}")


def _instantiate(config: Any, auto: Any = transformers.AutoModelForCausalLM) -> Any:
    text = config.get_text_config(decoder=True)
    if (getattr(text, "pad_token_id", None) or 0) >= getattr(text, "vocab_size", torch.inf):
        text.pad_token_id = 0  # The default may lie outside a smaller vocabulary.
    heads = vars(text).get("num_attention_heads")
    if isinstance(heads, int):  # Some classes cannot build their own defaults.
        usual = {"num_key_value_heads": heads, "head_dim": getattr(text, "hidden_size", 0) // heads}
        vars(text).update({key: value for key, value in usual.items() if vars(text).get(key, 0) is None})
    return empty_model(config, auto, dtype=torch.float32, attn_implementation="eager")
