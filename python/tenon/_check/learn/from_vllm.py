"""Builds a model that transformers lacks with vLLM's classes, and lists its layers.

vLLM's models run only in its engine. But they are put together from a few classes of layer, which state
what they compute. Only those exact classes count, as a subclass may compute anything.
"""

import inspect
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

from tenon._check.layers import (
    Activation,
    Attention,
    CacheWrite,
    Experts,
    Gemm,
    Layer,
    Mla,
    MlaWrite,
    Norm,
    Rope,
    Routing,
    in_lacking_format,
)
from tenon._check.learn import limits
from tenon._check.learn.ledger import Tally
from tenon._check.learn.names import experts_format
from tenon._check.learn.ranks import Ranks
from tenon._checkpoint.config import reason_of, tidied
from tenon._checkpoint.fields import Fields
from tenon._checkpoint.formats import Kind, Quantization
from tenon._testing.models import Heads, Moe

_COLUMNS = "ColumnParallelLinear", "MergedColumnParallelLinear"
_LINEARS = *_COLUMNS, "QKVParallelLinear", "RowParallelLinear", "ReplicatedLinear"
_PLAIN_ROUTERS = "CPURouter", "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"
_PASSIVE = "Identity", "Dropout", "LogitsProcessor", "ApplyRotaryEmb", "QuantFP8", "ModuleList"


