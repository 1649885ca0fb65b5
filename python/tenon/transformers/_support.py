"""Says which models Tenon can run, and names whatever stands in the way."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

import tenon
from tenon._limits import MAX_DELTA_SIZE, MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LATENT, MAX_ROPE, MAX_TOP_K
from tenon.transformers import _architectures as served
from tenon.transformers._attention import layer_type
from tenon.transformers._blocks import ACTIVATIONS, epsilon_of
from tenon.transformers._delta import norm_of
from tenon.transformers._mla import is_mla
from tenon.transformers._moe import router_of, routing_rule
from tenon.transformers._pages import PAGE
from tenon.transformers._quantized import PackedLinear, QuantizedExperts, QuantizedLinear

_LINEARS = (nn.Linear, QuantizedLinear, PackedLinear)

# The classes that a submodule may have, by its attribute name. A subclass may compute anything, so it does
# not count.
_CLASSES: dict[str, Collection[type]] = {
    "rotary_emb": served.ROTARIES,
    "self_attn": served.ATTENTIONS,
    "qk_norm": served.WEIGHTLESS_NORMS,
    "experts": (*served.EXPERTS, QuantizedExperts),
    **dict.fromkeys(("mlp", "feed_forward"), served.MLPS),
    **dict.fromkeys(("shared_experts", "shared_expert"), served.GATED_MLPS),
    **dict.fromkeys(("gate", "router"), served.ROUTERS),
    **dict.fromkeys(("act_fn", "activation_fn"), ACTIVATIONS),
    **dict.fromkeys(("norm", "input_layernorm", "post_attention_layernorm"), served.NORMS),
    **dict.fromkeys(("q_norm", "k_norm", "q_a_layernorm", "kv_a_layernorm"), served.NORMS),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"), _LINEARS),
    **dict.fromkeys(("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"), _LINEARS),
    "kv_b_proj": (nn.Linear, QuantizedLinear),
}
# The operators' limits, by the attribute that must keep to each.
_MLA_LIMITS = {
    "kv_lora_rank": MAX_LATENT,
    "qk_rope_head_dim": MAX_ROPE,
    "qk_head_dim": MAX_HEAD_SIZE,
    "v_head_dim": MAX_HEAD_SIZE,
}
_ROUTER_LIMITS = {"num_experts": MAX_EXPERTS, "top_k": MAX_TOP_K}
_DELTA_SIZES = "head_dim", "head_k_dim", "head_v_dim"
_OWN_PACKAGES = "torch", "transformers", "kernels", "tenon"  # transformers wraps layers through `kernels`.
_PROBLEMS_SHOWN = 4
_TRAINING = "model is in training mode, expected model.eval(): Tenon computes no gradients"


def check_model(model: Any) -> None:
    """Raise ValueError unless Tenon can take over the whole of an untouched model."""
    _refuse(_wrong_class("model", model, served.MODELS))
    if getattr(model.config, "quantization_config", None) is not None:
        _refuse(["model was loaded quantised by transformers, expected tenon.transformers.load to load it"])
    _refuse(
        _wrong_class("model.model", model.model, served.STACKS)
        or _replaced_methods("model.model", model.model)
    )
    check_stack(model.model)
    check_output_layer(model)


def check_stack(stack: Any) -> None:
    """Raise ValueError unless Tenon can run the embedding, the decoder layers and the final norm."""
    problems = _wrong_class("model.embed_tokens", stack.embed_tokens, (nn.Embedding,))
    problems += _children_problems("model", stack)
    for index, layer in enumerate(stack.layers):
        problems += _module_problems(f"model.layers.{index}", layer, served.LAYERS)
    _refuse(problems)
    _refuse(_parameter_problems("model", stack, like=stack.norm.weight))
    _refuse(list(_setting_problems(stack)))


def check_output_layer(model: Any) -> None:
    """Raise ValueError unless Tenon can run `lm_head`. Its hooks still run, so it may have some."""
    head = model.lm_head
    _refuse(_wrong_class("lm_head", head, (nn.Linear,)) or _replaced_methods("lm_head", head))
    _refuse(_parameter_problems("lm_head", head, like=model.model.norm.weight))


def check_linear_attention(model: Any, layers: dict[str, Any]) -> None:
    """Raise ValueError unless Tenon can run the delta rule and the gated norm of each of these layers."""
    problems = [_TRAINING] * model.training
    for name, layer in layers.items():
        norm = norm_of(layer)
        if not (
            type(norm).__name__.endswith("RMSNormGated") and type(norm).__module__.startswith("transformers.")
        ):
            problems.append(f"{name}'s norm is a {type(norm).__name__}, expected transformers' gated norm")
        elif hasattr(layer, "_hf_hook") or hasattr(norm, "_hf_hook"):
            problems.append(f"{name} is offloaded, expected it to stay on one device")
        else:
            problems += _type_problems(name, norm.weight) or _device_problems(name, norm.weight)
        problems += _excesses(name, layer, {x: MAX_DELTA_SIZE for x in _DELTA_SIZES if hasattr(layer, x)})
    _refuse(problems)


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


def _replaced_methods(name: str, module: nn.Module) -> list[str]:
    for method in served.METHODS:
        if method in vars(module):
            cause = " (as offloading installs)" if method == "forward" else ""
            return [f"{name} has a replaced {method}{cause}, expected the original"]
    return _replaced_in_class(name, type(module))


def _replaced_in_class(name: str, kind: type) -> list[str]:
    return [
        f"{name} is a {kind.__name__} with a replaced {method}, expected the original"
        for method in served.METHODS
        if hasattr(kind, method) and not _is_from(getattr(kind, method), *_OWN_PACKAGES)
    ]


def _is_from(function: Any, *packages: str) -> bool:
    """Say whether it and all that it wraps are these packages' code.

    `functools.wraps` copies `__module__`, but not the globals.
    """
    file = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    inner = getattr(function, "__wrapped__", None)
    return file.partition(".")[0] in packages and (inner is None or _is_from(inner, *packages))


def _module_problems(name: str, module: nn.Module, classes: Collection[type]) -> list[str]:
    """Tenon reads these modules' weights and never calls them, so they must do only what their class does."""
    if problems := _wrong_class(name, module, classes):
        return problems
    problems = _replaced_methods(name, module)
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        # transformers leaves hooks behind for output_hidden_states, which Tenon serves without them.
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            problems.append(f"{name} has a forward hook that would never run, expected none")
    for noise in ("attention_dropout", "jitter_noise"):
        if module.training and vars(module).get(noise):
            problems.append(f"{name} is in training mode with {noise}, expected model.eval()")
    return problems + _children_problems(name, module)


