"""Makes Kimi-K3, which transformers lacks, from its Kimi Linear, with the names of vLLM's checkpoints."""

import functools
from types import SimpleNamespace

import torch
from torch import nn


def add_kimi_k3(model):
    """Add attention residuals, MLA's output gate, the latent MoE, and KDA's two new gates."""
    config, generator = model.config, torch.Generator().manual_seed(1)
    hidden = config.hidden_size

    def linear(outputs, gain=1.0):
        layer = nn.Linear(hidden, outputs, bias=False, dtype=model.dtype)
        layer.weight.data.normal_(0, gain * hidden**-0.5, generator=generator)
        return layer

    def norm():
        layer = type(model.model.norm)(hidden, config.rms_norm_eps).to(model.dtype)
        layer.weight.data.normal_(1, 0.3, generator=generator)
        return layer

    for owner, names in [
        (model.model, ["output_attn"]),
        *((x, ["self_attention", "mlp"]) for x in model.model.layers),
    ]:
        for name in names:
            owner.add_module(f"{name}_res_norm", norm())
            owner.add_module(f"{name}_res_proj", linear(1))
    for layer in model.model.layers:
        attention, moe = layer.self_attn, layer.mlp
        attention.g_proj = linear(attention.o_proj.in_features)
        if layer.block_type == "linear_attention":
            del attention.g_a_proj, attention.g_b_proj
            vars(attention).update(g_a_proj=lambda x: x, g_b_proj=attention.g_proj)
            bound = config.linear_attn_config["gate_lower_bound"]
            attention.forget_gate.forward = functools.partial(_bounded_decay, attention.forget_gate, bound)
        moe.routed_expert_down_proj, moe.routed_expert_up_proj = linear(hidden), linear(hidden, 0.5)
        moe.routed_expert_norm = norm()
    model.forward = functools.partial(_forward, model)


def _bounded_decay(gate, bound, x):
    a = (gate.f_b_proj(gate.f_a_proj(x)).float() + gate.dt_bias.float()).unflatten(-1, (gate.num_heads, -1))
    return bound * torch.sigmoid(gate.A_log.float().exp() * a)


def _mix(owner, name, candidates):
    candidates = torch.stack(candidates)
    scores = getattr(owner, f"{name}_res_proj")(getattr(owner, f"{name}_res_norm")(candidates))
    return (scores.float().softmax(0) * candidates).sum(0).to(candidates.dtype)


def _attend(layer, x):
    attention = layer.self_attn
    if layer.block_type == "linear_attention":
        return attention(x)
    mask = torch.full((x.shape[1],) * 2, -torch.inf, dtype=x.dtype).triu(1)[None, None]
    with attention.o_proj.register_forward_pre_hook(
        lambda _, given: given[0] * attention.g_proj(x).sigmoid()
    ):
        return attention(hidden_states=x, attention_mask=mask)[0]


def _latent_moe(moe, x):
    _, weights, ids = moe.gate(x)
    routed = moe.experts(moe.routed_expert_down_proj(x[0]), ids, weights)
    return moe.routed_expert_up_proj(moe.routed_expert_norm(routed)) + moe.shared_experts(x)


def _forward(model, tokens):
    bank, total = [], model.model.embed_tokens(tokens)
    for number, layer in enumerate(model.model.layers):
        attended = _attend(layer, layer.input_layernorm(_mix(layer, "self_attention", [*bank, total])))
        if number % model.config.attn_res_block_size == 0:
            bank, total = [*bank, total], attended
        else:
            total = total + attended
        total = total + _latent_moe(
            layer.mlp, layer.post_attention_layernorm(_mix(layer, "mlp", [*bank, total]))
        )
    return SimpleNamespace(
        logits=model.lm_head(model.model.norm(_mix(model.model, "output_attn", [*bank, total])))
    )
