"""Estimates a model's memory from its config. Each function raises ValueError if it cannot tell."""

from typing import Any

from tenon._checkpoint.fields import Fields

_RECURRENT = "linear_", "mamba", "ssm_"  # Fields of models whose state is not all keys and values.


def weight_bytes(config: dict[str, Any]) -> int:
    fields = Fields(config)
    layers, hidden = fields.count("num_hidden_layers"), fields.count("hidden_size")
    method = str(config.get("quantization_config") or "")
    linear, expert = (2, 0.6) if "mxfp4" in method else (1, 1) if method else (2, 2)

    inner = fields.count("intermediate_size")
    experts = fields.count(
        fields.first_of("num_experts", "n_routed_experts", "num_local_experts"), 0, least=0
    )
    dense_layers = min(layers, fields.count("first_k_dense_replace", 0, least=0)) if experts else layers
    experts += fields.count("n_shared_experts", 0, least=0)
    per_expert = 3 * hidden * fields.count("moe_intermediate_size", inner)
    return int(
        2 * 2 * fields.count("vocab_size") * hidden
        + linear * (layers * _attention_weights(fields) + dense_layers * 3 * hidden * inner)
        + expert * (layers - dense_layers) * experts * per_expert
    )


def cache_bytes_per_token(config: dict[str, Any], ranks: int) -> int:
    """Return what one rank keeps of a token, in 16 bits."""
    if any(key.startswith(_RECURRENT) for key in config):
        raise ValueError("the model has recurrent layers")
    fields = Fields(config)
    if "kv_lora_rank" in fields:
        values = fields.count("kv_lora_rank") + fields.count("qk_rope_head_dim")
    else:
        _, kv_heads, size = _heads(fields)
        values = 2 * -(-kv_heads // ranks) * size
    return 2 * values * fields.count("num_hidden_layers")


def _heads(fields: Fields) -> tuple[int, int, int]:
    heads = fields.count("num_attention_heads")
    size = fields.count("head_dim", fields.count("hidden_size") // heads)
    return heads, fields.count("num_key_value_heads", heads), size


def _attention_weights(fields: Fields) -> int:
    hidden = fields.count("hidden_size")
    if "kv_lora_rank" not in fields:
        heads, kv_heads, size = _heads(fields)
        return 2 * hidden * (heads + kv_heads) * size
    heads, latent = fields.count("num_attention_heads"), fields.count("kv_lora_rank")
    plain, rotary, value = map(fields.count, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    query = fields.count("q_lora_rank", hidden) * (hidden + heads * (plain + rotary))
    return query + hidden * (latent + rotary) + heads * (latent * (plain + value) + value * hidden)