def _children_problems(name: str, module: nn.Module) -> list[str]:
    return [
        problem
        for attribute, child in module.named_children()
        if attribute in _CLASSES
        for problem in _module_problems(f"{name}.{attribute}", child, _CLASSES[attribute])
    ]


def _type_problems(name: str, weight: torch.Tensor) -> list[str]:
    if weight.dtype in (torch.bfloat16, torch.float16):
        return []
    return [f"{name} has type {weight.dtype}, expected torch.bfloat16 or torch.float16"]


def _device_problems(name: str, weight: torch.Tensor) -> list[str]:
    usable = sorted({backend.device_type for backend in tenon.backends() if backend.devices})
    if weight.device.type in usable:
        return []
    expected = f"a device with a back end in this build: {' or '.join(usable)}"
    return [f"{name} is on {weight.device}, expected {expected}"]


def _parameter_problems(prefix: str, module: nn.Module, like: torch.Tensor) -> list[str]:
    if problems := _type_problems("model", like):
        return problems
    quantized = [each for each in module.modules() if isinstance(each, QuantizedLinear)]
    own_types = {id(each.codes): torch.int8 for each in quantized}
    own_types |= {id(each.scales): torch.float32 for each in quantized}
    packed = [x for each in module.modules() if isinstance(each, PackedLinear) for x in each.parameters()]
    own_types |= {id(x): x.dtype for x in packed if not x.is_floating_point()}
    routers = [each.weight for each in module.modules() if type(each) in served.ROUTERS]
    own_types |= {id(weight): torch.float32 for weight in routers if weight.dtype == torch.float32}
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
        yield _TRAINING
    if not getattr(stack.config, "is_causal", True):
        yield "config.is_causal is False, expected a causal model"
    yield from _plugged_in_code(stack)
    yield from _device_problems("model", stack.norm.weight)
    for index, layer in enumerate(stack.layers):
        name, mlp = f"model.layers.{index}", served.mlp_name(layer)
        yield from _attention_problems(f"{name}.self_attn", layer.self_attn, index, stack.rotary_emb)
        if hasattr(getattr(layer, mlp), "experts"):
            yield from _router_problems(f"{name}.{mlp}", router_of(getattr(layer, mlp)))


