"""Estimates a model's memory from its config. Each function raises ValueError if it cannot tell."""

from typing import Any, NamedTuple

from tenon._checkpoint.fields import Fields

LARGEST_BLOCK = 128  # In tokens. Beside recurrent states, vLLM's blocks are multiples of up to so many.

_RECURRENT = "linear_", "mamba", "ssm_"  # Fields of models whose state is not all keys and values.
# A running sequence holds two copies of its states and a checkpoint, and the prefix cache one more.
_STATE_COPIES = 4


class _Delta(NamedTuple):
    """The layers of linear attention."""

    layers: int = 0
    key_heads: int = 0
    value_heads: int = 0
    key_size: int = 0
    value_size: int = 0

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


def weight_bytes(config: dict[str, Any]) -> int:
    fields = Fields(config)
    layers, hidden = fields.count("num_hidden_layers"), fields.count("hidden_size")
    method = str(config.get("quantization_config") or "")
    linear, expert = (2, 0.6) if "mxfp4" in method else (1, 1) if method else (2, 2)

    delta = _delta(fields)
    attention = (layers - delta.layers) * _attention_weights(fields)
    attention += delta.layers * hidden * (delta.channels + 2 * delta.value_heads * delta.value_size)
    experts = fields.count(
        fields.first_of("num_experts", "n_routed_experts", "num_local_experts"), 0, least=0
    )
    dense_layers = min(layers, fields.count("first_k_dense_replace", 0, least=0)) if experts else layers
    dense = dense_layers and dense_layers * 3 * hidden * fields.count("intermediate_size")
    routed, beside = _moe_weights(fields, experts) if experts else (0, 0)
    return int(
        2 * 2 * fields.count("vocab_size") * hidden
        + linear * (attention + dense)
        + (layers - dense_layers) * (expert * routed + linear * beside)
    )


def cache_bytes_per_token(config: dict[str, Any], ranks: int) -> int:
    """Return what one rank keeps of a token, in 16 bits."""
    fields = Fields(config)
    return _row_bytes(fields, ranks) * (fields.count("num_hidden_layers") - _delta(fields).layers)


def state_tokens(config: dict[str, Any], ranks: int) -> int:
    """Return the room that a sequence's recurrent states take in the cache, as a number of tokens.

    vLLM makes its blocks so long that one layer's block holds a state, and keeps the states in groups of as
    many layers as have keys.
    """
    fields = Fields(config)
    if not (delta := _delta(fields)).layers:
        return 0
    keyed = fields.count("num_hidden_layers") - delta.layers
    if not 0 < 1.5 * keyed <= delta.layers:
        raise ValueError("vLLM groups its layers in another way")
    state = 4 * delta.value_heads * delta.value_size * delta.key_size + 2 * 3 * delta.channels
    block = LARGEST_BLOCK * -(-state // (ranks * LARGEST_BLOCK * _row_bytes(fields, ranks)))
    return block * (_STATE_COPIES * -(-delta.layers // keyed) + 1)  # Its last block of keys is part empty.


def _row_bytes(fields: Fields, ranks: int) -> int:
    """Return what one layer keeps of a token. An indexer's key is in fp8, with an fp32 scale."""
    if "kv_lora_rank" not in fields:
        _, kv_heads, size = _heads(fields)
        return 2 * 2 * -(-kv_heads // ranks) * size
    index = fields.count("index_head_dim") + 4 if "index_topk" in fields else 0
    return 2 * (fields.count("kv_lora_rank") + fields.count("qk_rope_head_dim")) + index


def _delta(fields: Fields) -> _Delta:
    """It knows Kimi's fields and Qwen's."""
    if "linear_attn_config" in fields:
        kda = fields.section("linear_attn_config")
        if not isinstance(layers := kda.get("kda_layers"), list):
            kda.refuse("kda_layers", "a list")
        heads, size = kda.count("num_heads"), kda.count("head_dim")
        return _Delta(len(layers), heads, heads, size, size)
    if "linear_num_key_heads" in fields:
        count = fields.count("num_hidden_layers")
        keyed = fields.names("layer_types")[:count].count("full_attention")
        sizes = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
        return _Delta(
            count - (keyed or count // fields.count("full_attention_interval", 4)),
            *(fields.count(f"linear_{size}") for size in sizes),
        )
    if any(key.startswith(_RECURRENT) for key in fields):
        raise ValueError("the model has recurrent layers of another kind")
    return _Delta()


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
    index = fields.count("index_n_heads", 0, least=0) * fields.count("index_head_dim", 0, least=0)
    query = fields.count("q_lora_rank", hidden) * (hidden + heads * (plain + rotary) + index)
    return query + hidden * (latent + rotary) + heads * (latent * (plain + value) + value * hidden)


def _moe_weights(fields: Fields, experts: int) -> tuple[int, int]:
    """Return the weights of the routed experts, and those of the shared ones and of any projections."""
    hidden = fields.count("hidden_size")
    inner = fields.count(fields.first_of("moe_intermediate_size", "intermediate_size"))
    shared = inner * fields.count(fields.first_of("n_shared_experts", "num_shared_experts"), 0, least=0)
    shared = fields.count("shared_expert_intermediate_size", shared, least=0)
    latent = fields.count("routed_expert_hidden_size", 0, least=0)
    return 3 * experts * (latent or hidden) * inner, hidden * (3 * shared + 2 * latent)
