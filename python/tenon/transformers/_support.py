"""Says which models Tenon can run, and names whatever stands in the way."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import tenon
from tenon.transformers._blocks import ACTIVATIONS, ATTENTIONS, MLPS
from tenon.transformers._quantized import QuantizedLinear

MODELS = (llama.LlamaForCausalLM, mistral.MistralForCausalLM, qwen2.Qwen2ForCausalLM, qwen3.Qwen3ForCausalLM)
MODEL_TYPES = [model.config_class.model_type for model in MODELS if model.config_class]
_STACKS = (llama.LlamaModel, mistral.MistralModel, qwen2.Qwen2Model, qwen3.Qwen3Model)
_LAYERS = (
    llama.LlamaDecoderLayer,
    mistral.MistralDecoderLayer,
    qwen2.Qwen2DecoderLayer,
    qwen3.Qwen3DecoderLayer,
)
_NORMS = (llama.LlamaRMSNorm, mistral.MistralRMSNorm, qwen2.Qwen2RMSNorm, qwen3.Qwen3RMSNorm)
_ROTARIES = (
    llama.LlamaRotaryEmbedding,
    mistral.MistralRotaryEmbedding,
    qwen2.Qwen2RotaryEmbedding,
    qwen3.Qwen3RotaryEmbedding,
)

# The classes that a submodule may have, by its attribute name. A subclass may compute anything, so it does
# not count.
_CLASSES: dict[str, Collection[type]] = {
    "rotary_emb": _ROTARIES,
    "self_attn": ATTENTIONS,
    "mlp": MLPS,
    "act_fn": ACTIVATIONS,
    **dict.fromkeys(("norm", "input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"), _NORMS),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), (nn.Linear, QuantizedLinear)),
    **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), (nn.Linear, QuantizedLinear)),
}
_MAX_HEAD_SIZE = 256
_PROBLEMS_SHOWN = 4


def check_model(model: Any) -> None:
    """Raise ValueError unless Tenon can take over the whole of an untouched model."""
    _refuse(_wrong_class("model", model, MODELS))
    if getattr(model.config, "quantization_config", None) is not None:
        _refuse(["model was loaded quantised by transformers, expected tenon.transformers.load to load it"])
    _refuse(
        _wrong_class("model.model", model.model, _STACKS) or _replaced_forward("model.model", model.model)
    )
    check_stack(model.model)
    check_output_layer(model)


def check_stack(stack: Any) -> None:
    """Raise ValueError unless Tenon can run the embedding, the decoder layers and the final norm."""
    problems = _wrong_class("model.embed_tokens", stack.embed_tokens, (nn.Embedding,))
    problems += _children_problems("model", stack)
    for index, layer in enumerate(stack.layers):
        problems += _module_problems(f"model.layers.{index}", layer, _LAYERS)
    _refuse(problems)
    _refuse(_parameter_problems("model", stack, like=stack.norm.weight))
    _refuse(list(_setting_problems(stack)))


def check_output_layer(model: Any) -> None:
    """Raise ValueError unless Tenon can run `lm_head`. Its hooks still run, so it may have some."""
    head = model.lm_head
    _refuse(_wrong_class("lm_head", head, (nn.Linear,)) or _replaced_forward("lm_head", head))
    _refuse(_parameter_problems("lm_head", head, like=model.model.norm.weight))


def _refuse(problems: list[str]) -> None:
    if problems:
        hidden = len(problems) - _PROBLEMS_SHOWN
        more = [f"and {hidden} more"] if hidden > 0 else []
        raise ValueError("accelerate: " + "; ".join(problems[:_PROBLEMS_SHOWN] + more))


def _wrong_class(name: str, module: object, classes: Collection[type]) -> list[str]:
    kind = type(module)
    if kind in classes:
        return []
    expected = " or ".join(option.__name__ for option in classes)
    return [f"{name} is a {kind.__module__}.{kind.__name__}, expected {expected}"]


def _replaced_forward(name: str, module: nn.Module) -> list[str]:
    if "forward" not in vars(module):
        return []
    return [f"{name} has a replaced forward (as offloading installs), expected the original"]


def _module_problems(name: str, module: nn.Module, classes: Collection[type]) -> list[str]:
    """Tenon reads these modules' weights and never calls them, so they must do only what their class does."""
    if problems := _wrong_class(name, module, classes):
        return problems
    problems = _replaced_forward(name, module)
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        # transformers leaves hooks behind for output_hidden_states, which Tenon serves without them.
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            problems.append(f"{name} has a forward hook that would never run, expected none")
    return problems + _children_problems(name, module)


def _children_problems(name: str, module: nn.Module) -> list[str]:
    return [
        problem
        for attribute, child in module.named_children()
        if attribute in _CLASSES
        for problem in _module_problems(f"{name}.{attribute}", child, _CLASSES[attribute])
    ]


def _parameter_problems(prefix: str, module: nn.Module, like: torch.Tensor) -> list[str]:
    if like.dtype not in (torch.bfloat16, torch.float16):
        return [f"model has type {like.dtype}, expected torch.bfloat16 or torch.float16"]
    problems = []
    quantized = [each for each in module.modules() if isinstance(each, QuantizedLinear)]
    own_types = {id(each.codes): torch.int8 for each in quantized}
    own_types |= {id(each.scales): torch.float32 for each in quantized}
    for name, parameter in module.named_parameters(prefix):
        dtype = own_types.get(id(parameter), like.dtype)
        if type(parameter) is not nn.Parameter:
            problems.append(f"{name} is a {type(parameter).__name__}, expected a plain Parameter")
        elif parameter.dtype != dtype or parameter.device != like.device:
            problems.append(
                f"{name} is {parameter.dtype} on {parameter.device}, "
                f"expected {dtype} on {like.device} like model.norm.weight"
            )
    return problems


def _setting_problems(stack: Any) -> Iterator[str]:
    if stack.training:
        yield "model is in training mode, expected model.eval(): Tenon computes no gradients"
    if not getattr(stack.config, "is_causal", True):
        yield "config.is_causal is False, expected a causal model"
    device = stack.norm.weight.device
    served = sorted({backend.device_type for backend in tenon.backends() if backend.devices})
    if device.type not in served:
        yield f"model is on {device}, expected a device with a back end in this build: {' or '.join(served)}"
    for index, layer in enumerate(stack.layers):
        if (size := layer.self_attn.head_dim) > _MAX_HEAD_SIZE:
            yield f"model.layers.{index}.self_attn has head size {size}, expected at most {_MAX_HEAD_SIZE}"
