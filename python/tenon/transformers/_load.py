"""Loads a checkpoint, quantised or not, straight onto Tenon."""

import os
from typing import Any, Literal

import torch
import transformers

from tenon.transformers._accelerate import accelerate, check_options
from tenon.transformers._architectures import MODEL_TYPES
from tenon.transformers._checkpoint import load_quantized
from tenon.transformers._quantize import SchemeName


def load(
    name: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    quantize: SchemeName | None = None,
    kv_cache: Literal["fp8"] | None = None,
) -> Any:
    """Return the accelerated model of a folder, or of a name on the Hugging Face Hub.

    An fp16 checkpoint runs in fp16, any other in bf16. One that is already quantised (compressed-tensors
    W8A8, or block fp8 as DeepSeek's) keeps its codes and scales. The options are as for `accelerate`.
    """
    name = os.fspath(name)
    check_options("load", quantize, kv_cache)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"load: {name} is of type {config.model_type}, expected {' or '.join(MODEL_TYPES)}")
    dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    model: Any
    if getattr(config, "quantization_config", None) is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    elif quantize is None:
        model = load_quantized(name, config, dtype)
    else:
        raise ValueError(f"load: quantize is {quantize!r}, expected none, as {name} is already quantised")
    return accelerate(model.to(device), quantize=quantize, kv_cache=kv_cache)