def _plugged_in_code(stack: Any) -> Iterator[str]:
    """Name a program's own code that stock transformers would run inside the stack."""
    for setting, functions in served.REGISTRIES:
        name = getattr(stack.config, f"_{setting}", None) or ""
        function = dict(functions).get(name)
        # transformers registers the Hub's kernels, whose names have a slash, as partial functions.
        if function and "/" not in name and not _is_from(function, "transformers"):
            yield f"{setting} {name!r} would never run, expected one of transformers' own"
    yield from _replaced_in_class("model.model", type(stack))
    for name in served.FUNCTIONS:
        if (function := served.globals_of(stack).get(name)) and not _is_from(function, *_OWN_PACKAGES):
            yield f"{type(stack).__module__}.{name} is replaced and would never run, expected the original"
    # PyTorch's own, such as those of its FLOP counter, only watch.
    hooks = (*_global_forward_pre_hooks.values(), *_global_forward_hooks.values())
    if not all(_is_from(hook, "torch") for hook in hooks):
        yield "a global forward hook would never run on the decoder layers, expected none"


def _excesses(name: str, module: Any, limits: dict[str, int]) -> Iterator[str]:
    for attribute, most in limits.items():
        if not 1 <= (size := getattr(module, attribute)) <= most:
            yield f"{name} has {attribute} {size}, expected 1 to {most}"


def _attention_problems(name: str, module: Any, index: int, rotary: Any) -> Iterator[str]:
    if not module.is_causal:
        yield f"{name}.is_causal is False, expected causal attention"
    if is_mla(module):
        yield from _excesses(name, module, _MLA_LIMITS)
        if module.kv_b_proj.bias is not None:
            yield f"{name}.kv_b_proj has a bias, expected none"
        return
    if hasattr(module, "q_norm") and epsilon_of(module.q_norm) != epsilon_of(module.k_norm):
        yield f"{name} has a q_norm and a k_norm that differ in epsilon, expected one"
    if hasattr(module, "qk_norm") and not module.use_rope:
        yield f"{name} has a q/k norm without RoPE, expected both or no norm"
    if module.head_dim > MAX_HEAD_SIZE:
        yield f"{name} has head size {module.head_dim}, expected at most {MAX_HEAD_SIZE}"
    if hasattr(module, "qk_norm") and rotary.attention_scaling != 1:
        yield f"{name} has a q/k norm after RoPE scaled by {rotary.attention_scaling:.3g}, expected no scale"
    if layer_type(module.config, index) == "chunked_attention":
        size = getattr(module.config, "attention_chunk_size", None)
        if not size or size % PAGE != 0:
            yield f"{name} has attention_chunk_size {size}, expected a multiple of {PAGE}"


def _router_problems(name: str, router: Any) -> Iterator[str]:
    yield from _excesses(name, router, _ROUTER_LIMITS)
    if getattr(router, "bias", None) is not None:
        yield f"{name} has a router with a bias, expected none"
    method = getattr(router, "topk_method", "greedy")
    if method not in ("greedy", "group_limited_greedy"):
        yield f"{name} has topk_method {method!r}, expected 'greedy' or 'group_limited_greedy'"
        return
    rule = routing_rule(router)
    groups, kept, experts = rule.get("groups", 1), rule.get("kept_groups", 1), router.num_experts
    if not (groups and kept and kept <= groups and experts % groups == 0):
        yield f"{name} keeps {kept} of {groups} groups, expected some of {experts} experts' equal groups"
    elif router.top_k > (candidates := experts // groups * kept):
        yield f"{name} has top_k {router.top_k}, expected at most the {candidates} experts that take part"
