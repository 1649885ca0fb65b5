"""Loads a checkpoint, quantised or not, straight onto Tenon."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
import transformers

from tenon._checkpoint.config import make_config, model_dtype, model_type, reason_of, with_rope_fields
from tenon._checkpoint.fields import Fields
from tenon._checkpoint.files import Files, text_fields
from tenon._checkpoint.formats import Quantization
from tenon._checkpoint.methods import read_quantization
from tenon.transformers import _delta
from tenon.transformers._accelerate import accelerate, check_options, refuse_options
from tenon.transformers._architectures import MODEL_TYPES
from tenon.transformers._checkpoint import fill_model
from tenon.transformers._quant import SchemeName

# Fields that vLLM or a model's own code follows, with the only values that transformers' classes compute
_ALWAYS_FIXED = dict.fromkeys(("index_topk", "llama_4_scaling", "llama_4_scaling_beta"))
_FIXED: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"scoring_func": "softmax", "norm_topk_prob": False},
    "deepseek_v3": {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
}


def load(
    name: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    quantize: SchemeName | None = None,
    kv_cache: Literal["fp8"] | None = None,
) -> Any:
    """Return the accelerated model of a folder, or of a name on the Hugging Face Hub.

    An fp16 checkpoint runs in fp16, any other in bf16. One that is already quantised keeps its codes and
    scales. A ValueError names any file or tensor that is missing, extra or damaged, and any format that Tenon
    lacks. The options are as for `accelerate`.
    """
    name = os.fspath(name)
    check_options("load", quantize, kv_cache)
    with _naming("load:", name):
        files = Files(name)
        quantization = read_quantization(files)
        if quantize is not None and quantization.formats():
            raise ValueError(f"quantize is {quantize!r}, expected none, as it is already quantised")
        if model_type(files.config) in _delta.MODEL_TYPES:
            refuse_options("", quantize, kv_cache)
            model = _read_with_transformers(name, files, quantization)
        else:
            model = _read_model(name, files, quantization)
    return accelerate(model.to(device), quantize=quantize, kv_cache=kv_cache)


def check_16_bit(name: str) -> None:
    """Raise ValueError unless the checkpoint is whole and unquantised, as transformers needs it."""
    with _naming("--model", name):
        files = Files(name)
        if (quantization := read_quantization(files)).formats():
            raise ValueError("it is already quantised, expected 16-bit weights")
        _read_model(name, files, quantization)


@contextmanager
def _naming(prefix: str, name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{prefix} {name}: {error}") from error


def _read_model(name: str, files: Files, quantization: Quantization) -> Any:
    fields = files.config
    config = _served_config(fields)
    for format in (*quantization.formats(), quantization.cache):
        if format.is_lacking:
            raise ValueError(f"Tenon has no kernel for {format}")
    _refuse_adapter(files)
    generation = _generation_config(files, fields)
    config.name_or_path = config.get_text_config().name_or_path = name
    stored = files.tensors(fields.get("transformers_weights"))
    model = fill_model(config, model_dtype(fields), stored, quantization)
    model.generation_config = generation
    return model


def _read_with_transformers(name: str, files: Files, quantization: Quantization) -> Any:
    """A model with linear attention runs in transformers' own modules, so they hold its weights too."""
    if quantization.formats():
        raise ValueError("it is quantised, expected 16-bit weights for a model with linear attention")
    config = make_config(files.config, model_type(files.config))
    _refuse_adapter(files)
    files.tensors(files.config.get("transformers_weights"))  # It names a file that is missing or damaged.
    path = os.path.expanduser(name)
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        os.path.dirname(os.path.abspath(path)) if os.path.isfile(path) else path,
        config=config.get_text_config(),
        dtype=model_dtype(files.config),
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    model, found = loaded
    faults = {"missing": found["missing_keys"], "extra": found["unexpected_keys"]}
    faults["of the wrong shape"] = [key for key, *_ in found["mismatched_keys"]]
    for fault, keys in faults.items():
        if keys:
            raise ValueError(f"the tensor {min(keys)} is {fault}")
    return model


def _refuse_adapter(files: Files) -> None:
    if files.find("adapter_config.json"):
        raise ValueError("it has an adapter_config.json, expected the adapter to be merged into the weights")


def _served_config(fields: Fields) -> Any:
    kind = model_type(fields)
    config = make_config(fields, kind) if kind in MODEL_TYPES else None
    if config is None or (kind := config.model_type) not in MODEL_TYPES:  # transformers may choose another.
        raise ValueError(f"it is of type {kind}, expected {' or '.join(MODEL_TYPES)}")
    kind = config.get_text_config().model_type
    fixed, text = _ALWAYS_FIXED | _FIXED.get(kind, {}), with_rope_fields(text_fields(fields))
    if config.get_text_config().rope_parameters.get("rope_type", "default") == "default":
        fixed["partial_rotary_factor"] = 1  # transformers' other types of RoPE read it.
    for key, value in fixed.items():
        if text.get(key, value) != value:
            text.refuse(key, f"{json.dumps(value)}, which is all that transformers' {kind} computes")
    return config


def _generation_config(files: Files, config: Fields) -> Any:
    """Older checkpoints have these settings in their config."""
    own = files.json("generation_config.json")
    try:
        if own is not None:
            return transformers.GenerationConfig.from_dict(own.values)
        return transformers.GenerationConfig.from_model_config(dict(config.values))
    except (TypeError, ValueError) as error:
        file = "config.json" if own is None else "generation_config.json"
        raise ValueError(f"transformers refuses {file}: {reason_of(error)}") from error
