"""Kimi-K3, which transformers lacks, as its differences from transformers' Kimi Linear.

They are SiTU, a gate on latent attention's output, linear attention with a bounded decay and a gate of full
rank, routed experts that work at a smaller width, and attention residuals.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.kimi_linear import modeling_kimi_linear as kimi

from tenon import Decay, reference
from tenon._check.layers import AttentionResidual
from tenon._checkpoint.config import make_config
from tenon._checkpoint.fields import Fields
from tenon.reference._delta import log_decay


class SparedLinear(nn.Linear):
    """Checkpoints leave it in 16 bits without saying so."""


class MixingNorm(kimi.KimiLinearRMSNorm):
    """Stands for a `mix` of residuals and the norm after it. No later shape depends on the mix, so it runs as
    the norm alone.
    """

    def __init__(self, mix: AttentionResidual) -> None:
        super().__init__(mix.width, mix.eps)
        self.mix = mix
        self.key_weight, self.query = (nn.Parameter(torch.empty(mix.width)) for _ in range(2))


def build(fields: Fields, instantiate: Callable[[Any], Any]) -> Any:
    is_situ = fields.name("hidden_act", "silu") == "situ"
    config = make_config(Fields(fields.values | ({"hidden_act": "silu"} if is_situ else {})), "kimi_linear")
    model, attention = instantiate(config), fields.section("linear_attn_config", {})
    with torch.device("meta"):
        for layer in model.model.layers:
            if isinstance(layer.self_attn, kimi.KimiLinearAttention) and fields.flag("mla_use_output_gate"):
                _gate_output(layer.self_attn)
            if hasattr(layer.self_attn, "g_a_proj") and attention.flag("use_full_rank_gate"):
                layer.self_attn.g_a_proj = nn.Identity()
                layer.self_attn.g_b_proj = nn.Linear(config.hidden_size, layer.self_attn.qkv_dim, bias=False)
            if isinstance(layer.mlp, kimi.KimiLinearMoE) and "routed_expert_hidden_size" in fields:
                layer.mlp = _NarrowMoe(layer.mlp, config, fields)
        if "attn_res_block_size" in fields:
            _mix_residuals(model.model, config, fields.count("attn_res_block_size"))
    if attention.get("gate_lower_bound") is not None:
        _bound_decay(model, attention)
    if is_situ:
        _use_situ(model, fields)
    return model


def _mix_residuals(stack: Any, config: Any, block: int) -> None:
    """The first layer of each block banks the residual, and its attention's output starts the next."""
    mix = functools.partial(AttentionResidual, config.hidden_size, config.rms_norm_eps)
    banked = 0
    for index, layer in enumerate(stack.layers):
        keeps = index % block == 0
        layer.input_layernorm = MixingNorm(mix(banked, adds=index > 0, keeps=keeps))
        banked += keeps
        layer.post_attention_layernorm = MixingNorm(mix(banked, adds=not keeps))
    stack.norm = MixingNorm(mix(banked, adds=True, normed=False))


def _use_situ(model: Any, fields: Fields) -> None:
    beta = fields.number("activation_situ_beta")
    linear = fields.get("activation_situ_linear_beta") and fields.number("activation_situ_linear_beta")

    def situ(x: Tensor) -> Tensor:
        return reference.gated_activation(x, "situ", beta=beta, linear_beta=linear or 0.0).float()

    def mlp(module: Any, x: Tensor) -> Any:
        return module.down_proj(situ(torch.cat([module.gate_proj(x), module.up_proj(x)], -1)))

    for module in model.modules():
        if isinstance(module, kimi.KimiLinearMLP):
            vars(module)["forward"] = functools.partial(mlp, module)
        elif isinstance(module, kimi.KimiLinearExperts):
            vars(module)["_apply_gate"] = situ


def _bound_decay(model: Any, fields: Fields) -> None:
    bound = fields.get("gate_lower_bound")
    if type(bound) not in (int, float) or not bound < 0:
        fields.refuse("gate_lower_bound", "a negative number")

    def decay(gate: Any, x: Tensor) -> Any:
        a = gate.f_b_proj(gate.f_a_proj(x))[0].unflatten(1, (-1, gate.head_dim))
        return log_decay(a, Decay(gate.A_log.flatten(), gate.dt_bias.view(a.shape[1:]), bound)).float()[None]

    for module in model.modules():
        if isinstance(module, kimi.KimiLinearForgetGate):
            vars(module).update(lower_bound=bound, forward=functools.partial(decay, module))


def _gate_output(attention: Any) -> None:
    attention.g_proj = nn.Linear(attention.hidden_size, attention.o_proj.in_features, bias=False)
    attention.output_gate = nn.Sigmoid()
    gates: list[Tensor] = []

    def open_gate(_module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        gates.append(attention.output_gate(attention.g_proj(args[0] if args else kwargs["hidden_states"])))

    attention.register_forward_pre_hook(open_gate, with_kwargs=True)
    attention.o_proj.register_forward_pre_hook(lambda _module, args: (args[0] * gates.pop(),))


class _NarrowMoe(nn.Module):
    def __init__(self, plain: Any, config: Any, fields: Fields) -> None:
        super().__init__()
        narrow = copy.copy(config)
        narrow.hidden_size = width = fields.count("routed_expert_hidden_size")
        self.gate, self.shared_experts = plain.gate, plain.shared_experts
        self.routed_expert_down_proj = SparedLinear(config.hidden_size, width, bias=False)
        self.experts = kimi.KimiLinearExperts(narrow)
        normed = fields.flag("latent_moe_use_norm")
        self.routed_expert_norm = (
            kimi.KimiLinearRMSNorm(width, config.rms_norm_eps) if normed else nn.Identity()
        )
        self.routed_expert_up_proj = SparedLinear(width, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Any:
        _, weights, ids = self.gate(x)
        routed = self.experts(self.routed_expert_down_proj(x).flatten(0, -2), ids, weights)
        return self.routed_expert_up_proj(self.routed_expert_norm(routed)).view_as(x) + self.shared_experts(x)
