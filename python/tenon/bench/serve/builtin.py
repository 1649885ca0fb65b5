"""The built-in models, and the ratios that Tenon aims for with them on Hopper."""

from typing import Any, NamedTuple

CELLS = "decode 1", "decode 8", "decode 32", "decode 128", "prefill", "mixed"
GENERAL_FLOOR = 0.98  # Of any other model, cache or size.


class BuiltIn(NamedTuple):
    """`floors` and `goals` are in the order of `CELLS`."""

    description: str
    config: dict[str, Any]
    cache_gib: int
    floors: tuple[float, ...]
    goals: tuple[float, ...]


_COMMON = {
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 32768,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
}
_QWEN3 = _COMMON | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 24,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
_QWEN3_MOE = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "quantization_config": _BLOCK_FP8,
}
_DEEPSEEK = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_hidden_layers": 16,
    "hidden_size": 7168,
    "intermediate_size": 2304,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "vocab_size": 16160,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 256,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "moe_layer_freq": 1,
    "quantization_config": _BLOCK_FP8,
}

BUILT_IN = {
    "qwen3-8b": BuiltIn(
        "Qwen3-8B, bf16, 24 of 36 layers",
        _QWEN3,
        cache_gib=14,
        floors=(1.18, 1.15, 1.10, 1.05, 1.03, 1.05),
        goals=(1.33, 1.33, 1.28, 1.25, 1.12, 1.25),
    ),
    "qwen3-30b-fp8": BuiltIn(
        "Qwen3-30B-A3B, block fp8, 24 of 48 layers",
        _QWEN3_MOE,
        cache_gib=7,
        floors=(1.55, 1.25, 1.12, 1.05, 1.25, 1.12),
        goals=(2.5, 1.5, 1.3, 1.3, 1.5, 1.4),
    ),
    "deepseek-tp8": BuiltIn(
        "DeepSeek-V3, block fp8, a TP8 rank, 16 of 61 layers",
        _DEEPSEEK,
        cache_gib=3,
        floors=(1.8, 1.35, 1.2, 1.07, 1.25, 1.12),
        goals=(3.0, 1.6, 1.35, 1.25, 1.5, 1.4),
    ),
}
