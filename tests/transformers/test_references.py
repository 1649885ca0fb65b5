"""The references of the delta rule and the indexer give what transformers' own layers do in float32."""

import inspect

import pytest
import torch
import transformers

from tenon import Decay, GatedNorm, IndexKeys, ShortConv, reference

TOKENS, HIDDEN = 70, 32


def seeded(model_type, class_name, **sizes):
    """Return the layer with random weights, and its input."""
    module = pytest.importorskip(f"transformers.models.{model_type}.modeling_{model_type}")
    config = transformers.AutoConfig.for_model(
        model_type + "_text" * (model_type == "qwen3_5"), hidden_size=HIDDEN, **sizes
    )
    layer = getattr(module, class_name)(config, 0).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.normal_(std=0.4)
    return layer, torch.randn(TOKENS, HIDDEN)


def delta_rule(layer, q, k, v, a, b, decay, norm):
    state = torch.zeros(1, *v.shape[1:], k.shape[2])
    conv = ShortConv(layer.conv1d.weight[:, 0], torch.zeros(1, 3, layer.conv_dim))
    return (
        reference.gated_delta_rule(q, k, v, a, b, state, conv=conv, decay=decay, norm=norm).flatten(1).float()
    )


def test_gdn():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    layer, x = seeded(
        "qwen3_5", "Qwen3_5GatedDeltaNet", linear_key_head_dim=16, linear_value_head_dim=16, **heads
    )
    q, k, v = layer.in_proj_qkv(x).view(TOKENS, -1, 16).split([2, 2, 4], 1)
    norm = GatedNorm(layer.in_proj_z(x).view(v.shape), layer.norm.weight, layer.layer_norm_epsilon)
    out = delta_rule(
        layer, q, k, v, layer.in_proj_a(x), layer.in_proj_b(x), Decay(layer.A_log, layer.dt_bias), norm
    )
    torch.testing.assert_close(layer.out_proj(out), layer(x[None])[0], rtol=1e-3, atol=1e-3)


def test_kda():
    layer, x = seeded("kimi_linear", "KimiLinearDeltaAttention", linear_num_heads=2, linear_head_dim=16)
    forget = layer.forget_gate
    rows = layer.q_proj(x), layer.k_proj(x), layer.v_proj(x), forget.f_b_proj(forget.f_a_proj(x))
    gate = layer.g_b_proj(layer.g_a_proj(x)).view(TOKENS, 2, 16)
    out = delta_rule(
        *(layer, *(row.view(gate.shape) for row in rows), layer.b_proj(x)),
        Decay(forget.A_log.flatten(), forget.dt_bias.view(2, 16)),
        GatedNorm(gate, layer.o_norm.weight, layer.layer_norm_epsilon, "sigmoid"),
    )
    torch.testing.assert_close(layer.o_proj(out), layer(x[None])[0], rtol=1e-3, atol=1e-3)


def test_the_indexer():
    """With no rotation, and for the tokens that see more keys than they choose."""
    layer, x = seeded(
        "deepseek_v32", "DeepseekV32Indexer", q_lora_rank=HIDDEN, index_n_heads=32, index_topk=8
    )
    if "position_ids" in inspect.signature(layer.forward).parameters:
        pytest.skip("this release of transformers has an older indexer, with other arguments")
    angles = torch.zeros(1, TOKENS, layer.qk_rope_head_dim)
    mask = torch.arange(TOKENS + 1)[None]  # It counts the tokens that are not padding.
    expected = layer(x[None], x[None], (angles.cos(), angles.sin()), mask)[0].sort().values
    keys = IndexKeys(layer.k_norm(layer.wk(x)), scales=torch.ones(TOKENS))
    ends = torch.arange(1, TOKENS + 1, dtype=torch.int32)
    chosen = reference.select_keys(layer.wq_b(x).view(TOKENS, 32, 128), layer.weights_proj(x), keys, ends, 8)
    assert torch.equal(chosen[8:], expected[8:].int())