def build(config: Fields) -> Any:
    """Return the model in 16 bits on the meta device, as one rank."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(tidied(config)), encoding="utf-8")
        try:
            return _build(folder, config.get("model_type"))
        except Exception as error:  # Each model's own code may raise anything.
            raise ValueError(f"vLLM cannot build it: {reason_of(error)}") from error


def _build(folder: str, kind: str) -> Any:
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    # Where vLLM has no class for the config it would run the repository's. One that holds the fields will do.
    holder = type("Config", (transformers.PreTrainedConfig,), {"model_type": kind})
    transformers.AutoConfig.register(kind, holder, exist_ok=True)
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "model_impl": "vllm", "dtype": "bfloat16"}
    config = VllmConfig(model_config=ModelConfig(folder, trust_remote_code=False, **options))
    with (
        set_current_vllm_config(config),
        _one_rank(folder),
        _keeping_attention_options(),
        set_default_torch_dtype(torch.bfloat16),
        torch.device("meta"),
    ):
        return initialize_model(config)


@contextmanager
def _one_rank(folder: str) -> Iterator[None]:
    from vllm import distributed

    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        distributed.init_distributed_environment(1, 0, Path(folder, "store").as_uri(), 0, "gloo")
        try:
            distributed.initialize_model_parallel(backend="gloo")
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


@contextmanager
def _keeping_attention_options() -> Iterator[None]:
    """Each back end keeps them under its own names."""
    from vllm.model_executor.layers import attention

    original = attention.Attention.__init__

    def initialize(layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        layer.options = inspect.signature(original).bind(layer, *args, **kwargs).arguments

    with mock.patch.object(attention.Attention, "__init__", initialize):
        yield


class Walk:
    """Lists the layers of a model that `build` made."""

    def __init__(self, model: Any, quantization: Quantization, ranks: Ranks) -> None:
        self._model, self._quantization, self._ranks = model, quantization, ranks
        self._count = Tally()

    def layers(self) -> Iterator[Layer]:
        modules = dict(self._model.named_modules())
        found = {path: list(self._of(path, modules[path])) for path in reversed(modules)}  # lm_head is first.
        yield from (layer for path in modules for layer in found[path])
        yield Layer("(the model)", "forward", gap="vLLM's code between its layers is not traced")

    def _of(self, path: str, module: Any) -> Iterator[Layer]:
        kind, weights = type(module).__name__, self._count(module.parameters(recurse=False))
        parent = self._model.get_submodule(path.rpartition(".")[0])
        if kind in (*_LINEARS, "ParallelLMHead", "GateLinear"):
            yield self._linear(path, module, parent, weights)
        elif kind in ("RMSNorm", "GemmaRMSNorm") and not getattr(module, "variance_size_override", None):
            offset, adds = float(kind == "GemmaRMSNorm"), "attn" not in path and "attention." not in path
            norm = Norm(len(module.weight), module.variance_epsilon, weight_offset=offset, adds_residual=adds)
            yield Layer(path, "RMSNorm", weights, (norm,))
        elif kind == "LayerNorm" and len(module.weight.shape) == 1:
            yield Layer(path, kind, weights, (Norm(len(module.weight), module.eps, centred=True),))
        elif kind in ("SiluAndMul", "GeluAndMul") and (down := _child(parent, "RowParallelLinear")):
            gelu = "gelu_tanh" if getattr(module, "approximate", None) == "tanh" else "gelu"
            options = {"activation": "silu" if kind == "SiluAndMul" else gelu}
            gate = Activation(self._ranks.share(down.input_size, f"columns of {path}"), options)
            yield Layer(path, f"gated {options['activation']}", weights, (gate,))
        elif kind == "Attention":
            yield from self._grouped(path, module, parent, weights)
        elif kind == "MLAAttention":
            yield from self._mla(path, module, parent, weights)
        elif kind == "RoutedExperts":
            yield from (self._routing(path, module, parent.router), self._experts(path, module, weights))
        elif kind == "VocabParallelEmbedding":
            yield Layer(path, kind, weights, gap="the lookup stays in PyTorch")
        elif weights or not _is_passive(path, module):
            yield Layer(path, kind, weights, gap="it is not one of vLLM's layers that Tenon knows")

    def _linear(self, path: str, module: Any, parent: Any, weights: int) -> Layer:
        kind, (n, k), leaf = type(module).__name__, module.weight.shape, path.rpartition(".")[2]
        is_spared = kind == "ParallelLMHead" or (leaf in ("gate", "router") and hasattr(parent, "experts"))
        parts = getattr(self._model, "packed_modules_mapping", {}).get(leaf, [])
        names = [path, *(path.removesuffix(leaf) + part for part in parts)]
        role: Kind = "spared" if is_spared else "linear"
        if (format := self._quantization.format_of(names, role)).is_lacking:
            return in_lacking_format(path, "linear", weights, format)
        widths: tuple[int, ...] = (n,)
        if kind == "ParallelLMHead":
            widths = (self._ranks.vocabulary(n),)
        elif kind == "QKVParallelLinear":
            heads = self._ranks.heads(Heads(module.total_num_heads, module.total_num_kv_heads, 0, 0))
            sizes = heads.query * module.head_size, heads.kv * module.head_size
            widths = (*sizes, heads.kv * getattr(module, "v_head_size", module.head_size))
        elif kind in _COLUMNS and not module.disable_tp:
            widths = tuple(self._ranks.share(x, f"rows of {path}") for x in module.output_partition_sizes)
        elif kind == "RowParallelLinear" and not module.disable_tp:
            k = self._ranks.columns(k, path, format)
        products = Gemm(leaf, widths, k, format, getattr(module, "bias", None) is not None)
        products = products._replace(only_in="decode") if kind == "ParallelLMHead" else products
        return Layer(path, f"linear, {format}", weights, (products,))

    def _grouped(self, path: str, module: Any, parent: Any, weights: int) -> Iterator[Layer]:
        heads = self._ranks.heads(
            Heads(module.num_heads, module.num_kv_heads, module.head_size, module.head_size_v)
        )
        options = module.options
        if gap := limits.of_heads(heads):
            yield Layer(path, "attention", weights, gap=gap)
            return
        table = next(filter(_is_rope, parent.children()), None)
        rope = table and Rope("neox" if table.is_neox_style else "gptj", table.rotary_dim)
        yield Layer(path, "RoPE, cache" if rope else "cache", 0, (CacheWrite(heads, rope),))
        if options.get("alibi_slopes") is not None or module.attn_type != "decoder":
            yield Layer(path, "attention", weights, gap="it has a mask or a bias of its own")
            return
        window, cap = module.sliding_window or 0, options.get("logits_soft_cap") or 0.0
        yield Layer(
            path,
            "attention",
            weights,
            (Attention(heads, options["scale"], True, window, cap, module.has_sink),),
        )

    def _mla(self, path: str, module: Any, parent: Any, weights: int) -> Iterator[Layer]:
        table = next(filter(_is_rope, parent.children()), None)
        sizes = Mla(
            self._ranks.share(module.num_heads, "attention heads"),
            *(module.kv_lora_rank, module.qk_nope_head_dim, module.qk_rope_head_dim, module.v_head_dim),
            table and ("neox" if table.is_neox_style else "gptj"),
        )
        gap = (
            "its indexer is not read from vLLM's layers"
            if module.indexer is not None
            else limits.of_mla(sizes)
        )
        if not gap and getattr(module, "sliding_window", None):
            gap = "Tenon's has no window"
        yield Layer(path, "latent attention", weights, () if gap else (MlaWrite(sizes), sizes), gap)

    def _routing(self, path: str, experts: Any, router: Any) -> Layer:
        extras = (getattr(router, name, None) for name in ("custom_routing_function", "_hash_indices_table"))
        is_plain = type(router).__name__ in _PLAIN_ROUTERS and all(each is None for each in extras)
        if not is_plain or router.scoring_func not in ("softmax", "sigmoid"):
            return Layer(path, "routing", gap="Tenon has no such rule for choosing or weighing experts")
        rule = {"scoring": router.scoring_func, "renormalize": router.renormalize}
        rule["scale"] = getattr(router, "routed_scaling_factor", 1.0)
        if experts.use_grouped_topk and getattr(router, "num_expert_group", None):
            rule |= {"groups": router.num_expert_group, "kept_groups": router.topk_group}
        biased = getattr(router, "e_score_correction_bias", None) is not None
        routing = Routing(router.global_num_experts, router.top_k, rule, biased)
        gap = limits.of_moe(routing.experts, routing.top_k)
        return Layer(path, f"routing, {router.scoring_func}", 0, () if gap else (routing,), gap)

    def _experts(self, path: str, module: Any, weights: int) -> Layer:
        moe, stored = module.moe_config, path.removesuffix(".routed_experts")
        format = experts_format(self._quantization, lambda name: [name], stored, moe.num_experts)
        if format.is_lacking:
            return in_lacking_format(path, "experts", weights, format)
        gap = limits.of_moe(moe.num_experts, moe.experts_per_token)
        if moe.activation.value not in ("silu", "gelu", "gelu_tanh"):
            gap = f"their activation is {moe.activation.value}"
        inner, format = self._ranks.expert(moe.intermediate_size_per_partition, format)
        activation = {"activation": moe.activation.value, "limit": moe.swiglu_limit or 0.0}
        layer = Experts(
            Moe(moe.num_experts, moe.experts_per_token, moe.hidden_dim, inner), activation, format
        )
        layer = layer._replace(biased=moe.has_bias, weight_first=module.apply_router_weight_on_input)
        return Layer(path, f"experts, {format}", weights, () if gap else (layer,), gap)


def _child(module: nn.Module, kind: str) -> Any:
    return next((child for child in module.children() if type(child).__name__ == kind), None)


def _is_passive(path: str, module: nn.Module) -> bool:
    """Say whether it only holds layers or tables, passes tensors on, or is a part of a listed layer."""
    leaf = path.rpartition(".")[2]
    is_part = leaf.startswith("_") or leaf == "quant_method"
    return bool(is_part or any(module.children()) or type(module).__name__ in _PASSIVE or _is_rope(module))


def _is_rope(module: Any) -> Any:
    return hasattr(module, "is_neox_style") and hasattr(module, "rotary_dim")
