"""Makes transformers' config from a checkpoint's config.json, and a model without weights from that."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING

from tenon._checkpoint.fields import Fields
from tenon._checkpoint.files import text_fields
from tenon._checkpoint.methods import SETTINGS_KEYS

# These name code: the repository's own, or kernels on the Hub.
_CODE = "auto_map", "configuration_files", "custom_pipelines"
_DTYPES = "bfloat16", "float16", "float32", "float64", "auto", "half", "float", "float8_e4m3fn"
_SHARED_EXPERTS = "n_shared_experts", "num_shared_experts"  # Here null is not the default, but none.
_MOST_LAYERS = 10_000
_SAME_AS = {"kimi_k2": "deepseek_v3"}
_BEYOND_ANGLES = "partial_rotary_factor", "llama_4_scaling_beta"
_SIZES = "hidden_size", "vocab_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"


def model_dtype(config: Fields) -> torch.dtype:
    """An fp16 checkpoint runs in fp16, and any other in bf16."""
    owners = config, text_fields(config)
    names = (c.choice(key, _DTYPES) for c in owners for key in ("dtype", "torch_dtype") if key in c)
    return torch.float16 if next(names, None) in ("float16", "half") else torch.bfloat16


def model_type(fields: Fields, default: str | None = None) -> str:
    """Return the model's type, or transformers' name for the same architecture."""
    kind = fields.name("model_type", default)
    return kind if kind in CONFIG_MAPPING else _SAME_AS.get(kind, kind)


def with_rope_fields(fields: Fields) -> Fields:
    """Lift out of RoPE's section the fields that change more than its table of angles."""
    rope = fields.get(fields.first_of("rope_parameters", "rope_scaling"))
    nested = rope.items() if isinstance(rope, dict) else ()
    return Fields(fields.values | {key: value for key, value in nested if key in _BEYOND_ANGLES})


def make_config(fields: Fields, kind: str) -> Any:
    """Return the config of transformers' type `kind`, without its quantisation settings."""
    fields = Fields(fields.values | {"model_type": kind})
    with tempfile.TemporaryDirectory() as folder:  # Only from a file does transformers apply all its rules.
        Path(folder, "config.json").write_text(json.dumps(tidied(fields)), encoding="utf-8")
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Each config's own code may raise anything.
            raise ValueError(f"transformers refuses its config: {reason_of(error)}") from error


def empty_model(config: Any, auto: Any = transformers.AutoModelForCausalLM, **options: Any) -> Any:
    """Return the model on the meta device."""
    try:
        with torch.device("meta"):
            return auto.from_config(config, trust_remote_code=False, **options).eval()
    except Exception as error:  # Each model's own code may raise anything.
        raise ValueError(f"transformers cannot build {config.model_type}: {reason_of(error)}") from error


def reason_of(error: Exception) -> str:
    """Return an error from transformers as one short line."""
    text = " ".join(str(error).split())
    text = text if text and not isinstance(error, LookupError) else f"{type(error).__name__} {text}"
    return text if len(text) <= 300 else f"{text[:297]}..."


def tidied(fields: Fields) -> dict[str, Any]:
    """Return the fields as transformers wants them, without those that name code, a type or a format."""
    for key in _SIZES:
        if key in fields and not isinstance(fields.get(key), list):
            fields.count(key)
    if fields.count("num_hidden_layers", 1) > _MOST_LAYERS:
        fields.refuse("num_hidden_layers", f"at most {_MOST_LAYERS}")
    types, values = _field_types(fields.get("model_type")), {}
    none_at_all = {key: 0 for key in _SHARED_EXPERTS if key in fields.values and key not in fields}
    for key, value in (fields.values | none_at_all).items():
        declared = types.get(key, "")
        if key in (*SETTINGS_KEYS, *_CODE, "dtype", "torch_dtype") or "_implementation" in key:
            continue
        if value is None and ("None" not in declared if declared else key.endswith("_config")):
            continue
        is_config = key.endswith("_config") and isinstance(value, dict)
        values[key] = tidied(fields.section(key)) if is_config else _as_declared(value, declared)
    return values


def _field_types(kind: object) -> dict[str, str]:
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        return {}
    config = CONFIG_MAPPING[kind]
    types = {field.name: str(field.type) for field in dataclasses.fields(config)}
    return {alias: types[name] for alias, name in config.attribute_map.items() if name in types} | types


def _as_declared(value: Any, declared: str) -> Any:
    """JSON has one type of number, but transformers refuses 1 for a float and 128.0 for an int."""
    if type(value) is float and value.is_integer() and "int" in declared and "float" not in declared:
        return int(value)
    if type(value) is int and "float" in declared and "int" not in declared:
        return float(value)
    return value
