"""One rank's share of a model, as far as the operators see it, from the model's config."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch

from tenon._check.config import Fields
from tenon._check.formats import Format, Quantization, read_quantization

_QWEN = "qwen2", "qwen3", "qwen3_moe"
_LATENT = "deepseek_v2", "deepseek_v3", "kimi_k2", "kimi_linear"
_TEXT_TYPES = "llama", "mistral", "mixtral", *_QWEN, "llama4_text", *_LATENT
# The type of the text model in a checkpoint that also has a vision model, if `text_config` does not say.
_WRAPPED = {"llama4": "llama4_text", "mistral3": "mistral", "kimi_k25": "kimi_k2", "kimi_k3": "kimi_linear"}
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    "gelu": "gelu",
    "situ": "situ",
}
_MOST_LAYERS = 10_000

Style = Literal["neox", "gptj"]


class Grouped(NamedTuple):
    """Grouped-query attention. `windows` has each size of sliding window in use, and 0 for none."""

    heads: int
    kv_heads: int
    size: int
    style: Style
    qk_norm: bool
    windows: tuple[int, ...]
    has_unrotated_layers: bool
    qkv_bias: bool
    out_bias: bool


class Latent(NamedTuple):
    """Multi-head latent attention. `q_rank` is 0 for a full-rank query, and `style` None without RoPE."""

    heads: int
    q_rank: int
    rank: int
    nope: int
    rope: int
    value: int
    style: Style | None
    gated: bool
    bias: bool


class Mixture(NamedTuple):
    """The expert layers. The routed experts work at `width`, and `rule` holds the options of `route`."""

    layers: list[int]
    experts: int
    top_k: int
    width: int
    inner: int
    shared_inner: int
    rule: dict[str, Any]
    biased: bool
    weight_first: bool
    normed: bool


@dataclasses.dataclass(frozen=True)
class Model:
    """Heads, inner sizes and the vocabulary are one rank's. `activation` holds the operators' options."""

    kind: str
    tp: int
    dtype: torch.dtype
    layers: int
    hidden: int
    vocabulary: int
    eps: float
    attention: Grouped | Latent
    dense_layers: list[int]
    inner: int
    mlp_bias: bool
    activation: dict[str, Any]
    mixture: Mixture | None
    quantization: Quantization
    prefix: str

    def formats(self, module: str, layers: Iterable[int] | None = None) -> list[Format]:
        """Return each format that this module of a decoder layer has, in these layers or in all."""
        indices = range(self.layers) if layers is None else layers
        names = (f"{self.prefix}model.layers.{index}.{module}" for index in indices)
        return list(dict.fromkeys(map(self.quantization.format_of, names)))


def read_model(root: Fields, tp: int) -> Model:
    """Raise ValueError if the config is broken or of another architecture, or `tp` does not divide it."""
    outer = root.choice("model_type", (*_TEXT_TYPES, *_WRAPPED))
    config = root.section("text_config") if outer in _WRAPPED or "text_config" in root else root
    kind = config.choice("model_type", _TEXT_TYPES, _WRAPPED.get(outer, outer))
    hidden, layers = config.count("hidden_size"), config.count("num_hidden_layers")
    if layers > _MOST_LAYERS:
        config.refuse("num_hidden_layers", f"at most {_MOST_LAYERS}")
    attention = _latent(config, kind, tp) if kind in _LATENT else _grouped(config, kind, tp, layers)
    mixture = _mixture(config, kind, tp, layers)
    dense_layers = sorted(set(range(layers)) - set(mixture.layers if mixture else ()))
    inner_key = "intermediate_size_mlp" if kind == "llama4_text" else "intermediate_size"
    return Model(
        kind=kind,
        tp=tp,
        dtype=_dtype(config, root),
        layers=layers,
        hidden=hidden,
        vocabulary=-(-config.count("vocab_size") // tp),  # Engines pad it.
        eps=config.number("rms_norm_eps", 1e-6),
        attention=attention,
        dense_layers=dense_layers,
        inner=_share(config, inner_key, tp) if dense_layers else 0,
        mlp_bias=config.flag("mlp_bias"),
        activation=_activation(config),
        mixture=mixture,
        quantization=read_quantization(root, config),
        prefix="" if config is root else "language_model.",
    )


def _share(config: Fields, key: str, tp: int) -> int:
    size = config.count(key)
    if size % tp:
        raise ValueError(f"--tp {tp} does not divide {key}, which is {size}")
    return size // tp


def _dtype(*configs: Fields) -> torch.dtype:
    """An fp16 checkpoint runs in fp16, and any other in bf16."""
    known = "bfloat16", "float16", "float32", "float64", "auto"
    names = (c.choice(key, known) for c in configs for key in ("dtype", "torch_dtype") if key in c)
    return torch.float16 if next(names, None) == "float16" else torch.bfloat16


def _activation(config: Fields) -> dict[str, Any]:
    options: dict[str, Any] = {"activation": _ACTIVATIONS[config.choice("hidden_act", _ACTIVATIONS, "silu")]}
    if options["activation"] == "situ":
        options["beta"] = config.number("activation_situ_beta")
        options["linear_beta"] = config.number("activation_situ_linear_beta", 0)
    return options


def _grouped(config: Fields, kind: str, tp: int, layers: int) -> Grouped:
    llama4, heads = kind == "llama4_text", config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"a divisor of num_attention_heads, which is {heads}")
    usual_size = 128 if kind == "qwen3" or llama4 else config.count("hidden_size") // heads
    bias = config.flag("attention_bias")
    return Grouped(
        heads=_share(config, "num_attention_heads", tp),
        kv_heads=1
        if tp % kv_heads == 0
        else _share(config, "num_key_value_heads", tp),  # Ranks may share one.
        size=config.count("head_dim", usual_size),
        style="gptj" if llama4 else "neox",
        qk_norm=config.flag("use_qk_norm", True) if llama4 else kind in ("qwen3", "qwen3_moe"),
        windows=_windows(config, kind, layers),
        has_unrotated_layers=llama4,
        qkv_bias=bias or kind == "qwen2",
        out_bias=bias,
    )


def _windows(config: Fields, kind: str, layers: int) -> tuple[int, ...]:
    slides = config.flag("use_sliding_window") if kind in _QWEN else kind in ("mistral", "mixtral")
    if not slides or config.is_null("sliding_window"):
        return (0,)
    window = config.count("sliding_window", 0 if kind == "mixtral" else 4096, least=0)
    if kind not in ("qwen2", "qwen3"):
        return (window,)
    sliding = [each == "sliding_attention" for each in config.list_of("layer_types", str)]
    sliding = sliding or [i >= config.count("max_window_layers", 28, least=0) for i in range(layers)]
    return tuple(sorted({window if each else 0 for each in sliding}))


def _latent(config: Fields, kind: str, tp: int) -> Latent:
    linear = kind == "kimi_linear"
    style: Style = "gptj" if config.flag("rope_interleave", True) else "neox"
    return Latent(
        heads=_share(config, "num_attention_heads", tp),
        q_rank=config.count("q_lora_rank", 0 if linear or config.is_null("q_lora_rank") else 1536, least=0),
        rank=config.count("kv_lora_rank", 512),
        nope=config.count("qk_nope_head_dim", 128),
        rope=config.count("qk_rope_head_dim", 64),
        value=config.count("v_head_dim", 128),
        style=None if config.flag("mla_use_nope", linear) else style,
        gated=config.flag("mla_use_output_gate"),
        bias=config.flag("attention_bias"),
    )


def _sparse_layers(config: Fields, kind: str, layers: int) -> list[int]:
    if kind == "mixtral":
        return list(range(layers))
    if kind == "qwen3_moe":
        step, dense = config.count("decoder_sparse_step", 1), config.list_of("mlp_only_layers", int)
        return [i for i in range(step - 1, layers, step) if i not in dense]
    if kind == "llama4_text":
        if "moe_layers" in config:
            return config.list_of("moe_layers", int)
        step = config.count("interleave_moe_layer_step", 1)
        return list(range(step - 1, layers, step))
    if kind not in _LATENT:
        return []
    if kinds := config.list_of("mlp_layer_types", str):
        return [i for i, each in enumerate(kinds) if each == "sparse"]
    first = config.count("first_k_dense_replace", {"deepseek_v2": 0, "deepseek_v3": 3}.get(kind, 1), least=0)
    return [i for i in range(first, layers) if i % config.count("moe_layer_freq", 1) == 0]


def _mixture(config: Fields, kind: str, tp: int, layers: int) -> Mixture | None:
    if not (sparse := _sparse_layers(config, kind, layers)):
        return None
    spellings = ("n_routed_experts",) * (kind in _LATENT) + ("num_local_experts", "num_experts")
    experts = config.count(config.first_of(*spellings))
    top_key = config.first_of("num_experts_per_tok", "num_experts_per_token")
    rule = _routing_rule(config, kind, experts)
    candidates = experts // rule.get("groups", 1) * rule.get("kept_groups", 1)
    if config.count(top_key) > candidates:
        config.refuse(top_key, f"at most the {candidates} experts that take part")
    llama4 = kind == "llama4_text"
    inner = _share(
        config, "intermediate_size" if llama4 or kind == "mixtral" else "moe_intermediate_size", tp
    )
    shared = int(llama4)
    if kind in _LATENT and not config.is_null(
        key := config.first_of("n_shared_experts", "num_shared_experts")
    ):
        shared = config.count(key, 2 if kind == "deepseek_v2" else 1, least=0)
    return Mixture(
        layers=sparse,
        experts=experts,
        top_k=config.count(top_key),
        width=config.count(config.first_of("routed_expert_hidden_size", "hidden_size")),
        inner=inner,
        shared_inner=shared * inner,
        rule=rule,
        biased=kind in _LATENT and kind != "deepseek_v2",
        weight_first=llama4,
        normed=config.flag("latent_moe_use_norm"),
    )


def _routing_rule(config: Fields, kind: str, experts: int) -> dict[str, Any]:
    if kind == "llama4_text":
        return {"scoring": "sigmoid"}
    if kind not in _LATENT:
        return {"renormalize": kind == "mixtral" or config.flag("norm_topk_prob")}
    v3 = kind == "deepseek_v3"
    rule: dict[str, Any] = {"scale": config.number("routed_scaling_factor", 2.5 if v3 else 1.0)}
    if kind != "deepseek_v2":
        rule["scoring"] = "sigmoid"
        rule["renormalize"] = config.flag(config.first_of("norm_topk_prob", "moe_renormalize"), True)
    elif config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") == "greedy":
        return rule
    key = config.first_of("n_group", "num_expert_group")
    groups = config.count(key, 8 if v3 and not config.is_null(key) else 1)
    if experts % groups:
        config.refuse(key, f"a divisor of the {experts} experts")
    kept = config.count("topk_group", min(4, groups))
    if kept > groups:
        config.refuse("topk_group", f"at most the {groups} groups")
    return rule | {"groups": groups, "kept_groups": kept}
