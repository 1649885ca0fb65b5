"""Finds what a config says and the model that was built from it ignores.

vLLM, or the repository's own code, may follow such a field. So it is named, and any layer that it is known
to change no longer counts as checked.
"""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import transformers

from tenon._check.layers import Attention, Layer, Mla, Routing
from tenon._check.learn.build import Built
from tenon._checkpoint.config import with_rope_fields
from tenon._checkpoint.fields import Fields
from tenon._checkpoint.methods import SETTINGS_KEYS

# Fields that change no operator's call: they are about tokens, training, files, or RoPE's table of angles.
_HARMLESS = re.compile(
    r"^_|^is_\w+_config$|^transformers|^unsloth|^(auto_map|torch_dtype|use_cache|pretraining_tp|ep_size)$"
    r"|token_ids?$|token_index$|tokenizer|dropout|pdrop|loss|aux|init|checkpointing|_implementation|flash_attn"
    r"|^rope_(theta|scaling)$|^rotary_emb_base$|max_position|max_seq|seq_length|max_length|^n_ctx$"
    r"|^(summary_|task_specific|use_bfloat16|max_window_layers)"
)
# Fields that transformers does not read, with the value that says what it does anyway
_USUAL = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "use_grouped_topk": True, "mla_use_nope": True}
_USUAL |= {"partial_rotary_factor": 1} | dict.fromkeys(
    ("attention_bias", "mlp_bias", "rope_interleaved", "use_mrope", "use_sliding_window"), False
)
_SCORING = "scoring_func", "score_func", "score_function", "moe_router_activation_func"
_DRAFT_LAYERS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"
_TOWER = re.compile(r"(vision|visual|audio|video|speech|talker|vq)\w*_config$")


def with_unread(layers: list[Layer], root: Fields, built: Built) -> list[Layer]:
    """Return the layers as the whole config has them."""
    fields, source = with_rope_fields(built.fields), type(built.model).__name__
    unread = {key: fields.get(key) for key in fields if not _is_read(key, built)}
    if key := next((key for key in _SCORING if key in unread), None):
        layers = [_scored_by(layer, key, fields.name(key)) for layer in layers]
    if fields.get("norm_topk_prob") is True:  # DeepSeek-V2's config has it, and its model ignores it.
        layers = [_with_rule(layer, renormalize=True) for layer in layers]
    if unread.get("index_topk"):
        layers = [_made_sparse(layer) for layer in layers]
    named = [x for x in unread if x not in (*_SCORING, *_DRAFT_LAYERS) and unread[x] != _USUAL.get(x)]
    if named := [key for key in named if not _TOWER.search(key)]:
        layers = [*layers, Layer(", ".join(named), "config fields", gap=f"{source} does not read them")]
    return [*layers, *_not_built(root, built)]


def _is_read(key: str, built: Built) -> bool:
    config = built.model.config.get_text_config(decoder=True)
    if _HARMLESS.search(key) or key in (
        *SETTINGS_KEYS,
        "expert_dtype",
        *_general_fields(),
        *config.attribute_map,
    ):
        return True
    classes = {type(config), type(built.model.config), *map(type, built.model.modules())}
    files = {x.__module__ for x in classes if x.__module__.startswith(("transformers.models.", "tenon."))}
    return key in config.attribute_map.values() or any(key in _names_in(file) for file in files)


@functools.cache
def _general_fields() -> set[str]:
    return {*dir(transformers.PreTrainedConfig()), *transformers.GenerationConfig().to_dict()}


@functools.cache
def _names_in(module: str) -> set[str]:
    """Return the fields that a config's file declares or sets, or that a model's file reads."""
    own = r"self\.|^    (?=\w+: )|" if ".configuration_" in module else ""
    source = inspect.getsource(sys.modules[module])
    return set(re.findall(rf"(?:{own}config\.|[\"'])(\w+)", source, re.MULTILINE))


def _routes(layer: Layer) -> bool:
    return any(isinstance(operation, Routing) for operation in layer.operations)


def _with_rule(layer: Layer, **rule: Any) -> Layer:
    changed = (x._replace(rule=x.rule | rule) if isinstance(x, Routing) else x for x in layer.operations)
    return layer._replace(operations=tuple(changed))


def _scored_by(layer: Layer, key: str, scoring: str) -> Layer:
    if not _routes(layer):
        return layer
    layer = layer._replace(kind=f"routing, {scoring}")
    if scoring not in ("softmax", "sigmoid"):
        return layer._replace(operations=(), gap=f"{key} is {scoring}, and Tenon has softmax and sigmoid")
    return _with_rule(layer, scoring=scoring)


def _made_sparse(layer: Layer) -> Layer:
    if not any(isinstance(operation, Attention | Mla) for operation in layer.operations):
        return layer
    return layer._replace(operations=(), gap="index_topk adds an indexer, which this class lacks")


def _not_built(root: Fields, built: Built) -> Iterator[Layer]:
    model: Any = built.model
    uncounted = "it is not built, and its weights are not counted"
    for key in root:
        if _TOWER.search(key) and key not in model.config.sub_configs:
            yield Layer(key, "tower", gap=uncounted)
    if key := next((key for key in _DRAFT_LAYERS if built.fields.get(key)), ""):
        yield Layer(key, "multi-token prediction", gap=uncounted)
    for name in root.names("architectures"):
        generates = name.endswith(("ForCausalLM", "ForConditionalGeneration", "LMHeadModel"))
        if name != type(model).__name__ and not (generates and name in dir(transformers)):
            yield Layer(
                name, "architecture", gap=f"only what it shares with {type(model).__name__} is checked"
            )
